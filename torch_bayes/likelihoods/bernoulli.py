"""Yes or no."""

import torch
from torch import Tensor
from torch.nn import functional

from ..data.targets import (
    IGNORED,
    as_columns,
    is_readable,
    matched,
)
from ..prediction import ClassPrediction, Prediction
from .base import Likelihood, precise, warn_if_squashed


class Bernoulli(Likelihood):
    """Yes or no: p(y = 1) = sigmoid(output).

    Outputs are logits (n,) or (n, 1), or (n, …, K) for K labels at once; targets have the same
    shape and lie in [0, 1], or are −100 to be ignored. ``probs`` is (n, 2), or (n, …, K, 2).

    Example:
        >>> tb.Bernoulli().predictive(torch.zeros(1, 1)).probs
        tensor([[0.5000, 0.5000]])
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        warn_if_squashed(output, "Bernoulli")
        logits = precise(as_columns(output))
        target = matched(target, logits.shape).to(logits)
        counted = target != IGNORED
        checkable = target.is_cpu and is_readable(counted)
        if checkable and (wrong := counted & ~((target >= 0) & (target <= 1))).any():
            raise ValueError(
                f"Bernoulli targets must lie in [0, 1], but one is {target[wrong][0].item():g}. "
                "For labels of ±1 use (y + 1) / 2, and for more classes tb.Categorical."
            )
        losses = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return losses.where(counted, 0).sum() / counted.any(-1).sum().clamp(min=1)

    def predictive(self, output: Tensor) -> Prediction:
        logits = precise(as_columns(output)).squeeze(-1)
        return ClassPrediction(functional.logsigmoid(torch.stack([-logits, logits], -1)))
