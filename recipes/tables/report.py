"""A comparison's summary and printed table, and the file of predictions."""

import statistics
from collections.abc import Mapping
from typing import Any

from ..common.cells import folded
from ..common.sheets import Sheet, as_csv
from .fits import Trial


def summary(trials: list[Trial], scores: Mapping[str, str]) -> dict[str, Any]:
    """Means over the splits. One split gives no standard error."""
    by_split = {name: [trial[name] for trial in trials] for name in (*scores, "cpu_seconds")}
    errors = {
        name: statistics.stdev(by_split[name]) / len(trials) ** 0.5 if trials[1:] else None
        for name in scores
    }
    means = {name: statistics.fmean(values) for name, values in by_split.items()}
    return means | {"standard_error": errors, "by_split": by_split}


def printed_table(results: dict[str, Any], scores: Mapping[str, str]) -> str:
    lines = ["".join([f"{'':8}", *(f"{title:>22}" for title in scores.values()), "   CPU s"])]
    for method, result in results.items():
        cells = []
        for name in scores:
            error, forms = result["standard_error"][name], (".3f", ".3f")
            if name == "rmse":
                forms = (",.0f", ",.0f") if 1000 <= result[name] < 1e8 else (".4g", ".2g")
            elif name.endswith("percent"):
                forms = (".1f", ".1f")
            spread = "" if error is None else f" ± {error:{forms[1]}}"
            cells.append(f"{result[name]:{forms[0]}}{spread}".rjust(22))
        lines.append(f"{method:8}{''.join(cells)}{result['cpu_seconds']:8.1f}")
    return "\n".join(lines)


def predictions_csv(sheet: Sheet, columns: dict[str, list[str]]) -> bytes:
    """The new rows as they were written, with these columns after them."""
    names, added = [column.name for column in sheet.columns], list(columns)
    while not set(map(folded, names)).isdisjoint(map(folded, added)):
        added = [f"predicted_{name}" for name in added]
    rows = zip(*(column.cells for column in sheet.columns), *columns.values(), strict=True)
    return as_csv([[*names, *added], *map(list, rows)], sheet.separator)
