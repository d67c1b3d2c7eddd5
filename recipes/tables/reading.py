"""A delimited text file, as people and spreadsheets save it, read into named columns of text."""

import collections
import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..common.cells import as_inert, as_number, folded, is_missing, shown
from ..common.errors import UsageError
from ..common.quoting import cells_of_any_length, warn_of_joined_rows

MOST_BYTES, MOST_ROWS, MOST_COLUMNS = 25_000_000, 100_000, 1000
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SEPARATORS = "\t;|, "  # Of two that suit the file equally, the earlier is less likely in a cell.
_LINES_TO_JUDGE_BY, _CHARACTERS_TO_JUDGE_BY = 200, 500_000
_QUOTED = re.compile(r'(?<![^\s;|,])(?:"[^"]*")+')
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")

Line = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    #: Each cell's line in the file, counted from 1.
    rows: list[int]
    path: Path

    def error(self, index: int, problem: str) -> UsageError:
        place = f"{self.path}, row {self.rows[index]}, column {shown(self.name)}"
        return UsageError(f"{place}: {problem}")


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    columns: list[Column]
    separator: str = ","
    #: What was left out, for the user to see.
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def column(self, name: str, purpose: str) -> Column:
        """The column of that name, or else the only one that differs in case or spacing."""
        exact = [column for column in self.columns if column.name == name]
        found = exact or [c for c in self.columns if folded(c.name) == folded(name)]
        if len(found) == 1:
            return found[0]
        names = ", ".join(shown(column.name) for column in (found or self.columns)[:30])
        count = "several columns like" if found else "no column"
        raise UsageError(f"{self.path} has {count} {shown(name)} {purpose}. It has {names}.")


@cells_of_any_length()
def read_sheet(path: Path) -> Sheet:
    """Leaves out blank rows, blank columns, and any title above the header."""
    text = read_text(path)
    separator = _separator(text)
    lines = list(itertools.islice(_lines(path, text, separator), MOST_ROWS + _LINES_TO_JUDGE_BY))
    start = _header_index(path, lines[:_LINES_TO_JUDGE_BY])
    if len(lines) - start - 1 > MOST_ROWS:
        raise UsageError(f"{path} has over {MOST_ROWS:,} rows, the limit. Give a sample of them.")
    notes = [
        f"Row {row} of {path} is taken as a title: {shown(' '.join(cells).strip())}."
        for row, cells in lines[:start]
    ]
    columns = _columns(path, lines[start], lines[start + 1 :])
    return Sheet(path, columns, separator, tuple(notes))


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). Give a CSV file.") from error
    if len(content) > MOST_BYTES:
        raise UsageError(
            f"{path} is over {MOST_BYTES // 10**6} MB, the limit. Give a sample of its rows."
        )
    # Numbers and separators count as "mess", so no amount of it may rule an encoding out.
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf"))
    match = min(matches, key=lambda each: "utf_8" not in each.could_be_from_charset, default=None)
    if match is None or "\0" in (text := str(match)):
        raise UsageError(
            f"{path} is not a text file, or has NUL bytes. In a spreadsheet, save it as CSV UTF-8."
        )
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def as_csv(rows: list[list[str]], separator: str) -> bytes:
    """With the byte-order mark by which Excel knows UTF-8, and with no cell that it would run."""
    writer = csv.writer(file := io.StringIO(), delimiter=separator.strip(" ") or ",")
    writer.writerows(map(as_inert, row) for row in rows)
    return file.getvalue().encode("utf-8-sig")


def _separator(text: str) -> str:
    """The one that cuts the most lines into the same number of cells."""
    unquoted = _QUOTED.sub("text", text)[:_CHARACTERS_TO_JUDGE_BY]
    lines = re.findall(r"[^\r\n]+", unquoted)[:_LINES_TO_JUDGE_BY]
    spaced = (re.sub(" +", " ", line.strip(" ")) for line in lines)
    unpadded = [re.sub(r" ?([\t;|,]) ?", r"\1", line) for line in spaced]

    def regular_lines(separator: str) -> int:
        counts = collections.Counter(line.count(separator) for line in unpadded)
        return max((lines for count, lines in counts.items() if count), default=0)

    return max(_SEPARATORS, key=regular_lines)


def _lines(path: Path, text: str, separator: str) -> Iterator[Line]:
    """Those that are not blank, with their numbers."""
    file, row = io.StringIO(text, newline=None), 1
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if len(cells) > MOST_COLUMNS:
                raise UsageError(
                    f"{path}, row {row}: {len(cells):,} columns are over the limit of "
                    f"{MOST_COLUMNS:,}. Keep those that matter."
                )
            warn_of_joined_rows(path, reader.line_num, cells, separator)
            if any(cells := [cell.strip() for cell in cells]):
                yield row, cells
            row = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{path}, row {row}: a quote (") is left open, or text follows it ({error}). Put the '
            "whole cell in quotes, and double any within it."
        ) from error


def _header_index(path: Path, lines: list[Line]) -> int:
    """The first line with as many cells as most have. pandas leaves out the first name."""
    if len(lines) < 2:
        raise UsageError(f"{path} needs a row of column names, and rows of values below it.")
    filled = [sum(map(bool, cells)) for _, cells in lines]
    usual = collections.Counter(reversed(filled)).most_common(1)[0][0]
    start = next(
        index
        for index, (_, cells) in enumerate(lines)
        if filled[index] + (not cells[0] and filled[index] > 1) >= usual
    )
    pairs = zip(lines[start][1], lines[min(start + 1, len(lines) - 1)][1], strict=False)
    above_numbers = [name for name, cell in pairs if as_number(cell)]
    if start == len(lines) - 1 or (
        above_numbers and all(as_number(name) or is_missing(name) for name in above_numbers)
    ):
        raise UsageError(
            f"{path}, row {lines[start][0]}: this is the first row of {usual} cells, but is not a "
            "header with values below it. Put a row above the values that names every column."
        )
    return start


def _columns(path: Path, header: Line, body: list[Line]) -> list[Column]:
    header_row, names = header
    width = max(place for place, name in enumerate(names, 1) if name)
    for row, cells in body:
        if len(cells) < width:
            raise UsageError(
                f"{path}, row {row}, column {shown(names[len(cells)])}: the row ends before this "
                f"column, with {len(cells)} of {width} cells. Complete the row, or delete it."
            )
        for place, cell in enumerate(cells[1:], 2):
            if cell and (place > width or not names[place - 1]):
                raise UsageError(
                    f"{path}, row {row}, column {place}: {shown(cell)} has no name above it in row "
                    f"{header_row}. Name the column, or put quotes round cells with a separator."
                )
    for place, name in enumerate(names):
        if name and (first := names.index(name)) < place:
            raise UsageError(
                f"{path}, row {header_row}: columns {first + 1} and {place + 1} are both called "
                f"{shown(name)}. Rename one."
            )
    rows = [row for row, _ in body]
    columns = (Column(names[i], [cells[i] for _, cells in body], rows, path) for i in range(width))
    return [column for column in columns if column.name or any(column.cells)]
