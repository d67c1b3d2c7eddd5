"""Other batches than the user's: fewer and larger ones, or a random share of their rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .batches import Batch, batches, is_one_batch, tensors_in

_ROWS, _ELEMENTS = 1024, 1 << 22


def count_examples(data: Any) -> int | None:
    """None where that would take a reading of the data."""
    if is_one_batch(data) or isinstance(data, list):
        return sum(batch.size() for batch in batches(data))
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        # Without a batch size, the sampler's items may be whole batches.
        is_known = data.batch_size is not None and isinstance(data.sampler, Sized)
        return len(cast(Sized, data.sampler)) if is_known else None
    if getattr(data, "batch_size", None) is None:
        return None
    return len(dataset) if isinstance(dataset := getattr(data, "dataset", None), Sized) else None


def guess_examples(data: Any, first: Batch) -> int:
    """Where even the batches cannot be counted, there is at least the first."""
    if (count := count_examples(data)) is not None:
        return count
    try:
        return len(data) * first.size()
    except TypeError:
        return first.size()


def regrouped(data: Iterable[Batch]) -> Iterator[Batch]:
    """The same rows in the same order, with small neighbours of one form joined."""
    waiting, rows, elements = list[Batch](), 0, 0
    for batch in data:
        form, size = _form(batch), sum(tensor.numel() for tensor in tensors_in(batch))
        is_full = rows + batch.size() > _ROWS or elements + size > _ELEMENTS
        if waiting and (is_full or form != _form(waiting[0])):
            yield _joined(waiting)
            waiting, rows, elements = [], 0, 0
        if form is None or 2 * batch.size() > _ROWS or 2 * size > _ELEMENTS:
            yield from [_joined(waiting), batch] if waiting else [batch]
            waiting, rows, elements = [], 0, 0
        else:
            waiting.append(batch.mapped(Tensor.clone))  # A loader may reuse its memory.
            rows, elements = rows + batch.size(), elements + size
    if waiting:
        yield _joined(waiting)


def thinned(data: Iterable[Batch], share: float, seed: int) -> Iterator[Batch]:
    """That share of the rows, from all over the data: one at random from each run of 1/share."""
    generator, seen = torch.Generator().manual_seed(seed), 0
    picks = torch.empty(0, dtype=torch.float64, device="cpu")
    for batch in data:
        if share >= 1:
            yield batch
            continue
        # Drawn as the runs come, so that the choice does not depend on the batching.
        start, seen = seen, seen + batch.size()
        while len(picks) < seen * share + 1:
            more = torch.rand(_ROWS, generator=generator, dtype=torch.float64, device="cpu")
            runs = torch.arange(len(picks), len(picks) + _ROWS, device="cpu")
            picks = torch.cat([picks, ((runs + more) / share).floor()])
        if len(rows := picks[(picks >= start) & (picks < seen)].long() - start):
            yield batch.rows(rows)


def _form(value: Any) -> object:
    """Equal for batches that can be joined, and None for one that holds more than rows."""
    if isinstance(value, Tensor):
        is_plain = value.ndim and value.layout == torch.strided and not value.is_nested
        return (value.shape[1:], value.dtype, value.device) if is_plain else None
    if isinstance(value, Batch) and value.targets is None:
        return _form(value.inputs)
    if isinstance(value, Mapping | Batch) or type(value) in (tuple, list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        forms = {key: _form(child) for key, child in items}
        return None if None in forms.values() else (isinstance(value, Mapping), forms)
    return None


def _joined(values: Sequence[Any]) -> Any:
    if len(values) == 1 or (first := values[0]) is None:
        return values[0]
    if isinstance(first, Tensor):
        return torch.cat(list(values))
    if isinstance(first, Mapping):
        return {key: _joined([value[key] for value in values]) for key in first}
    parts = [_joined(each) for each in zip(*values, strict=True)]
    return Batch(*parts) if isinstance(first, Batch) else type(first)(parts)
