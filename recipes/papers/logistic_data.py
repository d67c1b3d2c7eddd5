"""Two-class data for the logistic recipe: files in LIBSVM's format, or a bundled set."""

import gzip
import io
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.errors import UsageError

Data = tuple[Tensor, Tensor]

MOST_BYTES, MOST_VALUES = 200_000_000, 200_000_000
_FORMAT = "Each line must be a label, and then index:value pairs in order, as in '-1 3:1 11:0.5'."


def read(path: Path | None) -> tuple[Data, Data]:
    """Training and test data. Without a test file, a random fifth of the rows is held out."""
    if path is None:
        return _bundled()
    if path.is_dir():
        found = (folder / name for folder in (path, path / "a9a") for name in ("a9a", "a9a.gz"))
        if (file := next((each for each in found if each.is_file()), None)) is None:
            raise UsageError(f"{path} holds no a9a or a9a.gz. Give a file in LIBSVM's format.")
        path = file
    tests = (path.with_name(path.name.removesuffix(".gz") + end) for end in (".t", ".t.gz"))
    parts = [_parsed(each) for each in (path, *[test for test in tests if test.is_file()][:1])]

    # A feature may be missing from one file, so the widest decides.
    rows, width = sum(len(y) for _, y in parts), max(x.shape[1] for x, _ in parts)
    if rows * width > MOST_VALUES:
        raise UsageError(
            f"{path} has {rows:,} rows of {width:,} features, past the limit of {MOST_VALUES:,} "
            "values. Keep fewer rows or features."
        )
    labels = torch.cat([torch.from_numpy(y) for _, y in parts])
    if len(kinds := labels.unique()) != 2 or rows < 10:
        raise UsageError(
            f"{path} must hold two classes and at least 10 rows, but has {len(kinds):,} and "
            f"{rows:,}. {_FORMAT}"
        )
    for sparse, _ in parts:
        sparse.resize(sparse.shape[0], width)
    x = torch.cat([torch.from_numpy(sparse.toarray()) for sparse, _ in parts])
    if (bad := (~x.isfinite()).any(1).nonzero()).numel():
        raise UsageError(f"Example {int(bad[0]) + 1} of {path} holds NaN or infinity. Remove it.")
    x, y = x[:, x.any(0)], (labels == kinds[1]).float()
    if len(parts) == 1:
        return _split(x, y)
    first = len(parts[0][1])
    return (x[:first], y[:first]), (x[first:], y[first:])


def _parsed(path: Path) -> tuple[Any, Any]:
    from sklearn.datasets import load_svmlight_file

    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UsageError(f"{path} is past the limit of {MOST_BYTES:,} bytes. Keep fewer rows.")
        lines = "\n".join(content.decode("utf-8-sig").splitlines()).encode()
        x, y = load_svmlight_file(io.BytesIO(lines), dtype="float32", zero_based=True)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is damaged ({error}). Fetch it again.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as that, or name it *.gz.") from error
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{path} is not in LIBSVM's format ({error}). {_FORMAT}") from error
    if not len(y):
        raise UsageError(f"{path} holds no examples. {_FORMAT}")
    return x, y


def _bundled() -> tuple[Data, Data]:
    """Wolberg, Street and Mangasarian's breast cancer data, as scikit-learn ships them."""
    from sklearn.datasets import load_breast_cancer

    train, test = _split(*(torch.tensor(a).float() for a in load_breast_cancer(return_X_y=True)))
    std, mean = torch.std_mean(train[0], 0)
    return ((train[0] - mean) / std, train[1]), ((test[0] - mean) / std, test[1])


def _split(x: Tensor, y: Tensor) -> tuple[Data, Data]:
    test, train = torch.randperm(len(x)).tensor_split([len(x) // 5])
    return (x[train], y[train]), (x[test], y[test])
