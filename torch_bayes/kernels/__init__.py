"""One update behind one signature, in a reference form and fused for the CPU and for CUDA."""

import functools
import importlib
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from . import adam, reference
from .noise import stream_key, stream_keys
from .update import Coefficient, Rule, Update, UpdateKernel

__all__ = [
    "Coefficient",
    "Rule",
    "Update",
    "UpdateKernel",
    "adam",
    "choose_kernel",
    "compiles",
    "keyed_normals",
    "stream_key",
    "stream_keys",
]

_REPAIRS = {"cpu": "Reinstall numba", "cuda": "Install Triton and a C compiler"}


@functools.cache
def choose_kernel(device: torch.device | str, fused: bool | None) -> UpdateKernel:
    """The kernel for a device: the fastest that works (None), fused or an error, or plain torch."""
    kind = torch.device(device).type
    if fused is False or (fused is None and kind == "meta"):
        return reference.apply
    if fused and kind not in _REPAIRS:
        raise RuntimeError(f"There is no fused kernel for {kind}: pass fused=None.")
    try:
        name = kind if kind in _REPAIRS else "hosted"
        kernel: UpdateKernel = importlib.import_module(f".{name}", __name__).apply
        # Triton imports on any machine, and finds out what it lacks only at its first launch.
        position, grad = torch.zeros(2, 1, dtype=torch.float32, device=device)
        kernel([Update(position, grad, None, 1.0, Rule(1.0, 1.0), 0)], 1)
    except Exception as error:  # Compilers fail in many ways on a platform that they lack.
        problem = f"The fused {kind} kernel cannot run ({type(error).__name__}: {error})."
        if fused:
            raise RuntimeError(f"{problem} {_REPAIRS[kind]}, or pass fused=None.") from error
        warnings.warn(f"{problem} Using plain torch, which is much slower.", stacklevel=2)
        return reference.apply
    return kernel


@functools.cache
def compiles() -> bool:
    """Whether numba works here. If not, ``choose_kernel`` says why."""
    try:
        importlib.import_module(".cpu_noise", __name__).address_of_fill()
    except Exception:
        return False
    return True


def keyed_normals(
    keys: Iterable[int], sizes: list[int], step: int, like: Tensor, scale: float
) -> Tensor:
    """A vector like ``like``, whose consecutive parts hold ``scale`` times each stream's noise."""
    if like.is_cpu and compiles():
        return importlib.import_module(".cpu_noise", __name__).normals(
            keys, sizes, step, like, scale
        )
    noise, rule = torch.zeros_like(like), Rule(0.0, scale)
    parts = zip(noise.split_with_sizes(sizes), keys, strict=True)
    # Each part is its own gradient: zero, and without a kick.
    updates = [Update(part, part, None, 0.0, rule, key) for part, key in parts]
    choose_kernel(like.device, None)(updates, step)
    return noise
