"""An endless stream of minibatches that can resume in the middle of an epoch."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ..checks import as_count
from ..randomness import seeded
from .batches import Batch, batches, is_one_batch


@dataclasses.dataclass
class Feed:
    """A position in the stream. Each epoch's order follows from the seed and the epoch's number."""

    seed: int
    epoch: int = 0
    position: int = 0

    def stream(self, data: Any, batch_size: int | None) -> Iterator[Batch]:
        # An iterator cannot be replayed, so it is taken to stand where the last call left it.
        to_skip = 0 if isinstance(data, Iterator) else self.position
        while True:
            epoch, count = _epoch(data, batch_size), 0
            for count in itertools.count():
                with seeded(self.seed, "batch", self.epoch, count):
                    batch = next(epoch, None)
                if batch is None:
                    break
                if count >= to_skip:
                    self.position += 1
                    yield batch
            if count == 0:
                raise ValueError(
                    "The data ran out: it is empty, or an iterator that has been used up. Pass "
                    "tensors, a list or a DataLoader, which can be read again."
                )
            self.epoch, self.position, to_skip = self.epoch + 1, 0, 0


def _epoch(data: Any, batch_size: int | None) -> Iterator[Batch]:
    if batch_size is None or not is_one_batch(data):
        yield from batches(data, batch_size)
        return
    [whole] = batches(data)
    if not (size := whole.size()):
        return
    batch_size = min(as_count("batch_size", batch_size, least=1), size)
    # A short last batch would have a noisier gradient. The rows left out differ in each epoch.
    order = torch.randperm(size, device="cpu")[: size - size % batch_size]
    devices = {getattr(part, "device", "cpu") for part in whole if part is not None}
    if len(devices) == 1:
        order = order.to(devices.pop())  # Once an epoch, as each such copy stalls a GPU.
    yield from map(whole.rows, order.split(batch_size))
