"""Reads labelled text from a table, or images from a folder for each class."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.classes import class_codes
from ..common.digits import SIDE, read_bundled
from ..common.errors import UsageError
from ..common.sheets import read_columns

# What pandas, R, databases and spreadsheets write in place of a value. "none" is often a class.
_MISSING = re.compile(r"nan|n/?a|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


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
    return Examples(found, *class_codes(names, folder))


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


def read_texts(path: Path, text_column: str, label_column: str) -> Examples:
    fix = "Name yours with --text-column and --label-column."
    texts, labels = read_columns(path, (text_column, label_column), fix)
    for index, (text, label) in enumerate(zip(texts.cells, labels.cells, strict=True)):
        if not text or not label:
            raise (labels if text else texts).error(
                index, "this is empty. Fill it in, or delete the row."
            )
        if _MISSING.fullmatch(label):
            raise labels.error(
                index,
                f"{label!r} marks a missing value. Fill it in, or delete the row. If it is a "
                "class, give it another name.",
            )
    return Examples(texts.cells, *class_codes(labels.cells, path))
