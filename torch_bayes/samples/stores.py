"""Where draws are kept: in memory, in a directory with a file for each, or in one saved file."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from .. import files
from ..checks import check_fits
from .ledger import Draw
from .snapshots import PRIOR, Snapshot

Description = dict[str, Any]
Reader = Callable[[Draw], Snapshot]


class Store(Protocol):
    def reserve(self, count: int, snapshot: Snapshot) -> None:
        """Refuse, before any is stored, to hold ``count`` draws like this one."""

    def write(self, draw: Draw, snapshot: Snapshot, description: Description) -> None: ...
    def read(self, draw: Draw) -> Snapshot: ...
    def delete(self, draw: Draw) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self._snapshots: dict[Draw, Snapshot] = {}

    def reserve(self, count: int, snapshot: Snapshot) -> None:
        size = count * sum(tensor.nbytes for tensor in snapshot.values())
        fix = "Pass directory= to keep them on disk, or max_samples=, or use tb.RunningAverage."
        check_fits(size, f"{count} draws in memory", fix)

    def write(self, draw: Draw, snapshot: Snapshot, description: Description) -> None:
        with torch.inference_mode(False):  # Or the draw could not pass gradients to inputs.
            self._snapshots[draw] = {
                n: t.detach().to("cpu", copy=True) for n, t in snapshot.items()
            }

    def read(self, draw: Draw) -> Snapshot:
        return self._snapshots[draw]

    def delete(self, draw: Draw) -> None:
        del self._snapshots[draw]


class DirectoryStore:
    """Has no index that could fall out of step: each file holds its own record."""

    def __init__(self, directory: files.PathLike) -> None:
        self.directory = Path(directory).absolute()
        if self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(
                f"{directory} is a file, not a directory. Open saved samples with Samples.load."
            )
        self.directory.mkdir(parents=True, exist_ok=True)

    def scan(self) -> Iterator[tuple[Draw, Description]]:
        for path in sorted(self.directory.glob("chain*-draw*.safetensors")):
            try:
                with files.reading(path, "draw") as (_, metadata):
                    draw = Draw.from_json(metadata["draw"])
            except ValueError as error:
                raise ValueError(f"{error} Or move it away, to open the other draws.") from None
            if path != self._path(draw):
                raise ValueError(f"{path} is a renamed copy of {self._path(draw).name}: remove it.")
            yield draw, metadata

    def reserve(self, count: int, snapshot: Snapshot) -> None:
        """A full disk refuses for itself, and leaves the finished draws whole."""

    def write(self, draw: Draw, snapshot: Snapshot, description: Description) -> None:
        if (path := self._path(draw)).exists():
            raise FileExistsError(
                f"Another writer has added {path} since this directory was opened. Give each run "
                "its own directory or chain=, or open the directory again."
            )
        files.write(path, "draw", description | {"draw": draw._asdict()}, snapshot)

    def read(self, draw: Draw) -> Snapshot:
        with files.reading(self._path(draw), "draw") as (file, _):
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}

    def delete(self, draw: Draw) -> None:
        self._path(draw).unlink()

    def _path(self, draw: Draw) -> Path:
        return self.directory / f"chain{draw.chain}-draw{draw.number:08}.safetensors"


def save(path: files.PathLike, draws: list[Draw], read: Reader, description: Description) -> None:
    """Write draws to one file, stacked on a first axis, holding only one in memory at a time."""
    examples = read(draws[0])
    for draw in {draw.precisions: draw for draw in draws}.values():
        snapshot = read(draw)
        examples |= {name: snapshot[name] * math.nan for name in draw.precisions}
    layout = {name: (t.dtype, (len(draws), *t.shape)) for name, t in examples.items()}

    def parts() -> Iterator[tuple[str, torch.Tensor]]:
        for index, draw in enumerate(draws):
            snapshot = examples | read(draw)  # NaN stands in for a precision that it lacks.
            for name, (_, shape) in layout.items():
                if snapshot[name].shape != shape[1:]:
                    raise ValueError(
                        f"{name} has shape {tuple(snapshot[name].shape)} in draw {index} and "
                        f"{shape[1:]} in another, so one file cannot hold both. Use directory=."
                    )
                yield name, snapshot[name]

    metadata = description | {"draws": [draw._asdict() for draw in draws]}
    files.write_in_parts(path, "samples", metadata, layout, parts())


@contextlib.contextmanager
def open_saved(path: files.PathLike) -> Iterator[tuple[list[Draw], Reader, Description]]:
    with files.reading(path, "samples") as (file, metadata):
        rows = {Draw.from_json(record): row for row, record in enumerate(metadata["draws"])}
        names = file.keys()
        stacks = {name: file.get_tensor(name) for name in names}

        def read(draw: Draw) -> Snapshot:
            own = [name for name in stacks if not name.startswith(PRIOR)]
            return {name: stacks[name][rows[draw]] for name in (*own, *draw.precisions)}

        yield list(rows), read, metadata
