"""Rows of cells, as text, from each kind of file that holds a table, within the limits of size."""

import contextlib
import io
import itertools
import json
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .cells import folded, shown
from .delimited import Row, delimited_rows, header_naming, separator_of
from .errors import UsageError

MOST_BYTES, MOST_ROWS, MOST_COLUMNS = 25_000_000, 100_000, 1000
_MOST_UNPACKED_BYTES, _MOST_PACKED_CELLS, _MOST_TITLES = 500_000_000, 20_000_000, 200
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


class Grid(NamedTuple):
    rows: list[Row]
    separator: str = ","
    #: Whether numbers were stored as numbers, and whether the format itself names the columns.
    is_typed: bool = False
    starts_with_header: bool = False
    notes: tuple[str, ...] = ()
    #: The columns that it says hold categories.
    categorical: tuple[str, ...] = ()


def read_grid(path: Path, wanted: Sequence[str] = (), only: str | None = None) -> Grid:
    """Columns that are ``wanted`` by name hold free text, so nothing is limited or tidied."""
    content = _read(path, is_limited=not wanted)
    if content.startswith(b"PK\x03\x04"):
        return _workbook(path, content, wanted)
    if content.startswith(b"PAR1") and b"\0" in content:
        return _parquet(path, content, wanted)
    text = _decoded(path, content, is_tidied=not wanted)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_lines(path, text, wanted)
    if wanted and (header := header_naming(text, wanted)):
        above, separator = header
        rest = text.split("\n", above)[-1]
        return Grid(list(delimited_rows(path, rest, separator, above + 1)), separator)
    if only and folded(text.lstrip().partition("\n")[0].strip('" ')) == folded(only):
        # Nothing separates. Commas are decimal marks if they are not in quotes, as beside ";".
        separator = ";" if re.search(r'^[^"\n]*,', text, re.MULTILINE) else ","
        with contextlib.closing(delimited_rows(path, text, separator)) as rows:
            return Grid(list(itertools.islice(rows, _most_rows())), separator)
    separator = separator_of(text)
    with contextlib.closing(delimited_rows(path, text, separator)) as rows:
        filled = (row for row in rows if "".join(row[1]).strip())
        return Grid(list(itertools.islice(filled, 1 if wanted else _most_rows())), separator)


def read_text(path: Path) -> str:
    return _decoded(path, _read(path, is_limited=True), is_tidied=True)


def check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MOST_ROWS:
        raise UsageError(f"{path} has over {MOST_ROWS:,} rows, the limit. Give a sample of them.")
    if columns > MOST_COLUMNS:
        raise UsageError(
            f"{path} has {columns:,} columns, over the limit of {MOST_COLUMNS:,}. Keep those that "
            "matter."
        )


def _most_rows() -> int:
    """Enough to see that a table is over the limit."""
    return MOST_ROWS + _MOST_TITLES + 2


def _read(path: Path, *, is_limited: bool) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1 if is_limited else -1)
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). Give a table's file.") from error
    if is_limited and len(content) > MOST_BYTES:
        raise UsageError(
            f"{path} is over {MOST_BYTES // 10**6} MB, the limit. Give a sample of its rows."
        )
    return content


def _decoded(path: Path, content: bytes, *, is_tidied: bool) -> str:
    from bs4 import UnicodeDammit

    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    is_known = (decoded.original_encoding or "").startswith(("utf", "cp1252"))
    # These pairs are UTF-8 read as Windows-1252, which the file fell back to for one bad byte.
    if (
        decoded.original_encoding == "cp1252"
        and not is_tidied
        and re.search("[ÃÂâ][\x80-¿€]", text)
    ):
        raise UsageError(f"{path} mixes UTF-8 with another encoding. Save all of it as UTF-8.")
    if not is_known or decoded.contains_replacement_characters or (is_tidied and "\0" in text):
        raise UsageError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252, nor an .xlsx or Parquet file. "
            "In a spreadsheet, save it as .xlsx or as CSV UTF-8."
        )
    return re.sub("\r\n?", "\n", _tidied(text) if is_tidied else text)


