"""Classes from your own table: compare methods on held-out rows, and predict new ones."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

import torch_bayes as tb

from ..common.plots import BLUE, GREY, ORANGE, reliability_plot
from ..common.scores import class_scores
from ..common.sheets import Sheet, sheet_of
from . import comparing
from .baselines import BASELINES, tuned
from .columns import Inputs
from .fits import AUTO, Fits, Trial

_COLOURS = {AUTO: BLUE, "logistic": GREY, "boosting": ORANGE}
_LEAST_PROBABILITY = 1e-15  # A baseline may give zero, and results.json holds no infinity.


def add_flags(parser: argparse.ArgumentParser) -> None:
    comparing.add_flags(parser, Classifications)


def run(flags: dict[str, Any]) -> None:
    comparing.run(flags, Classifications, _wine)


class Classifications(Fits):
    """A row's answer is each class's probability."""

    name, example, plot_name, has_classes = "classification", "wine", "reliability.png", True
    methods = default_methods = (AUTO, *BASELINES)
    answers = "probabilities"
    scores: ClassVar[Mapping[str, str]] = {
        "error_percent": "error, %",
        "log_likelihood": "log-likelihood",
        "calibration_error_percent": "calibration error, %",
    }

    def trial(self, method: str, inputs: Inputs, y: Tensor) -> Trial:
        probabilities = self.answer(method, inputs)
        return class_scores(_as_prediction(probabilities), y) | {self.answers: probabilities}

    def answer(self, method: str, inputs: Inputs) -> Tensor:
        if method == AUTO:
            return self.estimators_answer(self.estimator, inputs)
        x, y = self.inputs.spread().numpy(), self.y.numpy()
        baseline = tuned(method, x, y, self.effort, self.seed)
        return torch.from_numpy(baseline.predict_proba(inputs.spread().numpy()))

    @staticmethod
    def estimators_answer(estimator: Any, inputs: Inputs) -> Tensor:
        return torch.from_numpy(estimator.predict_proba(inputs.frame()))

    @staticmethod
    def columns(answers: Tensor, classes: list[str], mark: str) -> dict[str, list[str]]:
        return {"class": [classes[code] for code in answers.argmax(1).tolist()]} | {
            f"p({name})": [f"{value:.6g}".replace(".", mark) for value in values]
            for name, values in zip(classes, answers.T.tolist(), strict=True)
        }

    @staticmethod
    def plot(answers: dict[str, Tensor], y: Tensor, target: str) -> Any:
        each = {(name, _COLOURS[name]): _as_prediction(own) for name, own in answers.items()}
        return reliability_plot(each, y)


def _as_prediction(probabilities: Tensor) -> tb.Prediction:
    return tb.Categorical().predictive(probabilities.clamp(min=_LEAST_PROBABILITY).log())


def _wine() -> Sheet:
    from sklearn.datasets import load_wine

    data = load_wine(as_frame=True)
    return sheet_of(data.data.assign(cultivar=data.target), Path("wine"))
