"""A chain's list of the draws that its writers added and dropped, by which a lost one shows."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..storage.writing import naming_a_full_disk

Entries = list[tuple[int, bool]]
"""In order, each draw's number and whether it was added or dropped."""

_ENTRY = re.compile(rb"([+-])(\d+)\r?\n")


class Journal:
    """A text file of lines such as +12 and -7, which only grows.

    A draw is entered after its file has appeared, and struck out before its file goes. So wherever
    a writer is killed, all that the journal lists is there.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Its length when it was last read or written here.
        self.size = 0

    def read(self) -> Entries:
        content = self._content_from(0)
        self.size = len(content)
        return _entries(content)

    def news(self) -> Entries:
        """What other writers have entered since."""
        return _entries(self._content_from(self.size))

    def has_changed(self) -> bool:
        return self.size != (self.path.stat().st_size if self.path.exists() else 0)

    def enter(self, numbers: Iterable[int], *, added: bool) -> None:
        # A line that a full disk cut short has no end, and so is never taken for an entry.
        lines = "".join(f"{'+' if added else '-'}{number}\n" for number in numbers)
        with naming_a_full_disk(self.path), self.path.open("ab") as file:
            file.write(lines.encode())
            self.size = file.tell()

    def _content_from(self, start: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                return file.read()
        except FileNotFoundError:
            return b""


def held(entries: Entries) -> set[int]:
    return {number for number, added in dict(entries).items() if added}


def _entries(content: bytes) -> Entries:
    return [(int(number), sign == b"+") for sign, number in _ENTRY.findall(content)]
