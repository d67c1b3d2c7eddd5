"""Error bars for your own table: compare methods on held-out rows, and predict new ones.

The benchmark's protocol is Hernández-Lobato and Adams's (2015), "Probabilistic backpropagation for
scalable learning of Bayesian neural networks".
"""

import argparse
import hashlib
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

import torch_bayes as tb

from ..common.errors import UsageError
from ..common.flags import add_methods, add_out_and_seed, number
from ..common.output import OutputFolder, user_path
from ..common.plots import png
from ..common.scores import LEVEL, regression_scores
from . import report
from .columns import Table, as_table, new_inputs
from .methods import METHODS, MOST_TRAINING_ROWS, Methods, OneNetwork
from .reading import Column, Sheet, read_sheet
from .report import Trial
from .scaling import Scaling
from .splits import INDICES, read_splits, seeded_splits, training_rows

PLOT, PREDICTIONS = "intervals.png", "predictions.csv"
_SPLITS, _ROWS_AT_ONCE = 5, 2000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "a CSV table with a header (default: scikit-learn's diabetes data)"
    add("file", metavar="FILE", nargs="?", type=user_path, help=text)
    add("--target", metavar="NAME", help="the column to predict (default: the last)")
    add_methods(parser, METHODS, "sgd,sghmc,gp")
    text = f"from {INDICES} beside FILE, or else seeded (default: {_SPLITS})"
    add("--splits", metavar="N", type=number(int, 1, below=1001), help=text)
    text = f"write the best method's means and 95%% intervals for these rows to {PREDICTIONS}"
    add("--predict", metavar="NEW.csv", type=user_path, help=text)
    for flag, text in {
        "--ignore": "a column to leave out, such as an identifier",
        "--categories": "a column that holds categories, whatever it looks like",
    }.items():
        add(flag, metavar="NAME", action="append", default=[], help=f"{text}; may be repeated")
    text = "'.' or ',', where the numbers leave it in doubt"
    add("--decimal", metavar="MARK", choices=[".", ","], help=text)
    text = "multiplies every method's steps (default: 1)"
    add("--effort", type=number(float, 0, above=True, below=1001), default=1.0, help=text)
    add("--resume", action="store_true", help="keep the fits that --out has, and add the rest")
    add_out_and_seed(parser, "regression")


def run(flags: dict[str, Any]) -> None:
    # Every file is read and checked before any fit, and before an earlier run is touched.
    sheet = _diabetes() if flags["file"] is None else read_sheet(flags["file"])
    reading = {name: flags[name] for name in ("ignore", "categories", "decimal")}
    table = as_table(sheet, flags["target"], **reading)
    new = None if flags["predict"] is None else read_sheet(flags["predict"])
    new_x, mark = (None, ".") if new is None else new_inputs(table, new, flags["decimal"])
    splits, source = _splits(flags, rows := len(table.y))
    _check_sizes(flags["methods"], rows - (0 if new else min(map(len, splits))))
    print(f"{sheet.path}: {rows:,} rows, to predict {table.target!r} from", end=" ")
    print(f"{_counted(len(table.features), 'column')}, with {_counted(len(splits), source)}.")
    notes = [*table.notes, *(new.notes if new else ())]
    for note in notes:
        print(note)

    out = OutputFolder(flags["out"], [PLOT, PREDICTIONS])
    trials = compare(table, splits, flags, out)
    results = {method: report.summary(own) for method, own in trials.items()}
    best = max(results, key=lambda method: results[method]["log_likelihood"])
    print(f"\n{report.printed_table(results)}\n")
    if len(results) > 1:
        print(f"The best log-likelihood is {best}'s.")
    out.write(PLOT, png(report.intervals_plot(trials, table.y[torch.cat(splits)], table.target)))

    if new is not None and new_x is not None:
        print(f"Fitting {best} to all the rows, to predict those of {new.path}.", flush=True)
        fits = Fits(table.x, table.y, flags["effort"], flags["seed"])
        out.write(PREDICTIONS, report.predictions_csv(new, fits.intervals(best, new_x), mark))
    resolved = {"file": sheet.path, "target": table.target, "splits": len(splits)}
    out.finish(results | {"best": best, "notes": notes}, flags | resolved)


