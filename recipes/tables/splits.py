"""Which rows each split holds out."""

import re
from pathlib import Path

import torch
from torch import Tensor

from ..common.cells import shown
from ..common.errors import UsageError
from .reading import read_text

INDICES = "test_indices.csv"
_LEAST_TRAINING_ROWS = 5


def seeded_splits(rows: int, count: int, seed: int) -> list[Tensor]:
    """A tenth of the rows each. A larger count begins with the same splits."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randperm(rows, generator=generator)[: round(rows / 10)] for _ in range(count)]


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
