"""Which rows each split holds out."""

import re
from pathlib import Path

import torch
from torch import Tensor

from ..common.cells import shown
from ..common.errors import UsageError
from ..common.formats import read_text

INDICES = "test_indices.csv"
_LEAST_TRAINING_ROWS, _LEAST_OF_A_CLASS = 5, 2


def seeded_splits(rows: int, count: int, seed: int, labels: Tensor | None) -> list[Tensor]:
    """A tenth of the rows each. A larger count begins with the same splits."""
    generator, splits = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        order = torch.randperm(rows, generator=generator)
        if labels is not None:
            kept = [order[labels[order] == own][-_LEAST_OF_A_CLASS:] for own in labels.unique()]
            order = order[~torch.isin(order, torch.cat(kept))]
        splits.append(order[: round(rows / 10)])
    return splits


def check_classes(path: Path, splits: list[Tensor], labels: Tensor, classes: list[str]) -> None:
    for number, test in enumerate(splits, 1):
        left = labels.bincount() - labels[test].bincount(minlength=len(classes))
        if left.min() < _LEAST_OF_A_CLASS:
            raise UsageError(
                f"Split {number} of {path} leaves {left.min()} rows of the class "
                f"{shown(classes[left.argmin()])} to train on. Leave {_LEAST_OF_A_CLASS} at least."
            )


def read_splits(path: Path, rows: int) -> list[Tensor]:
    """A line for each split, which lists its test rows, counted from 0."""
    splits = []
    for row, line in enumerate(read_text(path).splitlines(), 1):
        held: dict[int, None] = {}
        for column, cell in enumerate(re.findall(r'[^\s,;|"]+', line), 1):
            index = int(cell) if re.fullmatch("[0-9]{1,9}", cell) else rows
            if index >= rows or index in held:
                problem = "comes twice" if index in held else f"is not a row from 0 to {rows - 1}"
                raise UsageError(
                    f"{path}, row {row}, column {column}: {shown(cell)} {problem}. Correct it, or "
                    "move this file away to get seeded splits."
                )
            held[index] = None
        if rows - len(held) < _LEAST_TRAINING_ROWS:
            raise UsageError(
                f"{path}, row {row}: this leaves {rows - len(held)} rows to train on. List only "
                f"the test rows, and leave {_LEAST_TRAINING_ROWS} at least."
            )
        if held:
            splits.append(torch.tensor(list(held)))
    if not splits:
        raise UsageError(f"{path} is empty. List each split's test rows on a line, or delete it.")
    return splits


def training_rows(rows: int, test: Tensor) -> Tensor:
    everything = torch.arange(rows)
    return everything[~torch.isin(everything, test)]
