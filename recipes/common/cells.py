"""What one cell's text can mean."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_MISSING = {"", "-", "–", "—", "--", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"}
_WITH_UNIT = re.compile(r"([-+]?)([$€£¥]?) ?(.*?) ?([$€£¥%]?)", re.DOTALL)
_PLAIN = re.compile(r"-?[0-9]+")
# By decimal mark. The other mark, a space or an apostrophe may group the thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=\{mark}?[0-9])([0-9]*|[1-9][0-9]{{0,2}}(?:[{other} '’][0-9]{{3}})+)"
        rf"(\{mark}[0-9]*)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_SPELLINGS = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " "})
_SPELLINGS |= dict(zip(map(ord, "０１２３４５６７８９．，－"), "0123456789.,-", strict=True))
_IN_ACCOUNTS = re.compile(r"\A\(([^-+]+)\)\Z|\A([^-+]+)-\Z")  # (1.5) and 1.5- are negative.


class Number(NamedTuple):
    #: The value under each decimal mark that can read it: 1,234 has two, and 1,5 only one.
    values: dict[str, float]
    #: A currency or percent sign, which leaves the value as it is written.
    unit: str = ""


def as_number(text: str) -> Number | None:
    if _PLAIN.fullmatch(text):
        return Number(dict.fromkeys(_NUMBERS, float(text)))
    parts = _WITH_UNIT.fullmatch(_IN_ACCOUNTS.sub(r"-\1\2", text.translate(_SPELLINGS)))
    assert parts is not None  # Every part of it may be empty.
    sign, before, digits, after = parts.groups()
    values = {
        mark: float(re.sub(rf"[^-+0-9eE{mark}]", "", sign + digits).replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(sign + digits)
    }
    return Number(values, before + after) if values else None


def is_missing(text: str) -> bool:
    return folded(text) in _MISSING


def folded(text: str) -> str:
    """Without the differences of case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def names_each_once(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    names = [cell.strip().lower() for cell in cells]
    return all(names.count(name.lower()) == 1 for name in wanted)


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:59] + "…")


def as_inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula, but not after an apostrophe."""
    is_formula = folded(text).startswith(tuple("=+-@")) and as_number(text) is None
    return f"'{text}" if is_formula else text