class Fits:
    """The methods on one set of training rows, with everything in the table's own units."""

    def __init__(self, x: Tensor, y: Tensor, effort: float, seed: int) -> None:
        self.scaling = Scaling(x, y)
        self.methods = Methods((self.scaling.inputs(x), self.scaling.targets(y)), effort, seed)

    def trial(self, method: str, x: Tensor, y: Tensor) -> Trial:
        started = time.process_time()
        prediction = self._predictor(method).predict(self.scaling.inputs(x))
        return regression_scores(prediction, self.scaling.targets(y), self.scaling.unit) | {
            "intervals": self._intervals(prediction),
            "cpu_seconds": time.process_time() - started,
        }

    def intervals(self, method: str, x: Tensor) -> Tensor:
        """Each row's mean, lower end and upper end."""
        predictor, parts = self._predictor(method), self.scaling.inputs(x).split(_ROWS_AT_ONCE)
        return torch.cat([self._intervals(predictor.predict(part)) for part in parts])

    def _intervals(self, prediction: tb.Prediction) -> Tensor:
        ends = prediction.interval(LEVEL)
        return self.scaling.in_own_units(torch.cat([prediction.mean, *ends], 1))

    def _predictor(self, method: str) -> tb.Posterior | OneNetwork:
        try:
            with warnings.catch_warnings():  # The next Gibbs step raises the same words.
                warnings.filterwarnings("ignore", "The chain has diverged")
                return self.methods.fit(method)
        except (tb.DivergenceError, MemoryError) as error:
            raise UsageError(
                f"{method} failed on this table. {error}\nLeave it out of --methods, and add "
                "--resume to keep the other fits."
            ) from error


def compare(
    table: Table, splits: list[Tensor], flags: dict[str, Any], out: OutputFolder
) -> dict[str, list[Trial]]:
    """Each method's trial on each split. The checkpoint keeps every finished one."""
    settings = {"seed": flags["seed"], "effort": flags["effort"]}
    settings["table"] = _digest(table.x, table.y)
    saved = out.read_checkpoint() if flags["resume"] else None
    done = _finished_trials(saved, settings, out) if saved else {}
    out.prepare(resuming=saved is not None)

    trials: dict[str, list[Trial]] = {method: [] for method in flags["methods"]}
    with tqdm(desc="fits", total=len(splits) * len(trials), disable=None) as bar:
        for index, test in enumerate(splits):
            train = training_rows(len(table.y), test)
            fits = Fits(table.x[train], table.y[train], flags["effort"], flags["seed"] + index)
            for method in trials:
                bar.set_postfix_str(f"split {index + 1}, {method}")
                if (key := f"{method} {index} {_digest(test)}") not in done:
                    done[key] = fits.trial(method, table.x[test], table.y[test])
                    out.write_checkpoint({"settings": settings, "trials": done})
                trials[method].append(done[key])
                bar.update()
    return trials


def _finished_trials(
    saved: dict[str, Any], settings: dict[str, Any], out: OutputFolder
) -> dict[str, Trial]:
    if saved["settings"].keys() != settings.keys():
        raise UsageError(
            f"The checkpoint in {out.path} is damaged, or of another recipe. Give another --out."
        )
    if changed := [name for name in settings if saved["settings"][name] != settings[name]]:
        raise UsageError(
            f"The run in {out.path} had another {' and '.join(changed)}, so it cannot resume. "
            "Repeat its flags, or give another --out."
        )
    with out.restoring():
        trials = saved["trials"].items()
        return {key: {name: own[name] for name in report.TRIAL_KEYS} for key, own in trials}


def _diabetes() -> Sheet:
    from sklearn.datasets import load_diabetes

    data, path = load_diabetes(scaled=False), Path("diabetes")
    named = zip([*data.feature_names, "progression"], [*data.data.T, data.target], strict=True)
    rows = list(range(2, len(data.target) + 2))
    return Sheet(path, [Column(name, list(map(str, own)), rows, path) for name, own in named])


def _splits(flags: dict[str, Any], rows: int) -> tuple[list[Tensor], str]:
    """The test rows of each, and words for where they are from."""
    count, path = flags["splits"], flags["file"] and flags["file"].parent / INDICES
    if not (path and path.exists()):
        return seeded_splits(rows, count or _SPLITS, flags["seed"]), "seeded split"
    splits = read_splits(path, rows)
    if count and count > len(splits):
        raise UsageError(
            f"--splits {count} is more than the {len(splits)} in {path}. Ask for fewer, or move "
            "that file away to get seeded splits."
        )
    return splits[: count or _SPLITS], f"{INDICES} split"


def _check_sizes(methods: list[str], rows: int) -> None:
    for method, most in MOST_TRAINING_ROWS.items():
        if method in methods and rows > most:
            raise UsageError(
                f"{method} takes at most {most:,} training rows, and this table gives {rows:,}. "
                "Use other methods, such as --methods sgd,sghmc."
            )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:16]
