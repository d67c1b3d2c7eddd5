"""Runs blocks of steps as CUDA graphs, so that the host makes one launch for each block."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from .tracing import fall_back

Steps = Callable[..., Sequence[Tensor]]
"""Takes a block of steps, given the tensors that differ from one block to the next."""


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
        self._seen: set[Hashable] = set()
        self._graphs: dict[
            Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]]
        ] = {}

    def __call__(self, steps: Steps, inputs: Sequence[Tensor], kind: Hashable) -> Sequence[Tensor]:
        """Blocks of one ``kind`` must do the same work, on inputs of the same shapes."""
        if self.capturing and kind in self._seen and kind not in self._graphs:
            self._capture(steps, inputs, kind)
        self._seen.add(kind)
        if kind not in self._graphs:
            return steps(*(tensor.to(self.device) for tensor in inputs))
        graph, places, outputs = self._graphs[kind]
        for place, tensor in zip(places, inputs, strict=True):
            # From pinned memory, so that the host can go on to plan the next block.
            place.copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
        with torch.cuda.device(self.device):
            graph.replay()
        return [output.clone() for output in outputs]

    def _capture(self, steps: Steps, inputs: Sequence[Tensor], kind: Hashable) -> None:
        places = [torch.empty(t.shape, dtype=t.dtype, device=self.device) for t in inputs]
        # Graphs never overlap, and their outputs are copied at once, so they can share memory.
        pool = next((graph.pool() for graph, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        try:
            # thread_local, because a DataLoader's thread may be pinning memory meanwhile.
            with (
                _without_garbage_collection(),
                torch.cuda.device(self.device),
                # A capture that fails does not go back to the stream that it came from.
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = steps(*places)
        except RuntimeError as error:
            self.capturing = False
            problem = "The step cannot be captured in a CUDA graph"
            fall_back(problem, error, "It is launched from Python", required=self.required)
        else:
            self._graphs[kind] = graph, places, outputs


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
