"""Runs a dense network's chains in compiled code, each on a core of its own."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ..kernels.dense.loss import DenseLoss

_GRACE, _POLL = 0.5, 0.05  # In seconds: for the steps in hand after Ctrl-C, and between looks.
_BLOCK_SECONDS = 0.25


class Crew:
    """Threads, and a workspace for each chain. The caller's thread stays free to hear Ctrl-C."""

    def __init__(self, dense: "DenseLoss", chains: int) -> None:
        from ..kernels.dense.loss import Workspace

        self.dense, self.workspaces = dense, [Workspace(dense) for _ in range(chains)]
        self._pool = concurrent.futures.ThreadPoolExecutor(min(chains, torch.get_num_threads()))
        self._running: dict[int, concurrent.futures.Future[Any]] = {}
        #: Any other tensors that the work has the addresses of.
        self.kept: object = None
        self._interrupt, self._deadline = threading.Event(), 0.0

    def loss(self, chain: int) -> tuple[int, int]:
        return self.dense.evaluate, self.workspaces[chain].address

    def set_noise(self, stds: Tensor) -> None:
        """Each chain's, from its last Gibbs step."""
        for workspace, std in zip(self.workspaces, stds, strict=True):
            workspace.set_parameters(std.log())

    def is_busy(self, chain: int) -> bool:
        return chain in self._running

    def start(self, chain: int, work: Callable[..., Any], *arguments: Any) -> None:
        # Compiled code has only addresses. Through self, their memory lives as long as the work.
        self._running[chain] = self._pool.submit(lambda _: work(*arguments), self)

    def finished(self) -> dict[int, Any]:
        """The results of one chain at least."""
        while not (done := [chain for chain, own in self._running.items() if own.done()]):
            self._look_for_interrupt()
            concurrent.futures.wait(self._running.values(), _POLL, "FIRST_COMPLETED")
        self._look_for_interrupt()
        return {chain: self._running.pop(chain).result() for chain in done}

    @contextlib.contextmanager
    def working(self, interrupt: threading.Event) -> Iterator[None]:
        """However the run ends, the threads soon do. One may still be compiling."""
        self._interrupt = interrupt
        try:
            yield
        finally:
            for workspace in self.workspaces:
                workspace.stop()
            self._pool.shutdown(wait=not self._running, cancel_futures=True)

    def _look_for_interrupt(self) -> None:
        if self._interrupt.is_set():
            self._deadline = self._deadline or time.monotonic() + _GRACE
            if time.monotonic() > self._deadline:
                raise KeyboardInterrupt


class Pace:
    """How many steps make a block of a quarter of a second, from ``least`` to ``most``."""

    def __init__(self, least: int, most: int) -> None:
        self.steps, self._least, self._most = least, least, most

    @contextlib.contextmanager
    def timing(self, count: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        fitting = int(count * _BLOCK_SECONDS / (time.perf_counter() - start + 1e-6))
        self.steps = max(self._least, min(fitting, 2 * self.steps, self._most))
