"""``tb.score``, in the units that the recipes report."""

import math

from torch import Tensor

import torch_bayes as tb

LEVEL = 0.95


def class_scores(prediction: tb.Prediction, labels: Tensor) -> dict[str, float]:
    found = tb.score(prediction, labels)
    return {
        "error_percent": round(100 * found["error"], 10),  # 1.44, and not 1.4400000000000002.
        "log_likelihood": found["log_likelihood"],
        "calibration_error_percent": 100 * found["calibration_error"],
    }


def regression_scores(prediction: tb.Prediction, y: Tensor, unit: float) -> dict[str, float]:
    """In the target's own units, of which ``unit`` make one of the prediction's."""
    found = tb.score(prediction, y, level=LEVEL)
    return {
        "rmse": unit * found["rmse"],
        "log_likelihood": found["log_likelihood"] - math.log(unit),
        "coverage": found["coverage"],
    }
