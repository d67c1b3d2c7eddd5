"""Where draws are kept: what any store does, memory, and one saved file."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from ..checks import check_fits
from ..likelihoods.storing import SETTINGS
from ..storage import files
from .ledger import Draw, check_of_one_run
from .snapshots import PRIOR, Snapshot

Description = dict[str, Any]
DrawReader = Callable[[Draw], Snapshot]
Parts = Iterable[tuple[str, torch.Tensor]]


class DroppedError(FileNotFoundError):
    """A draw's writer has dropped or replaced it since a reader saw it."""


class Store(Protocol):
    def reserve(self, count: int, snapshot: Snapshot) -> None:
        """Refuse, before any is stored, to hold ``count`` draws like this one."""

    def claim(
        self, chain: int, known: list[Draw], thorough: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Refuses if another writer has the chain, or has changed it from ``known``."""

    def write(self, draw: Draw, shapes: Snapshot, parts: Parts, description: Description) -> None:
        """Store ``parts``, which arrive one by one and are shaped like ``shapes``."""

    def wait_for(self, draw: Draw) -> None:
        """Returns once a draw that another rank writes can be read here."""

    def dropped(self, chain: int) -> set[int]:
        """The numbers of the draws that other writers have dropped since this one looked."""

    def pinned(self) -> "Store":
        """For a reader: holds on to the present draws as far as it can, whatever is dropped."""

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

    def claim(
        self, chain: int, known: list[Draw], thorough: bool
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def write(self, draw: Draw, shapes: Snapshot, parts: Parts, description: Description) -> None:
        with torch.inference_mode(False):  # Or the draw could not pass gradients to inputs.
            self._snapshots[draw] = {name: t.detach().to("cpu", copy=True) for name, t in parts}

    def wait_for(self, draw: Draw) -> None:
        if draw not in self._snapshots:
            raise RuntimeError(
                "A sharded model's draws are in the memory of its first rank alone. Use them "
                "there, or collect into a directory= that all ranks can read."
            )

    def dropped(self, chain: int) -> set[int]:
        return set()

    def pinned(self) -> "MemoryStore":
        other = MemoryStore()
        other._snapshots = self._snapshots.copy()
        return other

    def holds_in_memory(self, draw: Draw) -> bool:
        return draw in self._snapshots

    def read(self, draw: Draw) -> Snapshot:
        return self._snapshots[draw]

    def delete(self, draw: Draw) -> None:
        del self._snapshots[draw]


def save(
    path: files.PathLike, draws: list[Draw], read: DrawReader, description: Description
) -> None:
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


def open_saved(path: files.PathLike) -> tuple[list[Draw], DrawReader, Description]:
    with files.reading(path, "samples") as file:
        with files.parsing(path):
            records = file.metadata["draws"]
            rows = {Draw.from_json(record): row for row, record in enumerate(records)}
        if not rows or len({draw[:2] for draw in rows}) < len(records):
            raise files.damaged(path, "its header lists a draw twice, or none")
        description, stacks = description_in(file, rows, [len(rows)]), file.tensors()

    check_of_one_run(rows, path)

    def read(draw: Draw) -> Snapshot:
        own = [name for name in stacks if not name.startswith(PRIOR)]
        return {name: stacks[name][rows[draw]] for name in (*own, *draw.precisions)}

    return list(rows), read, description


def description_in(file: files.StoredFile, draws: Iterable[Draw], lead: list[int]) -> Description:
    """What a file says of its model, once its tensors, with those leading axes, bear that out."""
    metadata, shapes = file.metadata, file.shapes()
    with files.parsing(file.path):
        description = {name: metadata[name] for name in ("model", "likelihood", "fixed")}
        for name, shape in description["model"].items():
            name = f"model.{name}"
            if name not in description["fixed"] and shapes[name] != [*lead, *shape]:
                raise ValueError(f"{name} has another shape than its tensor")
        noise = ["likelihood.std"] if description["likelihood"] == "Gaussian" else []
        for name in {*noise, *(name for draw in draws for name in draw.precisions)}:
            if shapes[name][: len(lead)] != lead:
                raise ValueError(f"{name} has another shape than its tensor")
    description |= {SETTINGS: metadata[SETTINGS]} if SETTINGS in metadata else {}
    return description | {"layers": metadata.get("layers")}  # Format 1 has none.
