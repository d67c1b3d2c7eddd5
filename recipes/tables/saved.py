"""A recipe's saved model: an estimator's own file, which also says how to read a table for it."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch_bayes as tb

from ..common.errors import UsageError
from .columns import Feature, Table

MODEL = "model.safetensors"


class SavedModel(NamedTuple):
    estimator: Any
    features: list[Feature]
    target: str
    classes: list[str]


def model_file(estimator: Any, table: Table) -> bytes:
    features = list(map(dataclasses.astuple, table.inputs.features))
    about = {"features": features, "target": table.target, "classes": table.classes}
    with tempfile.TemporaryDirectory() as folder:
        own, both = Path(folder, "own"), Path(folder, "both")
        estimator.save(own)
        tb.save_checkpoint(tb.load_checkpoint(own) | {"table": about}, both)
        return both.read_bytes()


def load_model(path: Path) -> SavedModel:
    from torch_bayes.integrations.sklearn import BayesianClassifier, BayesianRegressor

    fix = "torch-bayes regression and classification save one, if auto is among their --methods."
    if not path.is_file():
        raise UsageError(f"There is no model at {path}. {fix}")
    try:
        if (about := tb.load_checkpoint(path).get("table")) is None:
            raise UsageError(f"{path} is not a model from a recipe for tables. {fix}")
        features = [Feature(name, unit, tuple(own)) for name, unit, own in about["features"]]
        kind = BayesianClassifier if about["classes"] else BayesianRegressor
        return SavedModel(kind.load(path), features, about["target"], about["classes"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Cannot open the model ({error}). {fix}") from error
