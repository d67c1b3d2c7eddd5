"""From columns of text to numbers, with an error wherever that would take a guess."""

import dataclasses
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.cells import Number, as_number, folded, is_missing, shown
from ..common.errors import UsageError
from .reading import Column, Sheet

LEAST_ROWS, MOST_INPUTS, MOST_CATEGORIES, MOST_VALUES = 10, 500, 100, 10_000_000
_LARGEST = 1e100  # Its square must fit in float64.
_MARKS = {".": "point", ",": "comma"}
_DATE_OR_MEASURE = re.compile(r"\d+([-/.])\w+\1\d+.*|\d+:\d\d.*|[-+]?[\d.,]+ [^\d\s]+")
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}
_OR_IGNORE = "or leave the column out with --ignore."


@dataclasses.dataclass(frozen=True)
class Feature:
    """A column of numbers in one unit, or of categories."""

    name: str
    unit: str = ""
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.categories) if len(self.categories) > 2 else 1

    def listed(self) -> str:
        more = f" and {len(self.categories) - 10} more" if self.categories[10:] else ""
        return ", ".join(map(shown, self.categories[:10])) + more

    def encode(self, column: Column, mark: str) -> Tensor:
        """In float64, shaped (rows, width)."""
        if not self.categories:
            return _values(column, mark, self.unit).unsqueeze(1)
        exact = {name: code for code, name in enumerate(self.categories)}
        loose = {folded(name): code for name, code in exact.items()}
        loose = loose if len(loose) == len(exact) else {}  # Here case tells categories apart.
        found = [exact.get(cell, loose.get(folded(cell), -1)) for cell in column.cells]
        if -1 in found:
            cell = shown(column.cells[index := found.index(-1)])
            raise column.error(
                index, f"{cell} is not among the categories. Use one of {self.listed()}."
            )
        one_hot = torch.eye(len(self.categories), dtype=torch.float64)[found]
        return one_hot[:, -self.width :]


@dataclasses.dataclass(frozen=True)
class Table:
    x: Tensor
    y: Tensor
    target: str
    features: list[Feature]
    #: All that was left out or recoded, for the user to see.
    notes: list[str]


def as_table(
    sheet: Sheet,
    target: str | None = None,
    *,
    ignore: Sequence[str] = (),
    categories: Sequence[str] = (),
    decimal: str | None = None,
) -> Table:
    """The arguments are the recipe's flags. The target is by default the last column in use."""
    if len(sheet) < LEAST_ROWS:
        raise UsageError(f"{sheet.path} has {len(sheet)} rows, and a fit needs {LEAST_ROWS}.")
    goal, columns, notes = _chosen_columns(sheet, target, ignore)
    _check_size(sheet, len(columns))
    as_text = {sheet.column(name, "for --categories").name for name in categories}
    features = [_feature(column, column.name in as_text) for column in columns]
    _check_size(sheet, sum(feature.width for feature in features))

    numeric = [c for c, feature in zip(columns, features, strict=True) if not feature.categories]
    mark = decimal or decimal_mark([*numeric, goal], sheet.separator)
    if (first := as_number(goal.cells[0])) is None and not is_missing(goal.cells[0]):
        raise goal.error(
            0, f"{shown(goal.cells[0])} is not a number. Correct it, or give another --target."
        )
    y = _values(goal, mark, first.unit if first else "")
    if (y == y[0]).all():
        raise goal.error(0, "every row has this value, so it is no target. Give another --target.")

    kept = {}
    for feature, column in zip(features, columns, strict=True):
        if ((values := feature.encode(column, mark)) == values[0]).all():
            notes.append(f"Column {shown(feature.name)} is constant, and is not used.")
            continue
        kept[feature] = values
        if feature.categories:
            notes.append(f"Column {shown(feature.name)} has the categories {feature.listed()}.")
    if not kept:
        raise UsageError(f"{sheet.path} needs a column that varies, besides {shown(goal.name)}.")
    return Table(torch.cat(list(kept.values()), 1), y, goal.name, list(kept), notes)


def new_inputs(table: Table, sheet: Sheet, decimal: str | None = None) -> tuple[Tensor, str]:
    """Other rows of the table's inputs, found by name, and the decimal mark that they have."""
    _check_size(sheet, table.x.shape[1])
    pairs = [(f, sheet.column(f.name, "to predict from")) for f in table.features]
    mark = decimal or decimal_mark([c for f, c in pairs if not f.categories], sheet.separator)
    return torch.cat([feature.encode(column, mark) for feature, column in pairs], 1), mark


def decimal_mark(columns: list[Column], separator: str) -> str:
    """One for the whole file: 1,5 anywhere settles what 1,234 means."""
    proofs: dict[str, tuple[Column, int]] = {}
    doubt = None
    for column in columns:
        for index, number in enumerate(map(as_number, column.cells)):
            if number and len(number.values) == 1:
                proofs.setdefault(next(iter(number.values)), (column, index))
            elif number and not doubt and number.values["."] != number.values[","]:
                is_usual = separator == "," and "," not in column.cells[index]
                doubt = None if is_usual else (column, index)
    if len(proofs) > 1:
        (mark, (other, at)), (_, (column, index)) = proofs.items()
        raise column.error(
            index,
            f"{shown(column.cells[index])} has another decimal mark than the {_MARKS[mark]} of "
            f"{shown(other.cells[at])} in row {other.rows[at]}, column {shown(other.name)}. Use "
            "one throughout.",
        )
    if doubt and not proofs:
        column, index = doubt
        raise column.error(
            index,
            f"{shown(column.cells[index])} may have decimals or thousands, and no other number "
            "tells. Give the decimal mark: --decimal . or --decimal ,",
        )
    return next(iter(proofs), ".")


