"""Predict new rows with a model that regression or classification has saved."""

import argparse
from typing import Any

from ..common.errors import UsageError
from ..common.output import OutputFolder, user_path
from .classification import Classifications
from .columns import new_inputs, read_new
from .comparing import PREDICTIONS, add_decimal
from .regression import Regressions
from .report import predictions_csv
from .saved import MODEL, load_model


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=user_path, help=f"a run's folder, or its {MODEL}")
    add("file", metavar="NEW.csv", type=user_path, help="a CSV, .xlsx or Parquet table")
    add_decimal(parser)
    text = f"the folder for {PREDICTIONS} (default: runs/predict)"
    add("--out", metavar="DIR", type=user_path, default="runs/predict", help=text)


def run(flags: dict[str, Any]) -> None:
    path = flags["model"] / MODEL if flags["model"].is_dir() else flags["model"]
    if path.parent.resolve() == flags["out"].path.resolve():
        raise UsageError(f"--out {path.parent} holds the model's own run. Give another folder.")
    sheet = read_new(flags["file"], (model := load_model(path)).features)
    inputs, mark = new_inputs(model.features, sheet, flags["decimal"])
    print(f"{sheet.path}: predicting {model.target!r} in each row, {len(sheet):,} in all.")
    for note in (notes := [*sheet.notes, *inputs.notes_of_missing(sheet)]):
        print(note)

    kind = Classifications if model.classes else Regressions
    columns = kind.columns(kind.estimators_answer(model.estimator, inputs), model.classes, mark)
    (out := OutputFolder(flags["out"], [PREDICTIONS])).prepare(resuming=False)
    out.write(PREDICTIONS, predictions_csv(sheet, columns))
    out.finish({"target": model.target, "rows": len(sheet), "notes": notes}, flags)
