"""Runs blocks of steps as CUDA graphs, so that the host makes one launch for each block."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..devices import wide_device
from .tracing import fall_back

Steps = Callable[..., Sequence[Tensor]]
"""Takes a block of steps, given the tensors that differ from one block to the next."""

_MODE = "thread_local"  # A DataLoader's thread may be pinning memory during a capture.
_WAIT = "called a synchronizing CUDA operation"
_SPOILT: list[torch.cuda.CUDAGraph] = []  # The allocator may still point at these.


class Replay:
    """Calls a block the first time it comes, captures it the second, and from then on replays it.

    The first call loads every kernel, and a kind of block that comes only once is never captured.

    Args:
        device: Where the steps run. Off CUDA they are always called.
        required: Whether a failure to capture raises.
    """

    def __init__(self, device: torch.device, *, required: bool) -> None:
        self.device, self.required, self.capturing = device, required, device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if self.capturing else None
        #: The kinds that have run without waiting for the GPU, and those that have waited.
        self._ready, self._waited = set[Hashable](), set[Hashable]()
        self._graphs: dict[
            Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]]
        ] = {}

    def __call__(
        self, steps: Steps, inputs: Sequence[Tensor], kind: Hashable, plan: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """``steps(*plan, *inputs)``. Blocks of one ``kind`` do the same work, on the same shapes.

        The ``plan`` holds coefficients, which stay on the host if the device has no float64.
        """
        if self.capturing and kind in self._ready and kind not in self._graphs:
            self._capture(steps, [*plan, *inputs], kind)
        if kind not in self._graphs:
            own = [t.to(wide_device(self.device)) for t in plan]
            own += [t.to(self.device) for t in inputs]
            return self._trial(steps, own, kind) if self.capturing else steps(*own)
        graph, places, outputs = self._graphs[kind]
        for place, tensor in zip(places, [*plan, *inputs], strict=True):
            # From pinned memory, so that the host can go on to plan the next block.
            place.copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
        with torch.cuda.device(self.device):
            graph.replay()
        return [output.clone() for output in outputs]

    def _trial(self, steps: Steps, inputs: Sequence[Tensor], kind: Hashable) -> Sequence[Tensor]:
        """A wait would spoil a capture, and torch 2.11 does not clear up after a spoilt one."""
        with _noting_waits() as waits:
            outputs = steps(*inputs)
        if waits and kind in self._waited:  # The first block may wait while it sets things up.
            self._give_up("it waits for the GPU")
        (self._waited if waits else self._ready).add(kind)
        return outputs

    def _give_up(self, cause: Exception | str) -> None:
        self.capturing, problem = False, "The step cannot be captured in a CUDA graph"
        fall_back(problem, cause, "It is launched from Python", required=self.required)

    def _capture(self, steps: Steps, inputs: Sequence[Tensor], kind: Hashable) -> None:
        places = [torch.empty(t.shape, dtype=t.dtype, device=self.device) for t in inputs]
        # Graphs never overlap, and their outputs are copied at once, so they can share memory.
        pool = next((graph.pool() for graph, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _without_garbage_collection(),
                torch.cuda.device(self.device),
                # A capture that fails does not go back to the stream that it came from.
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode=_MODE),
            ):
                outputs = steps(*places)
        except RuntimeError as error:
            _SPOILT.append(graph)
            # The generator stays in its capture state until some capture ends well.
            with (
                contextlib.suppress(RuntimeError),
                warnings.catch_warnings(action="ignore"),  # That the graph is empty.
                torch.cuda.device(self.device),
                torch.cuda.graph(
                    torch.cuda.CUDAGraph(), stream=self._stream, capture_error_mode=_MODE
                ),
            ):
                pass
            self._give_up(error)
        else:
            self._graphs[kind] = graph, places, outputs


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[object]]:
    """Torch reports a wait as a warning. Other warnings go their usual way."""
    waits, usual, show = list[object](), torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message: Warning | str, *place: Any, **rest: Any) -> None:
        waits.append(message) if _WAIT in str(message) else show(message, *place, **rest)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _WAIT)
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode(max(usual, 1))
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(usual)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an earlier run's graph in the middle of a capture would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
