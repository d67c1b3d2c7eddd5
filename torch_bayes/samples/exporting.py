"""Draws as arrays of shape (chain, draw, …), for users and for ArviZ."""

import itertools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..checks import check_fits
from .ledger import Draw
from .snapshots import PRIOR, Snapshot, Subject
from .stores import DrawReader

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


def to_arviz(subject: Subject, chains: Sequence[Sequence[Draw]], read: DrawReader) -> Any:
    sampled = {name for name, tensor in subject.members().items() if tensor.requires_grad}
    posterior = {
        name.removeprefix(PRIOR).removeprefix("model."): (
            t.float() if t.itemsize < 4 else t
        ).numpy()
        for name, t in stacked(chains, read).items()
        if name in sampled
        or name.startswith(PRIOR)
        or (name.startswith("likelihood.") and (t != t[0, 0]).any())
    }
    records = [[json.loads(draw.statistics) for draw in draws] for draws in chains]
    statistics = {"weight": np.array([[draw.weight for draw in draws] for draws in chains])}
    for name in records[0][0]:
        if all(name in record for own in records for record in own):
            values = np.array([[record[name] for record in own] for own in records])
            statistics[_ARVIZ_NAMES.get(name, name)] = values
    return container(posterior=posterior, sample_stats=statistics)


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
