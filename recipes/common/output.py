"""A run's output folder: its checkpoint and its results."""

import contextlib
import itertools
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_bayes as tb

from .errors import UsageError
from .ownership import Ownership

CHECKPOINT = "checkpoint.safetensors"
RESULTS = "results.json"
# Names the last run's outputs, for the next run may be of another recipe.
_LISTING = ".torch-bayes-outputs"
_NOT_SETTINGS = ("out", "resume", "download")


def user_path(text: str) -> Path:
    """Expands ~, which a shell leaves alone in --flag=~/folder."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)


class OutputFolder:
    """Writes each file whole or not at all, and never overwrites an earlier run.

    Args:
        ownership: Of the folder. It is claimed before anything there is read or changed.
        names: The files and folders that the recipe writes, besides the checkpoint and the results.
    """

    def __init__(self, ownership: Ownership, names: Sequence[str]) -> None:
        self.path, self._ownership = ownership.path, ownership
        self.names = (*names, CHECKPOINT, RESULTS)
        self._written: list[str] = []

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not (self.path / CHECKPOINT).exists():
            return None
        self._ownership.claim()
        with self.restoring():
            try:
                state = tb.load_checkpoint(self.path / CHECKPOINT)
            except ValueError as error:
                raise UsageError(f"{error} Or delete it, to start again.") from error
        if not isinstance(state.get("settings"), dict):
            raise UsageError(
                f"{self.path / CHECKPOINT} is damaged, or is not from a recipe: it has no "
                "settings. Give another --out."
            )
        return state

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Names the checkpoint as the cause where the block finds a part missing or misshapen."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise UsageError(
                f"{self.path / CHECKPOINT} is damaged ({' '.join(problem.split())[:200]}). Copy it "
                "again, or delete it to start again."
            ) from error

    def prepare(self, *, resuming: bool) -> None:
        """Claim the folder, and move aside every output that this run's would not agree with."""
        self._ownership.claim()
        listing = self.path / _LISTING
        names = {*self.names, *(listing.read_text("utf-8").split() if listing.exists() else ())}
        earlier = {path.name: path for path in self.path.iterdir() if path.name in names}
        subfolders = [path for path in earlier.values() if path.is_dir()]
        self._ownership.refuse_other_writers(subfolders)
        self._remove_unfinished(names, subfolders)
        if resuming:
            del earlier[CHECKPOINT]
        elif CHECKPOINT in earlier and RESULTS not in earlier:
            raise UsageError(
                f"{self.path} holds an unfinished run. Add --resume to finish it, or give another "
                f"--out, or delete {self.path / CHECKPOINT} to start again."
            )
        if earlier:
            folders = (self.path / f"earlier-{number}" for number in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            aside.mkdir()
            # The results go last: after a kill, a checkpoint without them would seem unfinished.
            for name in sorted(earlier, key=lambda name: name == RESULTS):
                earlier[name].rename(aside / name)
            print(f"Moved the earlier {'outputs' if resuming else 'run'} to {aside}")
        listing.write_text("\n".join(self.names), "utf-8")

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        tb.save_checkpoint(state, self.path / CHECKPOINT)

    def finish(self, results: dict[str, Any], settings: dict[str, Any]) -> None:
        """Write the results, which mark the run as finished, and say what the folder holds."""
        kept = {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}
        text = json.dumps(results | {"settings": kept}, indent=2, default=os.fspath)
        self.write(RESULTS, f"{text}\n".encode())
        print(f"\nWrote to {self.path}: {', '.join(reversed(self._written))}")

    def write(self, name: str, content: bytes) -> None:
        temporary = self.path / f".{name}.tmp"
        temporary.write_bytes(content)
        temporary.replace(self.path / name)
        self._written.append(name)

    def _remove_unfinished(self, names: Collection[str], subfolders: Sequence[Path]) -> None:
        """What a killed run left. Other hidden files here may be the user's."""
        starts = tuple(f".{name}." for name in names)
        own = [path for path in self.path.glob(".*.tmp") if path.name.startswith(starts)]
        for path in own + [path for folder in subfolders for path in folder.rglob(".*.tmp")]:
            path.unlink()
