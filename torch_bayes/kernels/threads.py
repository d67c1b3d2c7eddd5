"""Runs a C function on torch's own threads.

After a matrix product torch's OpenMP threads spin for a while, so a second pool would compete
with them for the cores. numba's pool also changes torch's thread count, and can kill forked
DataLoader workers. Borrowing torch's team avoids all three.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run(function: int, argument: int, threads: int) -> None:
    """Call ``void function(void *argument)`` on up to ``threads`` threads, and wait for them."""
    if threads <= 1:
        _Worker(function)(argument)
    elif (parallel := _openmp_parallel()) is not None:
        parallel(function, argument, threads, 0)
    else:
        # ctypes releases the GIL.
        pool = _pool(threads - 1, os.getpid())
        others = [pool.submit(_Worker(function), argument) for _ in range(threads - 1)]
        try:
            _Worker(function)(argument)
        finally:
            wait(others)


@functools.lru_cache(maxsize=16)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Where torch's team cannot be had, as on Windows and macOS. Threads do not survive a fork."""
    return ThreadPoolExecutor(threads, "torch_bayes")


@functools.cache
def _openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """``GOMP_parallel`` of the OpenMP runtime that torch links to, if there is one."""
    for library in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:
            # A lookup through torch's library searches its dependencies, so it cannot pick up
            # the second runtime that, say, scikit-learn has loaded.
            parallel = ctypes.CDLL(str(library)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
        return parallel
    return None
