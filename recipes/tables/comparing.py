"""What ``regression`` and ``classification`` share: flags, held-out trials, and outputs."""

import argparse
import hashlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..common.errors import UsageError
from ..common.flags import add_methods, add_out_and_seed, number
from ..common.output import OutputFolder, user_path
from ..common.plots import png
from ..common.sheets import Sheet, read_sheet
from . import report
from .columns import Table, as_table, new_inputs, read_new
from .fits import AUTO, Fits, Trial
from .saved import MODEL, model_file
from .splits import INDICES, check_classes, read_splits, seeded_splits, training_rows

PREDICTIONS = "predictions.csv"
_SPLITS = 5


class _ByDefault(list[str]):
    """Methods that the user did not name, so one that cannot take the table may be left out."""


def add_flags(parser: argparse.ArgumentParser, kind: type[Fits]) -> None:
    add = parser.add_argument
    text = f"a CSV, .xlsx or Parquet table with a header (default: the {kind.example} data)"
    add("file", metavar="FILE", nargs="?", type=user_path, help=text)
    add("--target", metavar="NAME", help="the column to predict (default: the last)")
    add_methods(parser, kind.methods, ",".join(kind.default_methods))
    parser.set_defaults(methods=_ByDefault(kind.default_methods))
    text = f"from {INDICES} beside FILE, or else seeded (default: {_SPLITS})"
    add("--splits", metavar="N", type=number(int, 1, below=1001), help=text)
    text = f"write the best method's predictions for these rows to {PREDICTIONS}"
    add("--predict", metavar="NEW.csv", type=user_path, help=text)
    for flag, text in {
        "--ignore": "a column to leave out, such as an identifier",
        "--categories": "a column that holds categories, whatever it looks like",
    }.items():
        add(flag, metavar="NAME", action="append", default=[], help=f"{text}; may be repeated")
    add_decimal(parser)
    text = "multiplies every method's steps (default: 1)"
    add("--effort", type=number(float, 0, above=True, below=1001), default=1.0, help=text)
    add("--resume", action="store_true", help="keep the fits that --out has, and add the rest")
    add_out_and_seed(parser, kind.name)


def add_decimal(parser: argparse.ArgumentParser) -> None:
    text = "'.' or ',', where the numbers leave it in doubt"
    parser.add_argument("--decimal", metavar="MARK", choices=[".", ","], help=text)


def run(flags: dict[str, Any], kind: type[Fits], example: Callable[[], Sheet]) -> None:
    # Every file is read and checked before any fit, and before an earlier run is touched.
    sheet = example() if flags["file"] is None else read_sheet(flags["file"])
    reading = {name: flags[name] for name in ("ignore", "categories", "decimal")}
    table = as_table(sheet, flags["target"], **reading, has_classes=kind.has_classes)
    notes, rows, features = list(table.notes), len(table.y), table.inputs.features
    if new := flags["predict"] and read_new(flags["predict"], features):
        inputs, mark = new_inputs(features, new, flags["decimal"])
        notes += [*new.notes, *inputs.notes_of_missing(new)]
    splits, source = _splits(flags, table)
    most = rows - (0 if new else min(map(len, splits)))
    flags["methods"] = _methods_for(most, flags["methods"], kind, notes)
    print(f"{sheet.path}: {rows:,} rows, to predict {table.target!r} from", end=" ")
    print(f"{_counted(len(features), 'column')}, with {_counted(len(splits), source)}.")
    for note in notes:
        print(note)

    out = OutputFolder(flags["out"], [kind.plot_name, PREDICTIONS, MODEL])
    trials = compare(table, splits, kind, flags, out)
    results = {method: report.summary(own, kind.scores) for method, own in trials.items()}
    best = max(results, key=lambda method: results[method]["log_likelihood"])
    print(f"\n{report.printed_table(results, kind.scores)}\n")
    if len(results) > 1:
        print(f"The best log-likelihood is {best}'s.")
    answers = {name: torch.cat([t[kind.answers] for t in own]) for name, own in trials.items()}
    out.write(kind.plot_name, png(kind.plot(answers, table.y[torch.cat(splits)], table.target)))

    fits = kind(table, torch.arange(rows), flags["effort"], flags["seed"])
    if AUTO in results:
        print(f"Fitting {AUTO} to all the rows, to save it for torch-bayes predict.", flush=True)
        out.write(MODEL, model_file(fits.estimator, table))
    if new:
        print(f"Predicting the rows of {new.path} by {best}, fitted to all the rows.", flush=True)
        columns = kind.columns(fits.answer(best, inputs), table.classes, mark)
        out.write(PREDICTIONS, report.predictions_csv(new, columns))
    resolved = {"file": sheet.path, "target": table.target, "splits": len(splits)}
    out.finish(results | {"best": best, "notes": notes}, flags | resolved)


