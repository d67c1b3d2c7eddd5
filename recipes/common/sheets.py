"""The one reader of tables: a file as people save it becomes named columns of text."""

import collections
import csv
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cells import as_inert, as_number, folded, is_missing, names_each_once, shown
from .delimited import Row
from .errors import UsageError
from .formats import Grid, check_size, read_grid

_ROWS_TO_JUDGE_BY = 200


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    #: Each cell's row in the file, counted from 1.
    rows: list[int]
    path: Path
    #: Whether the file itself says that these are categories.
    is_categorical: bool = False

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
    #: Whether the file holds numbers as numbers. They are then written with a decimal point.
    is_typed: bool = False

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


def read_sheet(path: Path, only: str | None = None) -> Sheet:
    """Leaves out blank rows, blank columns, and any title above the header.

    ``only`` names the one column that is needed. If the file has no other, each line is one cell.
    """
    grid = read_grid(path, only=only)
    rows = _filled(grid)
    if only and rows[1:] and {len(cells) for _, cells in rows} == {1}:
        return _one_column(path, grid, rows[0])
    if len(rows) < 2:
        raise UsageError(f"{path} needs a row of column names, and rows of values below it.")
    start = 0 if grid.starts_with_header else _header_index(path, rows[:_ROWS_TO_JUDGE_BY])
    check_size(path, len(rows) - start - 1, max(len(cells) for _, cells in rows))
    notes = [
        f"Row {row} of {path} is taken as a title: {shown(' '.join(cells).strip())}."
        for row, cells in rows[:start]
    ]
    (header_row, names), body = rows[start], rows[start + 1 :]
    names = names[: max(place for place, name in enumerate(names, 1) if name)]
    for place, name in enumerate(names):
        if name and (first := names.index(name)) < place:
            raise UsageError(
                f"{path}, row {header_row}: columns {first + 1} and {place + 1} are both called "
                f"{shown(name)}. Rename one."
            )
    named = [place for place, name in enumerate(names) if name or not place]
    columns = _columns(path, (header_row, names), body, named, unused=())
    columns = [
        dataclasses.replace(column, is_categorical=column.name in grid.categorical)
        for column in columns
        if column.name or any(column.cells)
    ]
    return Sheet(path, columns, grid.separator, (*grid.notes, *notes), grid.is_typed)


def read_columns(path: Path, wanted: Sequence[str], fix: str) -> list[Column]:
    """These columns alone, of any size, with their texts as they are. The rest is not looked at."""
    grid = read_grid(path, wanted)
    rows = _filled(grid)
    headers = (i for i, (_, cells) in enumerate(rows) if names_each_once(cells, wanted))
    if (start := next(headers, None)) is None or start >= _ROWS_TO_JUDGE_BY:
        raise UsageError(
            f"{path} has no header that names {' and '.join(map(repr, wanted))} once each: it "
            f"begins {shown(', '.join(rows[0][1]) if rows else '')}. {fix}"
        )
    for note in grid.notes:
        print(note)
    names = [name.lower() for name in rows[start][1]]
    body = [row for row in rows[start + 1 :] if [cell.lower() for cell in row[1]] != names]
    places = [names.index(name.lower()) for name in wanted]
    return _columns(path, rows[start], body, places, unused=range(len(names)))


def sheet_of(frame: Any, path: Path) -> Sheet:
    """From a DataFrame of numbers."""
    rows = list(range(2, len(frame) + 2))
    return Sheet(path, [Column(n, list(map(str, own)), rows, path) for n, own in frame.items()])


def as_csv(rows: list[list[str]], separator: str) -> bytes:
    """With the byte-order mark by which Excel knows UTF-8, and with no cell that it would run."""
    writer = csv.writer(file := io.StringIO(), delimiter=separator.strip(" ") or ",")
    writer.writerows(map(as_inert, row) for row in rows)
    return file.getvalue().encode("utf-8-sig")


def _one_column(path: Path, grid: Grid, header: Row) -> Sheet:
    """Here an empty cell is a missing value, and not a blank row."""
    body = {row: cells[0].strip() for row, cells in grid.rows if cells and row > header[0]}
    check_size(path, len(body), 1)
    column = Column(header[1][0], list(body.values()), list(body), path)
    return Sheet(path, [column], grid.separator, grid.notes, grid.is_typed)


def _filled(grid: Grid) -> list[Row]:
    stripped = ((row, [cell.strip() for cell in cells]) for row, cells in grid.rows)
    return [(row, cells) for row, cells in stripped if any(cells)]


def _header_index(path: Path, lines: list[Row]) -> int:
    """The first line with as many cells as most have. pandas leaves out the first name."""
    filled = [sum(map(bool, cells)) for _, cells in lines]
    usual = collections.Counter(reversed(filled)).most_common(1)[0][0]
    start = next(
        index
        for index, (_, cells) in enumerate(lines)
        if filled[index] + (not cells[0] and filled[index] > 1) >= usual
    )
    # Where most rows have gaps, a title may be as full as they are, but lacks the later columns.
    reach = [max(place for place, cell in enumerate(cells) if cell) for _, cells in lines]
    while (
        sum(own > reach[start] for own in reach) > len(lines) / 2
        and max(filled[start + 1 : start + 2], default=0) > usual
    ):
        start += 1
    below = [cells for _, cells in lines[start + 1 :]]
    own = [  # Each name, with the values under it. Row labels have none.
        (name, [cells[place] for cells in below if cells[place:] and not is_missing(cells[place])])
        for place, name in enumerate(lines[start][1])
        if name or place
    ]
    above_numbers = [name for name, cells in own if cells and as_number(cells[0])]
    are_values = all(name in cells or not name for name, cells in own)
    if (
        not below
        or are_values
        or (above_numbers and all(as_number(name) or is_missing(name) for name in above_numbers))
    ):
        raise UsageError(
            f"{path}, row {lines[start][0]}: this is the first row of {usual} cells, but is not a "
            "header with values below it. Put a row above the values that names every column."
        )
    return start


def _columns(
    path: Path, header: Row, body: list[Row], places: list[int], unused: Sequence[int]
) -> list[Column]:
    """Those at ``places``. A value that is in none of them, nor in the ``unused``, is refused."""
    (header_row, names), known, last = header, {*places, *unused}, max(places)
    for row, cells in body:
        if len(cells) <= last:
            raise UsageError(
                f"{path}, row {row}, column {shown(names[len(cells)])}: the row ends before this "
                f"column, with {len(cells)} of {len(names)} cells. Complete the row, or delete it."
            )
        for place, cell in enumerate(cells):
            if cell and place not in known:
                raise UsageError(
                    f"{path}, row {row}, column {place + 1}: {shown(cell)} has no name above it in "
                    f"row {header_row}. Name the column, or quote the cells that hold a separator."
                )
    rows = [row for row, _ in body]
    return [Column(names[i], [cells[i] for _, cells in body], rows, path) for i in places]