def _chosen_columns(
    sheet: Sheet, target: str | None, ignore: Sequence[str]
) -> tuple[Column, list[Column], list[str]]:
    """The target, the inputs, and notes on the rest."""
    notes, ignored = list(sheet.notes), {sheet.column(name, "to --ignore").name for name in ignore}
    if not sheet.columns[0].name:
        notes.append("The first column has no name, so it is taken as row labels and not used.")
    columns = [column for column in sheet.columns if column.name not in {"", *ignored}]
    if len(columns) < 2:
        raise UsageError(
            f"{sheet.path} needs a column of inputs and one of targets, separated by commas, "
            "semicolons, tabs, bars or spaces."
        )
    for column in sheet.columns:
        last = column.cells[-1]
        if folded(last).rstrip(":") in _SUMMARIES and column.cells.count(last) == 1:
            raise column.error(-1, f"{shown(last)} looks like a summary row. Delete or rename it.")
    goal = columns[-1] if target is None else sheet.column(target, "for --target")
    return goal, [column for column in columns if column is not goal], notes


def _check_size(sheet: Sheet, inputs: int) -> None:
    if inputs > MOST_INPUTS or len(sheet) * inputs > MOST_VALUES:
        raise UsageError(
            f"{sheet.path} has {len(sheet):,} rows of {inputs:,} inputs, counting each category. "
            f"The limits are {MOST_INPUTS} inputs and {MOST_VALUES:,} values. Give fewer rows, or "
            "leave columns out with --ignore."
        )


def _feature(column: Column, is_text: bool) -> Feature:
    """``is_text`` is the user's word that the cells are categories, whatever they look like."""
    firsts: dict[str, int] = {}
    for index, cell in enumerate(column.cells):
        firsts.setdefault(cell, index)
    if len(firsts) == 1 and column.cells[0]:  # Constant, so what it means does not matter.
        return Feature(column.name, categories=tuple(firsts))
    for cell, index in firsts.items():
        if not cell or (is_missing(cell) and not is_text):
            raise _missing(column, index)
    if not is_text:
        numbers = list(map(as_number, column.cells))
        if all(numbers) and numbers[0]:
            return Feature(column.name, numbers[0].unit)
        _check_categories(column, firsts, numbers)
    if len(firsts) > MOST_CATEGORIES:
        raise column.error(
            list(firsts.values())[MOST_CATEGORIES],
            f"this is over the limit of {MOST_CATEGORIES} categories. Merge some, {_OR_IGNORE}",
        )
    return Feature(column.name, categories=tuple(sorted(firsts, key=folded)))


def _check_categories(column: Column, firsts: dict[str, int], numbers: list[Number | None]) -> None:
    fix = f"name the column in --categories, {_OR_IGNORE}"
    if any(numbers):
        are_most = 2 * numbers.count(None) <= len(numbers)
        index = next(i for i, number in enumerate(numbers) if bool(number) != are_most)
        odd = "is not a number, as most here are" if are_most else "is a number among text"
        raise column.error(index, f"{shown(column.cells[index])} {odd}. Correct it, {fix}")
    if all(map(_DATE_OR_MEASURE.fullmatch, firsts)):
        kind = "looks like a date, a time or a measure"
        raise column.error(0, f"{shown(column.cells[0])} {kind}. Write plain numbers, {fix}")
    if 2 * len(firsts) > len(column.cells):
        raise column.error(
            0,
            f"{shown(column.cells[0])} is one of {len(firsts):,} different texts, like names or "
            f"notes. Either {fix}",
        )
    spellings: dict[str, str] = {}
    for cell, index in firsts.items():
        if (other := spellings.setdefault(folded(cell), cell)) != cell:
            raise column.error(
                index,
                f"{shown(cell)} differs from {shown(other)} in row {column.rows[firsts[other]]} "
                f"only in case or spacing. Spell them alike, {fix}",
            )


def _values(column: Column, mark: str, unit: str) -> Tensor:
    values = []
    for index, cell in enumerate(column.cells):
        number = as_number(cell)
        if number is None and is_missing(cell):
            raise _missing(column, index)
        if number is None or mark not in number.values:
            problem = f"is not a number with a decimal {_MARKS[mark]}. Correct it"
        elif number.unit != unit:
            problem = f"should have {unit or 'no unit'}, as the table's first row has. Convert it"
        elif abs(number.values[mark]) > _LARGEST:
            problem = f"is past the limit of {_LARGEST:g}. Use a larger unit"
        else:
            values.append(number.values[mark])
            continue
        raise column.error(index, f"{shown(cell)} {problem}.")
    return torch.tensor(values, dtype=torch.float64)


def _missing(column: Column, index: int) -> UsageError:
    cell, others = column.cells[index], sum(map(is_missing, column.cells)) - 1
    return column.error(
        index,
        f"the value is missing{f' ({shown(cell)})' if cell else ''}"
        f"{f', and so are {others:,} more in this column' if others else ''}. Fill it in, delete "
        f"the row, {_OR_IGNORE}",
    )
