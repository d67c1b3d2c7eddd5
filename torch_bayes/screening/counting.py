"""Warns of a ``num_data`` that is not the number of terms that the loss averages over."""

import math
import warnings
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from ..data.batches import Batch, as_batch, batches, tensors_in
from ..data.minibatches import is_stored
from ..data.targets import Target
from ..distributed.ranks import has_peers
from ..likelihoods import Likelihood
from ..samplers import Sampler, groups

_TOLERATED = 0.05  # As in tb.diagnose. It changes the posterior's width by half as much.
_CHANCE = 1e-6  # Of a false warning from a shuffled first batch.

Terms = Callable[[Target], Tensor]


class Count(NamedTuple):
    """The likeliest number, and the least and the most that would be right."""

    likeliest: int
    least: float
    most: float
    is_exact: bool = True
    #: Numbers between those two that are wrong all the same.
    slips: Sequence[int] = ()


def check_num_data(
    sampler: Sampler,
    likelihood: Likelihood,
    data: Any,
    first: Batch,
    output: Callable[[Batch], Tensor],
) -> None:
    """Reads no stream beyond its ``first`` minibatch, and is quiet where that leaves a doubt."""
    given, *others = {group["num_data"] for group in sampler.param_groups}
    targets = next(tensors_in(first.targets))
    if others or not targets.ndim or not any(map(groups.temperature, sampler.param_groups)):
        return
    is_known = likelihood.is_from_library("loss") or likelihood.offers("count_terms")
    if not is_known and given != len(targets):  # The minibatch's size is wrong for any loss.
        return
    axes = output(first).ndim if is_known and targets.shape[1:].numel() > 1 else 2

    def terms(target: Target) -> Tensor:
        rows = len(tensor := next(tensors_in(target)))
        if is_known and rows:
            return likelihood.count_terms(target, axes)
        return torch.ones(rows, dtype=torch.int64, device=tensor.device)

    is_plain = isinstance(first.targets, Tensor) and not likelihood.ignore_nan
    may_ignore = is_known and (likelihood.squashing is not None or not is_plain)
    if (count := _count(data, first.targets, terms, may_ignore)) is None or not count.likeliest:
        return
    is_low = given < (1 - _TOLERATED) * count.least or given in count.slips
    # A rank may hold only a share.
    if not (is_low or (is_known and given > (1 + _TOLERATED) * count.most and not has_peers())):
        return
    number, about = count.likeliest, "" if count.is_exact else "about "
    what = "examples"
    positions, counted = targets.shape[1 : axes - 1].numel(), terms(first.targets)
    if counted.is_floating_point():
        what = "labels, each counted by the weight of its class"
    elif counted.max() > 1:
        what = "tokens or positions, which are all but the last axis of the outputs"
    if may_ignore and is_plain and (targets == (label := likelihood.labelling.ignore_index)).any():
        what += f", not counting labels of {label}"
    elif not is_plain and (counted < positions).any():
        what += ", not counting those whose target is missing"
    warnings.warn(
        f"num_data={given}, but the loss averages over {about}{number:,} {what}. The draws will be "
        f"too {'wide' if is_low else 'narrow'}: pass {about}num_data={number}.",
        stacklevel=4,
    )


def rows_of(loader: DataLoader[Any]) -> Sequence[int] | None:
    """The rows of its dataset that a loader gives, if it batches and samples in a plain way."""
    sampler = loader.sampler
    if type(loader) is not DataLoader or loader.batch_size is None:
        return None
    if type(sampler) is SubsetRandomSampler:
        return sampler.indices
    if type(sampler) not in (SequentialSampler, RandomSampler):
        return None
    size = len(cast(Sized, loader.dataset))
    return range(size) if len(cast(Sized, sampler)) == size else None


def tensors_behind(loader: DataLoader[Any]) -> tuple[Batch, Tensor] | None:
    """The tensors that a loader merely cuts up, and the rows of them that it gives."""
    dataset, subsets = loader.dataset, list[Sequence[int]]()
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    is_plain = type(dataset) is TensorDataset and loader.collate_fn is default_collate
    if not is_plain or len(tensors := cast(TensorDataset, dataset).tensors) != 2:
        return None
    if (given := rows_of(loader)) is None:
        return None
    is_all = isinstance(given, range) and given == range(len(given))
    rows = torch.arange(len(given), device="cpu") if is_all else torch.as_tensor(given).cpu()
    for indices in subsets:
        rows = torch.as_tensor(indices).cpu()[rows]
    return as_batch(tensors), rows


def _count(data: Any, first: Target, terms: Terms, may_ignore: bool) -> Count | None:
    if is_stored(data):
        # A list may hold one batch several times.
        given = {id(batch.targets): batch for batch in batches(data)}.values()
        if not all(b.has_targets and next(tensors_in(b.targets)).ndim for b in given):
            return None
        total = round(sum(terms(batch.targets).sum().item() for batch in given))
        return Count(total, total, total)
    if not isinstance(data, DataLoader) or (rows := rows_of(data)) is None:
        return None
    size, batch_size = len(rows), cast(int, data.batch_size)
    if (behind := tensors_behind(data)) is not None:
        total = round(terms(behind[0].targets).cpu()[behind[1]].sum().item())
        count = Count(total, total, total)
    elif len(tensor := next(tensors_in(first))) == min(size, batch_size):
        count = _estimate(data, size, terms(first), tensor[0].numel(), may_ignore)
    else:  # Its batches are cut again, or collated into other rows.
        return None
    if not data.drop_last:
        return count
    return count._replace(least=count.least * (1 - size % batch_size / size))


def _estimate(
    loader: DataLoader[Any], size: int, terms: Tensor, slots: int, may_ignore: bool
) -> Count:
    """From the ``terms`` in each row of the first batch, whose targets have ``slots`` a row."""
    seen, rows = round(terms.sum().item()), len(terms)
    likeliest = round(seen * size / rows)
    if rows == size:
        return Count(seen, seen, seen)
    has_one_shape = slots == 1 or (loader.collate_fn is default_collate and rows > 1)
    if has_one_shape and not may_ignore:
        return Count(likeliest, likeliest, likeliest)
    # Other batches may be shorter, or hold more labels that are ignored.
    least, fewest = float(seen), int(terms.min())
    if type(loader.sampler) is not SequentialSampler:
        least = max(least, size * fewest * _CHANCE ** (1 / rows))
    # Still, the number of rows in a batch or of batches is a slip, as is that of long sequences.
    slips = (rows, len(loader), size) if fewest else ()
    most = size * slots if has_one_shape and not terms.is_floating_point() else math.inf
    return Count(likeliest, least, most, False, [n for n in slips if 2 * n <= likeliest])
