"""Stored files: safetensors with JSON metadata, written whole or not at all."""

import contextlib
import errno
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]
Layout = Mapping[str, tuple[torch.dtype, Sequence[int]]]

_LARGEST_HEADER = 100_000_000
_METADATA_KEY = "torch_bayes"
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write(
    path: PathLike, kind: str, metadata: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    layout = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    write_in_parts(path, kind, metadata, layout, tensors.items())


def write_in_parts(
    path: PathLike,
    kind: str,
    metadata: dict[str, Any],
    layout: Layout,
    parts: Iterable[tuple[str, Tensor]],
) -> None:
    """Write the tensors of ``layout``, each arriving as successive slices of its first axis.

    The safetensors library writes only tensors that are whole and in memory, and a run's draws
    need not fit there.
    """
    description = json.dumps({"kind": kind, "version": FORMAT_VERSION, **metadata})
    header: dict[str, Any] = {"__metadata__": {_METADATA_KEY: description}}
    cursors, end = {}, 0
    # With the widest types first, every tensor is aligned.
    for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
        if dtype not in _TYPE_NAMES:
            raise TypeError(f"Cannot store {name}, of type {dtype}: cast it to a standard type.")
        cursors[name], end = end, end + math.prod(shape) * dtype.itemsize
        offsets = [cursors[name], end]
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise ValueError(
            f"The records would take {len(text) / 1e6:.0f} MB of {path}'s header, and safetensors "
            "reads at most 100. Keep the draws in a directory, or save fewer of them."
        )

    with _replacing(Path(path)) as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)
        for name, part in parts:
            flat = part.detach().to("cpu", layout[name][0]).contiguous()
            flat = flat.as_strided((flat.numel(),), (1,))
            file.seek(data_start + cursors[name])
            cursors[name] += file.write(flat.view(torch.uint8).numpy().data)


@contextlib.contextmanager
def reading(path: PathLike, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """An open file and its metadata. Its tensors may map the file: clone those that are kept."""
    with Path(path).open("rb") as raw:
        start = raw.read(9)
    foreign = f"{path} is not a torch_bayes {kind} file"
    try:
        opened = safe_open(path, framework="pt")
    except SafetensorError as error:
        if start[8:] in (b"{", b""):
            raise ValueError(
                f"{path} is truncated or damaged ({error}). Copy or save it again."
            ) from None
        raise ValueError(f"{foreign}: it is not in the safetensors format.") from None
    with opened as file:
        try:
            metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
            found, newer = metadata["kind"], metadata["version"] > FORMAT_VERSION
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{foreign}: another program wrote it.") from None
        if newer:
            raise ValueError(
                f"{path} has format version {metadata['version']}, newer than this release's "
                f"{FORMAT_VERSION}. Upgrade torch_bayes."
            )
        if found != kind:
            raise ValueError(f"{foreign}, but a {found} file.")
        yield file, metadata


def remove_unfinished(directory: Path, pattern: str) -> None:
    """Delete what killed writers left of the files that match ``pattern``."""
    for path in directory.glob(f".{pattern}.*.tmp"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory: give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"There is no room to write {path} ({error.strerror}). The files that were finished "
            "before it are whole: make room, and resume from the last checkpoint.",
        ) from error
    finally:
        temporary.unlink(missing_ok=True)
