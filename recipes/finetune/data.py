"""Reads labelled text from a table, or images from a folder for each class."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.digits import SIDE, read_bundled
from ..common.errors import UsageError
from ..common.quoting import cells_of_any_length, warn_of_joined_rows

_LEAST_IN_A_CLASS = 3
# What pandas, R, databases and spreadsheets write in place of a value. "none" is often a class.
_MISSING = re.compile(r"nan|n/?a|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}

Row = tuple[int, Any, Any]
"""A line's number, its text and its label."""


class Examples(NamedTuple):
    """Texts, image files or pixels, each with the index of its class."""

    items: list[Any]
    labels: Tensor
    classes: list[str]

    def rows(self, index: Tensor) -> "Examples":
        return Examples([self.items[row] for row in index], self.labels[index], self.classes)

    def split(self) -> tuple["Examples", "Examples"]:
        """Four fifths and one fifth, shuffled, and the same whatever the run's seed is."""
        order = torch.randperm(len(self.items), generator=torch.Generator().manual_seed(0))
        return self.rows(order[len(order) // 5 :]), self.rows(order[: len(order) // 5])


def read_digits() -> Examples:
    images, labels = map(torch.cat, zip(*read_bundled(), strict=True))
    pixels = images.view(-1, SIDE, SIDE).numpy()
    return Examples(list(pixels), labels, list("0123456789"))


def read_images(folder: Path) -> Examples:
    found = [
        path
        for path in sorted(folder.glob("*/**/*"))
        if path.suffix.lower() in _IMAGE_SUFFIXES
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    names = [path.relative_to(folder).parts[0] for path in found]
    if not found or {"train", "test"} <= set(names) or {"train", "val"} <= set(names):
        raise UsageError(
            f"--data {folder} must hold a folder of images for each class, such as cat/1.jpg. For "
            "text, give the file itself."
        )
    for path in found:  # Now, and not an hour into the run.
        open_image(path)
    return _labelled(found, names, folder)


def open_image(item: Any) -> Any:
    from PIL import Image, ImageOps

    if not isinstance(item, Path):
        return Image.fromarray(item).convert("RGB")
    try:
        with Image.open(item) as image:
            if image.mode.startswith(("I", "F")):  # Converting would clip these to white.
                raise ValueError("it has more than 8 bits a channel")
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read {item} ({error}). Replace or remove it.") from error


@cells_of_any_length()
def read_texts(path: Path, text_column: str, label_column: str) -> Examples:
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as CSV in UTF-8.") from error
    if re.match(r"\s*\[\s*\{", content):
        raise UsageError(f"{path} is a JSON array. Save it as JSON Lines: one object on each line.")
    read = _json_rows if content.lstrip().startswith("{") else _table_rows
    texts, labels = [], []
    for line, *values in read(path, content, (text_column, label_column)):
        if any(isinstance(value, list | dict) for value in values):
            raise UsageError(
                f"Line {line} of {path} must have one text and one label, not several."
            )
        text, label = ("" if value is None else str(value).strip() for value in values)
        if not text or not label:
            lacking = label_column if text else text_column
            raise UsageError(f"Line {line} of {path} has no {lacking!r}. Fill it in, or delete it.")
        if _MISSING.fullmatch(label):
            raise UsageError(
                f"Line {line} of {path} has the label {label!r}, which marks a missing value. Fill "
                "it in, or delete the line. If it is a class, give it another name."
            )
        texts.append(text)
        labels.append(label)
    return _labelled(texts, labels, path)


def _json_rows(path: Path, content: str, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
                yield number, record.get(columns[0]), record.get(columns[1])
            except (ValueError, AttributeError) as error:
                raise UsageError(
                    f"Line {number} of {path} is not a JSON object ({error}). Put one on each line."
                ) from error


def _table_rows(path: Path, content: str, columns: Sequence[str]) -> Iterator[Row]:
    lines, wanted = io.StringIO(content).readlines(), [name.lower() for name in columns]
    above, delimiter, header = _header(path, lines, wanted)
    rows = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            line = above + rows.line_num
            if not any(cell.strip() for cell in cells) or _names(cells) == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            warn_of_joined_rows(path, line, cells, delimiter)
            named = dict(zip(header, cells, strict=False))
            yield line, named.get(wanted[0]), named.get(wanted[1])
    except csv.Error as error:
        raise UsageError(
            f"Cannot read line {above + rows.line_num} of {path} ({error}). Put a text that holds "
            f'{delimiter!r} or a quote in "quotes", and double the quotes inside it.'
        ) from error


def _header(path: Path, lines: list[str], wanted: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names both columns. It tells the delimiter, which free text would not."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",\t;|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            if all(_names(cells).count(name) == 1 for name in wanted):
                return number, delimiter, _names(cells)
    raise UsageError(
        f"{path} has no header that names {wanted[0]!r} and {wanted[1]!r} once each: it begins "
        f"{''.join(lines[:1]).strip()[:80]!r}. Name yours with --text-column and --label-column."
    )


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _labelled(items: list[Any], names: list[str], source: Path) -> Examples:
    names = [unicodedata.normalize("NFKC", name) for name in names]
    counts = Counter(names)
    classes = sorted(counts)
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(name.lower().removesuffix(".0"), name)) != name:
            raise UsageError(f"{source} has the labels {other!r} and {name!r}: spell them one way.")
    if len(classes) < 2:
        raise UsageError(f"{source} needs two classes or more, but has {classes or 'no examples'}.")
    rarest, count = counts.most_common()[-1]
    if count < _LEAST_IN_A_CLASS:
        raise UsageError(
            f"Each class needs {_LEAST_IN_A_CLASS} examples or more, but {rarest[:60]!r} has "
            f"{count} in {source}. Remove it, and check that the labels are classes."
        )
    index = {name: number for number, name in enumerate(classes)}
    return Examples(items, torch.tensor([index[name] for name in names]), classes)
