"""One of several classes."""

from torch import Tensor
from torch.nn import functional

from ..data.targets import (
    IGNORED,
    class_labels,
)
from ..prediction import ClassPrediction, Prediction
from .base import Likelihood, precise, warn_if_squashed


class Categorical(Likelihood):
    """One of C classes: p(y = c) = softmax(output)_c.

    Outputs are logits (n, …, C), and targets are labels (n, …). The label −100 is ignored.

    Example:
        >>> tb.Categorical().loss(torch.zeros(5, 2), torch.ones(5).long())  # log 2
        tensor(0.6931)
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        warn_if_squashed(output, "Categorical")
        logits = self._logits(output)
        labels = class_labels(target, logits).flatten()
        total = functional.cross_entropy(logits.flatten(0, -2), labels, reduction="sum")
        return total / (labels != IGNORED).sum().clamp(min=1)

    def predictive(self, output: Tensor) -> Prediction:
        return ClassPrediction(self._logits(output).log_softmax(-1))

    def _logits(self, output: Tensor) -> Tensor:
        if output.ndim < 2 or output.shape[-1] < 2:
            raise ValueError(
                "Categorical needs logits of shape (n, …, C) with two classes or more, but got "
                f"{tuple(output.shape)}. For a single logit use tb.Bernoulli."
            )
        return precise(output)
