"""The weighted average of single networks' predictions, built up one draw at a time."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ..checks import DivergenceError, all_finite, check_fits
from .base import Prediction
from .classes import ClassPrediction
from .gaussian_mixture import GaussianMixture, summary


class Average:
    """Keeps running sums for class probabilities, whose memory is flat in the number of draws.

    Regression, and several labels per example, keep each draw's outputs: quantiles and joint
    probabilities cannot be had from sums.

    Args:
        expected: The number of draws to come, if known, so as to refuse too many at the first.
    """

    def __init__(self, expected: int = 0) -> None:
        self.expected = expected
        self.weights: list[float] = []
        self.sums: dict[str, Tensor] = {}
        self.kept: dict[str, list[Tensor]] = {}
        self.double = False

    def add(self, prediction: Prediction, weight: float) -> None:
        if isinstance(prediction, GaussianMixture):
            self._keep(means=prediction.means[0], variances=prediction.noise_variances[0])
        else:
            if prediction.log_probs.ndim > 2:
                self._keep(log_probs=prediction.log_probs)
            self._sum(prediction, weight)
        self.weights.append(weight)

    def copy(self) -> "Average":
        """One that later draws leave as it is. No tensor is copied."""
        other = copy.copy(self)
        other.weights, other.kept = [*self.weights], {n: [*own] for n, own in self.kept.items()}
        return other

    def result(self) -> Prediction:
        total = math.fsum(self.weights)
        shares = [weight / total for weight in self.weights]
        kept = {name: torch.stack(tensors) for name, tensors in self.kept.items()}
        if "means" in kept:
            means = kept["means"]
            return GaussianMixture(means, kept["variances"], means.new_tensor(shares))
        dtype = torch.float64 if self.double else torch.float32
        log_probs = (self.sums["log_probs"] - math.log(total)).to(dtype)
        return ClassPrediction(
            log_probs,
            (self.sums["entropy"] / total).to(dtype) if len(shares) > 1 else None,
            (kept["log_probs"], log_probs.new_tensor(shares)) if kept else None,
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": torch.tensor(self.weights, dtype=torch.float64),
            "sums": dict(self.sums),
            "kept": {name: torch.stack(tensors) for name, tensors in self.kept.items()},
            "double": self.double,
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None) -> None:
        self.weights, self.double = state["weights"].tolist(), state["double"]
        self.sums = {name: tensor.to(device) for name, tensor in state["sums"].items()}
        self.kept = {name: list(tensor.to(device)) for name, tensor in state["kept"].items()}

    def _sum(self, prediction: Prediction, weight: float) -> None:
        self.double = prediction.log_probs.dtype == torch.float64
        # A long sum loses digits in float32, but Apple's GPUs have nothing wider.
        wide = torch.float32 if prediction.log_probs.is_mps else torch.float64
        log_probs = prediction.log_probs.to(wide) + math.log(weight)
        entropy = prediction.entropy.to(wide) * weight
        if self.sums:
            log_probs = log_probs.logaddexp(self.sums["log_probs"])
            entropy = entropy + self.sums["entropy"]
        self.sums = {"log_probs": log_probs, "entropy": entropy}

    def _keep(self, **tensors: Tensor) -> None:
        draws = max(self.expected, len(self.weights) + 1)
        size = draws * sum(tensor.nbytes for tensor in tensors.values())
        check_fits(size, f"The outputs of {draws} draws", "Use fewer inputs, or fewer draws.")
        for name, tensor in tensors.items():
            # A model may return a view of its own parameter, which the next step would change.
            self.kept.setdefault(name, []).append(tensor.clone())


def finite_average(prediction: Prediction) -> Prediction:
    """A diverging chain's outputs overflow some steps before its weights do."""
    with torch.no_grad():
        if all_finite([summary(prediction)]):
            return prediction
    raise DivergenceError(
        "The average holds NaN or infinity: either the inputs do, or the chain was diverging. "
        "Lower lr. To keep a run's earlier draws, use samples.discard_after(step)."
    )
