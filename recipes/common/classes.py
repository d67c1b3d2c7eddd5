"""From labels as people write them to the indices of classes."""

import unicodedata
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from .errors import UsageError

_LEAST_IN_A_CLASS = 3


def class_codes(names: list[str], source: Path) -> tuple[Tensor, list[str]]:
    """Each name's index among the sorted classes, and those."""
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
    return torch.tensor([index[name] for name in names]), classes
