"""One writer at a time in a run's folder."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import filelock

from .errors import UsageError

# The library's writers lock files of these names too, so they and a recipe refuse each other.
_RUN_LOCK, _CHAIN_LOCKS = ".run.lock", ".chain*.lock"


class Ownership(contextlib.ExitStack):
    """Holds a folder from ``claim`` until the block ends. The system frees a killed run's lock."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._is_held = path, False

    def __enter__(self) -> Self:
        # Where a run may be at work, refuse before any data is read. Elsewhere wait, so that a
        # mistake in the flags leaves no folder. Under torchrun the first rank claims for all.
        if (self.path / _RUN_LOCK).exists() and os.environ.get("RANK", "0") == "0":
            self.claim()
        return self

    def claim(self) -> None:
        if self._is_held:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.enter_context(_locked(self.path / _RUN_LOCK))
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise UsageError(
                f"Cannot write to --out {self.path} ({error.strerror}). Give a writable folder."
            ) from error
        self._is_held = True

    def refuse_other_writers(self, subfolders: Iterable[Path]) -> None:
        """Those of one chain here, and any in the folders that the run is about to move."""
        locks = list(self.path.glob(_CHAIN_LOCKS))
        for folder in subfolders:
            locks += [*folder.rglob(_RUN_LOCK), *folder.rglob(_CHAIN_LOCKS)]
        for path in locks:
            with _locked(path):
                pass


def _locked(path: Path) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"Another run is writing to {path.parent}. Let it finish, or give another --out."
        ) from None