def _tidied(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def _workbook(path: Path, content: bytes, wanted: Sequence[str]) -> Grid:
    """Its first sheet that is neither hidden nor empty."""
    import pandas as pd

    with _opening(path, "an .xlsx file"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles, which are not read.
        with zipfile.ZipFile(io.BytesIO(content)) as packed:
            _check_unpacked(path, sum(part.file_size for part in packed.infolist()), 0)
        with pd.ExcelFile(io.BytesIO(content), engine="openpyxl") as book:
            options = {"header": None, "dtype": object, "keep_default_na": False}
            rows = None if wanted else _most_rows()
            visible = [own.title for own in book.book.worksheets if own.sheet_state == "visible"]
            for name in visible:
                if (frame := pd.read_excel(book, name, nrows=rows, **options)).size:
                    break
            note = f"{path} has {len(book.sheet_names)} sheets, and only {shown(name)} is read."
            notes = (note,) if book.sheet_names[1:] else ()
    return Grid(_as_rows(frame, wanted), is_typed=True, notes=notes)


def _parquet(path: Path, content: bytes, wanted: Sequence[str]) -> Grid:
    import pandas as pd
    from pyarrow import parquet

    with _opening(path, "a Parquet file"):
        about = parquet.read_metadata(io.BytesIO(content))
        if not wanted:
            check_size(path, about.num_rows, about.num_columns)
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        _check_unpacked(path, size, about.num_rows * about.num_columns)
        frame = pd.read_parquet(io.BytesIO(content), dtype_backend="numpy_nullable")
        # Only pandas' own record says so of categories that are numbers.
        kinds = (parquet.read_schema(io.BytesIO(content)).pandas_metadata or {}).get("columns", ())
        categorical = tuple(own["name"] for own in kinds if own["pandas_type"] == "categorical")
        labels = [name for name in frame.index.names if name]
        frame = frame.reset_index(drop=not labels)
    header = [str(name) if wanted else _tidied(str(name)) for name in frame]
    notes = tuple(f"The index {shown(name)} of {path} is read as a column." for name in labels)
    return Grid([(0, header), *_as_rows(frame, wanted)], ",", True, True, notes, categorical)


def _json_lines(path: Path, text: str, wanted: Sequence[str]) -> Grid:
    """Line by line, as pandas would neither name a bad line nor keep 1 apart from 1.0."""
    if text.lstrip().startswith("["):
        raise UsageError(f"{path} is a JSON array. Save it as JSON Lines: one object on each line.")
    records = {}
    for row, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records[row] = dict(json.loads(line).items())
            except (ValueError, AttributeError) as error:
                raise UsageError(
                    f"{path}, row {row}: this is not a JSON object ({error}). Put one on each line."
                ) from error
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    names = list(wanted) if wanted and set(wanted) <= set(names) else names
    if not wanted:
        check_size(path, len(records), len(names))
    rows = [(0, names)]
    for row, record in records.items():
        if several := [name for name in names if isinstance(record.get(name), list | dict)]:
            raise UsageError(
                f"{path}, row {row}, column {shown(several[0])}: give one value, not several."
            )
        rows.append((row, ["" if record.get(n) is None else str(record[n]) for n in names]))
    return Grid(rows, is_typed=True, starts_with_header=True)


def _as_rows(frame: Any, wanted: Sequence[str]) -> list[Row]:
    tidied = str if wanted else _tidied
    columns = (
        ["" if gap else tidied(_as_text(cell)) for cell, gap in zip(own, own.isna(), strict=True)]
        for _, own in frame.items()
    )
    return list(enumerate(map(list, zip(*columns, strict=True)), 1))


def _as_text(cell: Any) -> str:
    """A gap turns a column of whole numbers into floats, which must not change their names."""
    return str(cell) if isinstance(cell, str) else str(cell).removesuffix(".0")


def _check_unpacked(path: Path, size: int, cells: int) -> None:
    if size > _MOST_UNPACKED_BYTES or cells > _MOST_PACKED_CELLS:
        raise UsageError(
            f"Unpacked, {path} is over the limit of {_MOST_UNPACKED_BYTES // 10**6} MB or "
            f"{_MOST_PACKED_CELLS:,} cells. Give a sample of its rows."
        )


@contextlib.contextmanager
def _opening(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each layer, from the archive to a cell, raises its own type.
        raise UsageError(
            f"{path} is damaged, or is not {kind} ({str(error)[:200]}). Save it again, or as CSV."
        ) from error
