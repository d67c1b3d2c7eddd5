"""Rows of cells from delimited text: which separator it has, and on which line each row starts."""

import collections
import contextlib
import csv
import io
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from .cells import as_number, names_each_once
from .errors import UsageError

Row = tuple[int, list[str]]
"""Its number in the file, counted from 1, and its cells."""

_SEPARATORS = "\t;|, "  # Of two that suit the file equally, the earlier is less likely in a cell.
_LINES_TO_JUDGE_BY, _CHARACTERS_TO_JUDGE_BY, _ROWS_AT_ONCE = 200, 500_000, 2000
_QUOTED = r'(?:"[^"]*")+'


def header_naming(text: str, wanted: Sequence[str]) -> tuple[int, str] | None:
    """The first line that names these columns, from 0, and its separator.

    Beside free text, only the header can tell which the separator is.
    """
    for index, line in enumerate(text[:_CHARACTERS_TO_JUDGE_BY].split("\n")[:_LINES_TO_JUDGE_BY]):
        for separator in ",\t;|":
            cells = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
            if names_each_once(next(cells, []), wanted):
                return index, separator
    return None


def separator_of(text: str) -> str:
    """The one that cuts the most lines into the same number of cells."""
    unquoted = re.sub(rf"(?<![^\s;|,]){_QUOTED}", "text", text)[:_CHARACTERS_TO_JUDGE_BY]
    lines = re.findall(".+", unquoted)[:_LINES_TO_JUDGE_BY]
    spaced = (re.sub(" +", " ", line.strip(" ")) for line in lines)
    unpadded = [re.sub(r" ?([\t;|,]) ?", r"\1", line) for line in spaced]

    def regular_lines(separator: str) -> int:
        counts = collections.Counter(line.count(separator) for line in unpadded)
        return max((lines for count, lines in counts.items() if count), default=0)

    return max(_SEPARATORS, key=regular_lines)


def delimited_rows(
    path: Path, text: str, separator: str, row: int = 1
) -> Generator[Row, None, None]:
    """``row`` is the number of the text's first line."""
    import pandas as pd

    if not text.strip():
        return
    opening = rf"(?<![^\n{separator}]) *"
    unquoted = re.sub(opening + _QUOTED, "text", text)
    width = 1 + max(line.count(separator) for line in unquoted.split("\n"))
    # Only the Python engine refuses a stray quote, and tells a short row from empty cells.
    options = {"engine": "python", "names": range(width), "dtype": object, "na_filter": False}
    options |= {"skipinitialspace": True, "skip_blank_lines": False, "chunksize": _ROWS_AT_ONCE}
    first = row
    try:
        with _cells_of_any_length():
            for part in pd.read_csv(io.StringIO(text), sep=separator, header=None, **options):
                for padded in part.to_numpy().tolist():
                    cells = [cell for cell in padded if isinstance(cell, str)]
                    _warn_of_joined_rows(path, row, cells, separator)
                    yield row, cells
                    row += 1 + "".join(cells).count("\n")
    except (pd.errors.ParserError, csv.Error) as error:
        cell = rf' *+(?:(?>{_QUOTED})|(?!")[^\n{separator}]*+)'
        right = re.match(rf"(?:{cell}[\n{separator}])*+", text)
        row = first + text.count("\n", 0, right.end() if right else 0)
        raise UsageError(
            f'{path}, row {row}: a quote (") is left open, or text follows it. Put the whole cell '
            "in quotes, and double any within it."
        ) from error


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """Under pandas, the csv module stops at 131,072 characters, by a setting of the process."""
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _warn_of_joined_rows(path: Path, row: int, cells: list[str], separator: str) -> None:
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
        last_row = row + record.count("\n")
        warnings.warn(
            f"{path}: lines {row} to {last_row} look like {len(lines)} rows, but are read as "
            'one, because a quote (") opens in the first and closes in the last. If they are rows, '
            "put each text that has a quote in quotes, and double those within it.",
            stacklevel=2,
        )
