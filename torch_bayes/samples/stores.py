"""Where draws are kept: in memory, in a directory with a file for each, or in one saved file."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from .. import files
from ..checks import check_fits
from .ledger import Draw
from .snapshots import PRIOR, Snapshot

Description = dict[str, Any]
Reader = Callable[[Draw], Snapshot]
Parts = Iterable[tuple[str, torch.Tensor]]

SECONDS_TO_WAIT = 120  # For a draw that another rank is still writing.


class Store(Protocol):
    def reserve(self, count: int, snapshot: Snapshot) -> None:
        """Refuse, before any is stored, to hold ``count`` draws like this one."""

    def locked(self, chain: int) -> contextlib.AbstractContextManager[None]:
        """Refuses while another writer has the chain."""

    def take_over(self, chain: int, known: list[Draw]) -> None:
        """Under the lock: clear up after a killed writer, and refuse if ``known`` is stale."""

    def write(self, draw: Draw, shapes: Snapshot, parts: Parts, description: Description) -> None:
        """Store ``parts``, which arrive one by one and are shaped like ``shapes``."""

    def wait_for(self, draw: Draw) -> None:
        """Returns once a draw that another rank writes can be read here."""

    def holds_in_memory(self, draw: Draw) -> bool: ...
    def read(self, draw: Draw) -> Snapshot: ...
    def delete(self, draw: Draw) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self._snapshots: dict[Draw, Snapshot] = {}

    def reserve(self, count: int, snapshot: Snapshot) -> None:
        size = count * sum(tensor.nbytes for tensor in snapshot.values())
        fix = "Pass directory= to keep them on disk, or max_samples=, or use tb.RunningAverage."
        check_fits(size, f"{count} draws in memory", fix)

    def locked(self, chain: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def take_over(self, chain: int, known: list[Draw]) -> None:
        """Memory has no other writer."""

    def write(self, draw: Draw, shapes: Snapshot, parts: Parts, description: Description) -> None:
        with torch.inference_mode(False):  # Or the draw could not pass gradients to inputs.
            self._snapshots[draw] = {name: t.detach().to("cpu", copy=True) for name, t in parts}

    def wait_for(self, draw: Draw) -> None:
        if draw not in self._snapshots:
            raise RuntimeError(
                "A sharded model's draws are in the memory of its first rank alone. Use them "
                "there, or collect into a directory= that all ranks can read."
            )

    def holds_in_memory(self, draw: Draw) -> bool:
        return draw in self._snapshots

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
            except FileNotFoundError:  # A writer that is at work has just dropped it.
                continue
            except ValueError as error:
                raise ValueError(f"{error} Or move it away, to open the other draws.") from None
            if path != self._path(draw):
                raise ValueError(f"{path} is a renamed copy of {self._path(draw).name}: remove it.")
            yield draw, metadata

    def reserve(self, count: int, snapshot: Snapshot) -> None:
        """A full disk refuses for itself, and leaves the finished draws whole."""

    @contextlib.contextmanager
    def locked(self, chain: int) -> Iterator[None]:
        import filelock

        # The system frees the lock when its process ends, so a killed run blocks nothing.
        lock = filelock.FileLock(self.directory / f".chain{chain}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(
                f"Another writer is collecting chain {chain} in {self.directory}. Let it finish, "
                "or give each run its own directory, or its own chain= in the sampler and collect."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def take_over(self, chain: int, known: list[Draw]) -> None:
        pattern = f"chain{chain}-draw*.safetensors"
        if set(self.directory.glob(pattern)) != set(map(self._path, known)):
            raise self._changed(f"changed chain {chain} in {self.directory}")
        files.remove_unfinished(self.directory, pattern)

    def write(self, draw: Draw, shapes: Snapshot, parts: Parts, description: Description) -> None:
        if (path := self._path(draw)).exists():
            raise self._changed(f"added {path}")
        layout = {name: (tensor.dtype, tensor.shape) for name, tensor in shapes.items()}
        files.write_in_parts(path, "draw", description | {"draw": draw._asdict()}, layout, parts)

    def wait_for(self, draw: Draw) -> None:
        deadline = time.monotonic() + SECONDS_TO_WAIT
        while self._record_in(self._path(draw)) != draw:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"This chain's first rank writes its draws, and {self._path(draw)} has not "
                    "appeared here. Use the draws on that rank, or a directory that all share."
                )
            time.sleep(0.05)

    def holds_in_memory(self, draw: Draw) -> bool:
        return False

    def read(self, draw: Draw) -> Snapshot:
        with files.reading(self._path(draw), "draw") as (file, _):
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}

    def delete(self, draw: Draw) -> None:
        self._path(draw).unlink()

    def _record_in(self, path: Path) -> Draw | None:
        try:
            with files.reading(path, "draw") as (_, metadata):
                return Draw.from_json(metadata["draw"])
        except FileNotFoundError:
            return None

    def _changed(self, what: str) -> FileExistsError:
        return FileExistsError(
            f"Another writer has {what} since this directory was opened. Give each run its own "
            "directory or chain=, or open the directory again."
        )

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
            for name, (dtype, shape) in layout.items():
                if snapshot[name].shape != shape[1:]:
                    raise ValueError(
                        f"{name} has shape {tuple(snapshot[name].shape)} in draw {index} and "
                        f"{shape[1:]} in another, so one file cannot hold both. Use directory=."
                    )
                if torch.promote_types(snapshot[name].dtype, dtype) != dtype:
                    raise ValueError(
                        f"{name} is {snapshot[name].dtype} in draw {index} and {dtype} in the "
                        "first, so one file would round it. Use directory=."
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
