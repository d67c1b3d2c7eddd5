"""Yes or no."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..data.targets import IGNORED, Observed, Target, as_columns, can_look, observed, refuse_rows
from ..prediction import ClassPrediction, Prediction
from .base import Likelihood, RowTerms, positions_of, precise, warn_if_squashed
from .hessians import OutputHessian, diagonal_hessian


class Bernoulli(Likelihood):
    """Yes or no: p(y = 1) = sigmoid(output).

    Outputs are logits (n,) or (n, 1), or (n, …, K) for K labels at once; targets have the same
    shape and lie in [0, 1], or are −100 to be ignored. ``probs`` is (n, 2), or (n, …, K, 2).

    Args:
        ignore_nan: Whether a target of NaN is missing.

    Examples:
        >>> tb.Bernoulli().predictive(torch.zeros(1, 1)).probs
        tensor([[0.5000, 0.5000]])
    """

    squashing, is_discrete, outputs_per_target = "sigmoid", True, 1

    def stored_settings(self) -> dict[str, Any]:
        return {}

    def loss(self, output: Tensor, target: Target) -> Tensor:
        warn_if_squashed(output, self)
        logits = precise(as_columns(output))
        own = self._observed(target).shaped(logits.shape, logits.device)
        if can_look(own.y):
            _check(own)
        y = own.filled(own.y.new_zeros(())).to(logits)
        losses = functional.binary_cross_entropy_with_logits(logits, y, reduction="none")
        return own.only_known(losses).sum() / positions_of(own, logits.ndim).sum().clamp(min=1)

    def predictive(self, output: Tensor) -> Prediction:
        logits = precise(as_columns(output)).squeeze(-1)
        log_probs = functional.logsigmoid(torch.stack([-logits, logits], -1))
        return ClassPrediction(log_probs, labelling=self.labelling)

    def curvature(self, output: Tensor, target: Target) -> OutputHessian:
        mask = self._observed(target).shaped(output.shape, output.device).mask
        return diagonal_hessian(output.sigmoid() * (-output).sigmoid(), mask)

    def row_terms(self, output: Tensor, target: Target) -> RowTerms:
        return RowTerms.of("bernoulli", self._observed(target).shaped(output.shape, output.device))

    def count_terms(self, target: Target, output_axes: int) -> Tensor:
        return positions_of(self._observed(target), output_axes)

    def check_targets(self, output: Tensor, target: Target) -> None:
        if self.is_from_library("loss"):
            own = self._observed(target)
            _check(own.shaped(as_columns(output).shape, own.y.device))

    def _observed(self, target: Target) -> Observed:
        y, mask, _ = observed(target, self.ignore_nan)
        counted = y.float() != IGNORED
        return Observed(y, counted if mask is None else counted & mask)


def _check(own: Observed) -> None:
    y = own.filled(own.y.new_zeros(()))
    refuse_rows(
        ~((y >= 0) & (y <= 1)),
        y,
        "Bernoulli targets must lie in [0, 1], but one is {}".format,
        "For labels of ±1 use (y + 1) / 2, and for more classes tb.Categorical.",
    )
