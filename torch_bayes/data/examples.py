"""Checks the examples that a model is fitted to."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..checks import all_finite
from .batches import Batch, batches, is_one_batch, tensors_in
from .targets import Target

Trial = Callable[[Batch], bool]
"""Whether the loss on a batch, and its gradient, are finite."""

Known = Callable[[Target], Target]
"""A likelihood's ``known_values``."""

_Place = tuple[Tensor, int]  # One of a batch's tensors, and a row of it.

UNLABELLED_VALIDATION = (
    'The validation data have no labels: give (x, y) as a tuple, or a mapping with "labels". A '
    "list [x, y] counts as two batches."
)


def targets_of(batch: Batch) -> Target:
    if not batch.has_targets:
        raise ValueError(
            'Fitting needs targets in a tensor: give (x, y) as a tuple, or a mapping with "labels".'
            " A list [x, y] counts as two batches."
        )
    return batch.targets


def check_finite(
    batch: Batch, known: Known, where: str = " of a batch", *, masks: bool = True
) -> None:
    """``where`` follows the row's number in an error. ``masks`` lets infinite inputs pass."""
    if not all_finite(tensors_in(targets_of(batch))):
        batch = Batch(batch.inputs, known(batch.targets))
    # Attention masks hold infinities on purpose. Elsewhere they show in the outputs.
    for tensor in tensors_in(batch):
        if not all_finite([tensor]):
            wrong = (
                tensor.isnan() if masks and not _is_target(batch, tensor) else ~tensor.isfinite()
            )
            if rows := _any_by_row(wrong).nonzero()[:1].tolist():
                raise _refusal(batch, (tensor, rows[0][0]), rows[0][0], where)


def placed_batches(data: Any) -> Iterator[tuple[Batch, str]]:
    """Each batch as it is given, with the words that say which it is."""
    for index, batch in enumerate(batches(data)):
        yield batch, "" if is_one_batch(data) else f" of batch {index}"


def checked_batches(data: Any, known: Known, *, masks: bool = True) -> Iterator[tuple[Batch, str]]:
    """Those with any examples, uncut, so that an error has the user's own row number."""
    for batch, where in placed_batches(data):
        if batch.size():
            check_finite(batch, known, where, masks=masks)
            yield batch, where


def refuse_harmful_rows(
    batch: Batch,
    trial: Trial,
    where: str,
    rows_at_once: int | None = None,
    most_trials: int | None = None,
    among: Tensor | None = None,
) -> None:
    """Name a row whose NaN or infinity spoils the loss. A mask's or an imputed one does not.

    With ``rows_at_once`` it tries minibatches of that size, of all rows or of those ``among``.
    """
    if all_finite(tensors_in(batch)):
        return
    parts = [(batch, None)] if rows_at_once is None else _suspect_parts(batch, rows_at_once, among)
    for part, rows in itertools.islice(parts, most_trials):
        if _passes(trial, part):
            continue
        places = list(_suspects(part))
        spoils = functools.partial(_spoils, trial, part, places)
        if not (count := bisect.bisect_left(range(len(places)), True, key=spoils)):
            return  # It fails without them too.
        place = places[count - 1]
        raise _refusal(part, place, place[1] if rows is None else int(rows[place[1]]), where)


def _suspect_parts(batch: Batch, size: int, among: Tensor | None) -> Iterator[tuple[Batch, Tensor]]:
    """Minibatches that cover the suspect rows, with their numbers. Those with NaN come first."""
    scores = torch.zeros(batch.size(), dtype=torch.int64, device="cpu")
    for tensor in tensors_in(batch):
        if tensor.ndim and not all_finite([tensor]):
            scores += _any_by_row(tensor.isinf()) * (2 if _is_target(batch, tensor) else 1)
            scores += _any_by_row(tensor.isnan()) * 4
    among = torch.arange(len(scores), device="cpu") if among is None else among
    order = among[scores[among].argsort(descending=True, stable=True)]
    for start in range(0, int(scores[among].count_nonzero()), size):
        rows = order[: start + size][-size:]  # A full one, as BatchNorm needs several rows.
        yield batch.rows(rows), rows


def _suspects(batch: Batch) -> Iterator[_Place]:
    for tensor in tensors_in(batch):
        if not all_finite([tensor]):
            rows = _any_by_row(~tensor.isfinite()).nonzero().tolist()
            yield from ((tensor, row) for [row] in rows)


def _spoils(trial: Trial, batch: Batch, places: list[_Place], count: int) -> bool:
    """Whether the first ``count`` places do, with zeros for what is not finite in the others."""

    def mended(tensor: Tensor) -> Tensor:
        if not (rows := [row for own, row in places[count:] if own is tensor]):
            return tensor
        copy = torch.atleast_1d(tensor.detach().clone())
        copy[rows] = copy[rows].nan_to_num(0, 0, 0)
        return copy.view_as(tensor)

    return not _passes(trial, batch.mapped(mended))


def _passes(trial: Trial, batch: Batch) -> bool:
    try:
        return trial(batch)
    except ValueError:  # A likelihood or a distribution may itself refuse NaN.
        return False


def _is_target(batch: Batch, tensor: Tensor) -> bool:
    return any(tensor is own for own in tensors_in(batch.targets))


def _any_by_row(flags: Tensor) -> Tensor:
    return torch.atleast_1d(flags)[..., None].flatten(1).any(1).cpu()


def _refusal(batch: Batch, place: _Place, number: int, where: str) -> ValueError:
    tensor, row = place
    part = "targets" if _is_target(batch, tensor) else "inputs"
    kind = "NaN" if torch.atleast_1d(tensor)[row].isnan().any() else "infinity"
    fix = "Remove or impute such rows."
    if (part, kind) == ("targets", "NaN"):
        fix += " If they are missing targets, give the likelihood ignore_nan=True."
    return ValueError(f"The {part} hold {kind} in row {number}{where}. {fix}")
