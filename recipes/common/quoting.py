"""Quoted cells, which may be long and span lines, in every reader of delimited text."""

import contextlib
import csv
import warnings
from collections.abc import Iterator
from pathlib import Path

from .cells import as_number


@contextlib.contextmanager
def cells_of_any_length() -> Iterator[None]:
    """The csv module stops at 131,072 characters, by a setting of the whole process."""
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def warn_of_joined_rows(path: Path, last_row: int, cells: list[str], separator: str) -> None:
    """A text that opens with a quote, and a later one that ends with one, read as a single cell."""
    if "\n" not in (record := separator.join(cells)):
        return
    lines = [line.split(separator) for line in record.split("\n") if line.strip()]
    others = [place for place, cell in enumerate(cells) if "\n" not in cell]
    if not others or any(len(line) != len(cells) for line in lines):
        return

    def kind(cell: str) -> str | bool:
        """Prose is full of commas, so between those only numbers and equal words are alike."""
        return bool(as_number(cell.strip())) or (separator != "\t" and cell)

    if len({tuple(kind(line[place]) for place in others) for line in lines}) < len(lines):
        first_row = last_row - record.count("\n")
        warnings.warn(
            f"{path}: lines {first_row} to {last_row} look like {len(lines)} rows, but are read as "
            'one, because a quote (") opens in the first and closes in the last. If they are rows, '
            "put each text that has a quote in quotes, and double those within it.",
            stacklevel=2,
        )
