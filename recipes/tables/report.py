"""The regression recipe's summary, printed table, plot, and file of predictions."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from ..common.cells import folded
from ..common.plots import BLUE, GREY, ORANGE, new_figure
from .reading import Sheet, as_csv

_SCORES = {"rmse": "RMSE", "log_likelihood": "log-likelihood", "coverage": "95% coverage"}
_ROWS_IN_A_PLOT = 120

#: For one method on one split: its scores, its seconds, and its test rows' means and intervals.
Trial = dict[str, Any]
TRIAL_KEYS = (*_SCORES, "cpu_seconds", "intervals")


def summary(trials: list[Trial]) -> dict[str, Any]:
    """Means over the splits. One split gives no standard error."""
    by_split = {name: [trial[name] for trial in trials] for name in (*_SCORES, "cpu_seconds")}
    errors = {
        name: statistics.stdev(by_split[name]) / len(trials) ** 0.5 if trials[1:] else None
        for name in _SCORES
    }
    means = {name: statistics.fmean(values) for name, values in by_split.items()}
    return means | {"standard_error": errors, "by_split": by_split}


def printed_table(results: dict[str, Any]) -> str:
    lines = ["".join([f"{'':8}", *(f"{title:>22}" for title in _SCORES.values()), "   CPU s"])]
    for method, result in results.items():
        cells = []
        for name in _SCORES:
            error, forms = result["standard_error"][name], (".3f", ".3f")
            if name == "rmse":
                forms = (",.0f", ",.0f") if 1000 <= result[name] < 1e8 else (".4g", ".2g")
            spread = "" if error is None else f" ± {error:{forms[1]}}"
            cells.append(f"{result[name]:{forms[0]}}{spread}".rjust(22))
        lines.append(f"{method:8}{''.join(cells)}{result['cpu_seconds']:8.1f}")
    return "\n".join(lines)


def intervals_plot(trials: dict[str, list[Trial]], y: Tensor, target: str) -> Any:
    """``y`` holds the targets of every split's test rows, in turn."""
    across = min(len(trials), 4)
    down = math.ceil(len(trials) / across)
    figure, y = new_figure(1.5 + 3.4 * across, 0.8 + 3.4 * down), y[:_ROWS_IN_A_PLOT]
    panels = list(figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).flat)
    for axes, (method, own) in zip(panels, trials.items(), strict=False):
        mean, lower, upper = torch.cat([trial["intervals"] for trial in own])[: len(y)].T
        inside = (lower <= y) & (y <= upper)
        for rows, colour, word in ((inside, BLUE, "holds"), (~inside, ORANGE, "misses")):
            label = f"95% interval {word} it"
            axes.vlines(y[rows], lower[rows], upper[rows], colour, alpha=0.45, label=label)
            axes.scatter(y[rows], mean[rows], s=9, color=colour, zorder=3)
        axes.axline((y[0], y[0]), slope=1, color=GREY, linewidth=0.8)
        axes.set_title(method)
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
    for axes in panels[len(trials) :]:
        axes.remove()
    panels[0].legend(loc="upper left")
    figure.supxlabel(f"{target[:60]}, in {len(y)} held-out rows", parse_math=False)
    figure.supylabel("prediction")
    return figure


def predictions_csv(sheet: Sheet, intervals: Tensor, mark: str) -> bytes:
    """The new rows as they were written, with three more columns."""
    names, added = [column.name for column in sheet.columns], ["mean", "lower", "upper"]
    while not set(map(folded, names)).isdisjoint(added):
        added = [f"predicted_{name}" for name in added]
    copied = zip(*(column.cells for column in sheet.columns), strict=True)
    # Enough digits to tell an interval's ends apart, however far from zero it lies.
    ratio = intervals.abs().max() / (intervals[:, 2] - intervals[:, 1]).min()
    digits = int((ratio.log10() + 5).clamp(7, 17))
    rows = [
        [*cells, *(f"{value:.{digits}g}".replace(".", mark) for value in values)]
        for cells, values in zip(copied, intervals.tolist(), strict=True)
    ]
    return as_csv([[*names, *added], *rows], sheet.separator)
