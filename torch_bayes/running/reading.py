"""Reads every value of a run's data, in whichever form they come, for a digest."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ..data.batches import batches
from ..data.examples import targets_of
from ..data.fingerprint import Fingerprint
from ..data.minibatches import is_stored
from ..randomness import all_seeded
from ..screening.counting import rows_of, tensors_behind
from ..storage.digests import digest

_OF_ALL_ROWS = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)


def outline(data: Any) -> Any:
    """The data, if they are in memory; or how a loader goes through them."""
    if not isinstance(data, DataLoader):
        return data if is_stored(data) else [type(data).__name__, _length(data)]
    batching = data.batch_sampler or data
    order = getattr(batching, "sampler", None)
    settings = [getattr(batching, name, None) for name in ("batch_size", "drop_last")]
    picks = [getattr(order, name, None) for name in ("indices", "weights")]
    return [_length(data), _length(data.dataset), settings, order, picks]


def digest_of_items(data: Any) -> int | None:
    """One pass over a loader. None for data in memory, and for a stream that may never end."""
    if is_stored(data) or isinstance(data, Iterator) or _length(data) is None:
        return None
    if isinstance(data, DataLoader) and (behind := tensors_behind(data)) is not None:
        return digest(behind)
    with all_seeded("items"):
        if not isinstance(data, DataLoader) or (rows := _rows(data)) is None:
            return _whatever_their_order(data)
        names = ("num_workers", "worker_init_fn", "multiprocessing_context")
        workers = {name: getattr(data, name) for name in names}
        return digest(list(DataLoader(_Digests(data, rows), None, **workers)))


class _Digests(Dataset[int]):
    """Of a loader's batches, in the order of their rows. Workers send back only these."""

    def __init__(self, loader: DataLoader[Any], rows: Sequence[int]) -> None:
        self.dataset, self.collate, self.rows = loader.dataset, loader.collate_fn, rows
        self.size = loader.batch_size or 1

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __getitem__(self, index: int) -> int:
        rows = [int(row) for row in self.rows[index * self.size : (index + 1) * self.size]]
        with all_seeded("items", index):  # So that augmentations repeat, with any workers.
            fetch = getattr(self.dataset, "__getitems__", None)
            try:
                items = fetch(rows) if fetch else [self.dataset[row] for row in rows]
                return digest(self.collate(items))
            except Exception as error:  # The run may never come to these rows, or batch them so.
                return digest(type(error).__name__)


def _rows(loader: DataLoader[Any]) -> Sequence[int] | None:
    if (rows := rows_of(loader)) is not None:
        return rows
    is_plain = type(loader) is DataLoader and loader.batch_size is not None
    return (
        range(_length(loader.dataset) or 0)
        if is_plain and type(loader.sampler) in _OF_ALL_ROWS
        else None
    )


def _whatever_their_order(data: Iterable[Any]) -> int:
    found = Fingerprint()
    for batch in itertools.islice(batches(data), _length(data)):
        found = found.including(batch, targets_of(batch))
    return digest(found)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None
