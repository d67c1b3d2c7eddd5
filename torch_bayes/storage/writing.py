"""One writer at a time, and files that appear whole or not at all.

The locks are the operating system's. It frees one when its process ends, so a killed writer blocks
nothing, and the empty file that held the lock means nothing by itself.
"""

import contextlib
import errno
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_TOKEN = r"\.[0-9a-f]{8}"
_TRIES, _PAUSE = 500, 0.02


@contextlib.contextmanager
def locked(path: Path, refusal: str, seconds: float = 0) -> Iterator[None]:
    """Raises ``FileExistsError(refusal)`` if another holds the lock for over ``seconds``."""
    import filelock

    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=seconds, poll_interval=0.002)
    except filelock.Timeout:
        raise FileExistsError(refusal) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def replacing(path: Path, *, owned: bool = False) -> Iterator[BinaryIO]:
    """A temporary file, which becomes ``path`` if the block ends well.

    It first removes what killed writers left in the folder, unless the caller has ``owned`` the
    name under a lock of its own, and has seen to that.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory: give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    with naming_a_full_disk(path), contextlib.ExitStack() as undo:
        if not owned:
            undo.callback(_lock_of(temporary).unlink, missing_ok=True)
            with contextlib.suppress(NotImplementedError, OSError):  # Some disks have no locks.
                _remove_abandoned(path)
                undo.enter_context(locked(_lock_of(temporary), "", seconds=1))
        undo.callback(temporary.unlink, missing_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        when_let_go(lambda: temporary.replace(path))


def is_in_use(error: PermissionError) -> bool:
    """Windows refuses to delete or replace a file while a reader, or a virus scanner, has it."""
    return getattr(error, "winerror", None) is not None


def when_let_go(change: Callable[[], object]) -> None:
    for _ in range(_TRIES):
        try:
            change()
            return
        except PermissionError as error:
            if not is_in_use(error):
                raise
        time.sleep(_PAUSE)
    change()


@contextlib.contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"There is no room to write {path} ({error.strerror}). The files that were finished "
            "before it are whole: make room, and resume from the last checkpoint.",
        ) from error


def remove_unfinished(directory: Path, pattern: str) -> None:
    """Delete what killed writers left of the files that match ``pattern``. The caller owns them."""
    for path in directory.glob(f".{pattern}.*.tmp"):
        path.unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """A temporary file whose lock is free has no writer. Release 0.1.0 kept no such lock."""
    ours = re.compile(rf"(\..+{_TOKEN}\.tmp)\.lock|(\.{re.escape(path.name)}{_TOKEN}\.tmp)")
    hidden = (name for name in os.listdir(path.parent) if name[0] == ".")  # noqa: PTH208 (quicker)
    found = filter(None, map(ours.fullmatch, hidden))
    locks = {_lock_of(path.parent / (match[1] or match[2])) for match in found}
    for lock in locks:
        with contextlib.suppress(OSError):  # Its writer is at work, or it is another user's.
            with locked(lock, ""):
                lock.with_suffix("").unlink(missing_ok=True)
            lock.unlink()


def _lock_of(temporary: Path) -> Path:
    return temporary.with_name(f"{temporary.name}.lock")
