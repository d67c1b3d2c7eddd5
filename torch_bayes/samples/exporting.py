"""Draws as arrays of shape (chain, draw, …), for users and for ArviZ."""

import itertools
import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_fits
from ..data.batches import NO_INPUTS, Batch
from ..data.examples import targets_of
from .ledger import Draw
from .snapshots import PRIOR, Snapshot, Subject
from .staging import DrawStage
from .stores import DrawReader

_UNEVEN = 1.5  # The ratio of the largest weight to the least.
_ARVIZ_NAMES = {"acceptance": "acceptance_rate", "diverged": "diverging", "evaluations": "n_steps"}


def even_chains(draws: Sequence[Draw], trim: bool) -> list[list[Draw]]:
    chains = [list(own) for _, own in itertools.groupby(draws, lambda draw: draw.chain)]
    length = min(lengths := [len(own) for own in chains])
    if not trim and length != max(lengths):
        raise ValueError(f"The chains hold {lengths} draws: pass trim=True to even them out.")
    return [own[-length:] for own in chains]


def stacked(chains: Sequence[Sequence[Draw]], read: DrawReader) -> Snapshot:
    first, shape = read(chains[0][0]), (len(chains), len(chains[0]))
    shared = set.intersection(*(set(draw.precisions) for draws in chains for draw in draws))
    first = {name: t for name, t in first.items() if name in shared or not name.startswith(PRIOR)}
    size = shape[0] * shape[1] * sum(tensor.nbytes for tensor in first.values())
    check_fits(size, "The stacked draws", "Read them one at a time, as samples[i].")
    stacks = {name: t.new_empty(*shape, *t.shape, device="cpu") for name, t in first.items()}
    for row, draws in enumerate(chains):
        for column, draw in enumerate(draws):
            snapshot = read(draw)
            for name, stack in stacks.items():
                stack[row, column] = snapshot[name].detach()
    return stacks


def in_own_units(subject: Subject, stacks: Snapshot) -> Snapshot:
    likelihood = subject.likelihood
    return stacks if likelihood is None else likelihood.in_own_units(stacks, "likelihood.")


def log_likelihoods(
    stage: DrawStage, chains: Sequence[Sequence[Draw]], read: DrawReader, data: Iterable[Batch]
) -> Tensor:
    """Each example's under each draw, (chain, draw, example)."""
    draws, parts = [draw for own in chains for draw in own], list[Tensor]()
    if max(draw.weight for draw in draws) > _UNEVEN * min(draw.weight for draw in draws):
        warnings.warn(
            "The draws' weights differ, as under a falling lr, but az.loo and az.compare ignore "
            "them. Sample at a constant lr.",
            stacklevel=3,
        )
    for batch in data:
        rows = batch.size() + sum(part.shape[1] for part in parts)
        check_fits(16 * len(draws) * rows, "The log-likelihoods", "Pass samples.subset(count).")
        targets, each = targets_of(batch), []
        for draw in draws:
            prediction = stage.predict(read(draw), batch.inputs, None)
            each.append(prediction.log_prob(targets).cpu().double())
        parts.append(torch.stack(each))
    if not parts:
        raise ValueError(NO_INPUTS)
    return torch.cat(parts, 1).unflatten(0, (len(chains), -1))


def to_arviz(
    subject: Subject, chains: Sequence[Sequence[Draw]], read: DrawReader, pointwise: Tensor | None
) -> Any:
    sampled = {name for name, tensor in subject.members().items() if tensor.requires_grad}
    moving = {
        name: t
        for name, t in stacked(chains, read).items()
        if name in sampled
        or name.startswith(PRIOR)
        or (name.startswith("likelihood.") and (t != t[0, 0]).any())
    }
    posterior = {
        name.removeprefix(PRIOR).removeprefix("model."): (
            t.float() if t.itemsize < 4 else t
        ).numpy()
        for name, t in in_own_units(subject, moving).items()
    }
    records = [[json.loads(draw.statistics) for draw in draws] for draws in chains]
    statistics = {"weight": np.array([[draw.weight for draw in draws] for draws in chains])}
    for name in records[0][0]:
        if all(name in record for own in records for record in own):
            values = np.array([[record[name] for record in own] for own in records])
            statistics[_ARVIZ_NAMES.get(name, name)] = values
    extra = {} if pointwise is None else {"log_likelihood": {"y": pointwise.numpy()}}
    return container(posterior=posterior, sample_stats=statistics, **extra)


def arviz_module() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces its successor.
            import arviz
    except ImportError as error:
        raise ImportError('This needs ArviZ: pip install ".[arviz]"') from error
    return arviz


def container(**groups: dict[str, Any]) -> Any:
    """ArviZ's own, from groups of arrays shaped (chain, draw, …)."""
    arviz = arviz_module()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(More chains|chain dimension)")  # They are in order.
        # Each major version silently misreads, or refuses, the other's form.
        if int(arviz.__version__.partition(".")[0]) >= 1:
            return arviz.from_dict(groups)
        return arviz.from_dict(**groups)