def compare(
    table: Table, splits: list[Tensor], kind: type[Fits], flags: dict[str, Any], out: OutputFolder
) -> dict[str, list[Trial]]:
    """Each method's trial on each split. The checkpoint keeps every finished one."""
    settings = {"seed": flags["seed"], "effort": flags["effort"]}
    settings["table"] = _digest(table.inputs.spread(), table.y)
    saved = out.read_checkpoint() if flags["resume"] else None
    done = _finished_trials(saved, settings, kind, out) if saved else {}
    out.prepare(resuming=saved is not None)

    trials: dict[str, list[Trial]] = {method: [] for method in flags["methods"]}
    with tqdm(desc="fits", total=len(splits) * len(trials), disable=None) as bar:
        for index, test in enumerate(splits):
            train = training_rows(len(table.y), test)
            fits = kind(table, train, flags["effort"], flags["seed"] + index)
            for method in trials:
                bar.set_postfix_str(f"split {index + 1}, {method}")
                if (key := f"{method} {index} {_digest(test)}") not in done:
                    started = time.process_time()
                    done[key] = fits.trial(method, table.inputs[test], table.y[test])
                    done[key]["cpu_seconds"] = time.process_time() - started
                    out.write_checkpoint({"settings": settings, "trials": done})
                trials[method].append(done[key])
                bar.update()
    return trials


def _finished_trials(
    saved: dict[str, Any], settings: dict[str, Any], kind: type[Fits], out: OutputFolder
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
        names = (*kind.scores, "cpu_seconds", kind.answers)
        return {key: {name: own[name] for name in names} for key, own in saved["trials"].items()}


def _splits(flags: dict[str, Any], table: Table) -> tuple[list[Tensor], str]:
    """The test rows of each, and words for where they are from."""
    count, path = flags["splits"], flags["file"] and flags["file"].parent / INDICES
    rows, labels = len(table.y), table.y if table.classes else None
    if not (path and path.exists()):
        return seeded_splits(rows, count or _SPLITS, flags["seed"], labels), "seeded split"
    splits = read_splits(path, rows)
    if count and count > len(splits):
        raise UsageError(
            f"--splits {count} is more than the {len(splits)} in {path}. Ask for fewer, or move "
            "that file away to get seeded splits."
        )
    splits = splits[: count or _SPLITS]
    if table.classes:
        check_classes(path, splits, table.y, table.classes)
    return splits, f"{INDICES} split"


def _methods_for(rows: int, methods: list[str], kind: type[Fits], notes: list[str]) -> list[str]:
    unable = [method for method in methods if rows > kind.most_training_rows.get(method, rows)]
    for method in unable:
        most = kind.most_training_rows[method]
        problem = f"{method} takes at most {most:,} training rows, and this table gives {rows:,}"
        if not isinstance(methods, _ByDefault):
            raise UsageError(f"{problem}. Leave it out of --methods.")
        notes.append(f"{problem}, so it is left out.")
    return [method for method in methods if method not in unable]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:16]
