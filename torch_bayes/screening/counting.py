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

from ..data.batches import Batch, as_batch, batches
from ..data.minibatches import is_stored
from ..data.targets import IGNORED
from ..distributed.ranks import has_peers
from ..likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian, Likelihood
from ..likelihoods.terms import terms_by_row
from ..samplers import Sampler, groups

_TOLERATED = 0.05  # As in tb.diagnose. It changes the posterior's width by half as much.
_CHANCE = 1e-6  # Of a false warning from a shuffled first batch.
_KNOWN = (Categorical, Bernoulli, Gaussian, HeteroscedasticGaussian)

Terms = Callable[[Tensor], Tensor]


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
    targets = cast(Tensor, first.targets)
    if others or not targets.ndim or not any(map(groups.temperature, sampler.param_groups)):
        return
    is_known = any(type(likelihood).loss is kind.loss for kind in _KNOWN)
    if not is_known and given != len(targets):  # The minibatch's size is wrong for any loss.
        return
    is_ambiguous = targets.shape[1:].numel() > 1 and not isinstance(likelihood, Categorical)
    axes = output(first).ndim if is_known and is_ambiguous else 2

    def terms(targets: Tensor) -> Tensor:
        if is_known and len(targets):
            return terms_by_row(likelihood, targets, axes)
        return torch.ones(len(targets), dtype=torch.int64, device=targets.device)

    may_ignore = not isinstance(likelihood, Gaussian | HeteroscedasticGaussian) and is_known
    if (count := _count(data, targets, terms, may_ignore)) is None or not count.likeliest:
        return
    is_low = given < (1 - _TOLERATED) * count.least or given in count.slips
    # A rank may hold only a share.
    if not (is_low or (is_known and given > (1 + _TOLERATED) * count.most and not has_peers())):
        return
    number, about = count.likeliest, "" if count.is_exact else "about "
    what = "examples"
    if terms(targets).max() > 1:
        what = "tokens or positions, which are all but the last axis of the outputs"
    if may_ignore and (targets == IGNORED).any():
        what += f", not counting labels of {IGNORED}"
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


def _count(data: Any, first: Tensor, terms: Terms, may_ignore: bool) -> Count | None:
    if is_stored(data):
        # A list may hold one batch several times.
        given = {id(batch.targets): batch.targets for batch in batches(data)}.values()
        if not all(isinstance(targets, Tensor) and targets.ndim for targets in given):
            return None
        total = int(sum(terms(cast(Tensor, targets)).sum() for targets in given))
        return Count(total, total, total)
    if not isinstance(data, DataLoader) or (rows := rows_of(data)) is None:
        return None
    size, batch_size = len(rows), cast(int, data.batch_size)
    if (behind := tensors_behind(data)) is not None:
        total = int(terms(cast(Tensor, behind[0].targets)).cpu()[behind[1]].sum())
        count = Count(total, total, total)
    elif len(first) == min(size, batch_size):
        count = _estimate(data, size, terms(first), first[0].numel(), may_ignore)
    else:  # Its batches are cut again, or collated into other rows.
        return None
    if not data.drop_last:
        return count
    return count._replace(least=count.least * (1 - size % batch_size / size))


def _estimate(
    loader: DataLoader[Any], size: int, terms: Tensor, slots: int, may_ignore: bool
) -> Count:
    """From the ``terms`` in each row of the first batch, whose targets have ``slots`` a row."""
    seen, rows = int(terms.sum()), len(terms)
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
    most = size * slots if has_one_shape else math.inf
    return Count(likeliest, least, most, False, [n for n in slips if 2 * n <= likeliest])
