"""One of several classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..checks import as_real
from ..data.labels import Labelling, Labels
from ..data.targets import IGNORED, Target
from ..devices import host_float64, placed
from ..prediction import ClassPrediction, Prediction
from .base import Likelihood, RowTerms, precise, warn_if_squashed
from .hessians import OutputHessian, by_position


class Categorical(Likelihood):
    """One of C classes: p(y = c) = softmax(output)_c. The loss is ``F.cross_entropy``'s.

    Outputs are logits (n, …, C). Targets are labels (n, …), or probabilities shaped like the
    outputs. ``weight`` and ``label_smoothing`` change the loss, and so the posterior, but not how a
    prediction is scored.

    Args:
        class_dim: The outputs' axis of classes: 1 for (n, C, H, W). ``probs`` has them there too.
        ignore_index: A label that counts for nothing.
        weight: One for each class. With labels, ``num_data`` is their weights' rounded sum.
        label_smoothing: The share of each target that is spread evenly over the classes.
        ignore_nan: Whether a target of NaN is missing.

    Examples:
        >>> tb.Categorical().loss(torch.zeros(5, 2), torch.ones(5).long())  # log 2
        tensor(0.6931)
        >>> tb.Categorical(class_dim=1).predictive(torch.zeros(5, 3, 8, 8)).entropy.shape
        torch.Size([5, 8, 8])
    """

    squashing, is_discrete = "softmax", True
    # Release 0.1.0's pickles lack these.
    class_dim, ignore_index, label_smoothing = -1, IGNORED, 0.0
    class_weights: Tensor | None

    def __init__(
        self,
        *,
        class_dim: int = -1,
        ignore_index: int = IGNORED,
        weight: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__(ignore_nan=ignore_nan)
        if type(class_dim) is not int or class_dim == 0 or type(ignore_index) is not int:
            raise ValueError(
                "class_dim and ignore_index must be whole numbers, and axis 0 holds the examples, "
                f"but they are {class_dim!r} and {ignore_index!r}."
            )
        if (label_smoothing := as_real("label_smoothing", label_smoothing)) > 1:
            raise ValueError(f"label_smoothing must lie in [0, 1], but is {label_smoothing}.")
        if weight is not None:
            weight = host_float64(weight).detach().clone()
            if (
                weight.ndim != 1
                or not (weight.isfinite() & (weight >= 0)).all()
                or not weight.any()
            ):
                raise ValueError(
                    f"weight must hold a finite number, at least 0, for each class, and one above "
                    f"0, but is {weight.tolist()}."
                )
        self.class_dim, self.ignore_index = class_dim, ignore_index
        self.label_smoothing = label_smoothing
        self.register_buffer("class_weights", weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "class_weights"):
            self.register_buffer("class_weights", None)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.stored_settings().items())

    def stored_settings(self) -> dict[str, Any]:
        names = ("class_dim", "ignore_index", "label_smoothing")
        own = {n: getattr(self, n) for n in names if getattr(self, n) != getattr(Categorical, n)}
        return own if self.class_weights is None else own | {"weight": self.class_weights}

    @property
    def labelling(self) -> Labelling:
        return Labelling(self.class_dim, self.ignore_index, False, self.ignore_nan)

    def loss(self, output: Tensor, target: Target) -> Tensor:
        warn_if_squashed(output, self)
        logits = self._logits(output)
        labels = self.labelling.read(target, logits)
        if self.class_weights is not None or self.label_smoothing or labels.are_soft:
            total = -self._weighted(labels, logits.log_softmax(-1)).sum()
            count = self._counts(labels).sum().to(total)
            return total / count.where(count > 0, 1)
        indices = labels.values.where(labels.counted, IGNORED).flatten()
        total = functional.cross_entropy(logits.flatten(0, -2), indices, reduction="sum")
        return total / labels.counted.sum().clamp(min=1)

    def predictive(self, output: Tensor) -> Prediction:
        return ClassPrediction(self._logits(output).log_softmax(-1), labelling=self.labelling)

    def curvature(self, output: Tensor, target: Target) -> OutputHessian:
        """w·(diag(p) − p·pᵀ), where w is the target's total weight."""
        logits = self._logits(output)
        labels, probs = self.labelling.read(target, logits), by_position(logits).softmax(-1)
        ones = logits.new_ones(()).expand_as(logits)
        weights = self._weighted(labels, ones).reshape(*probs.shape[:2], 1)
        axis = -1 if self.class_dim % output.ndim == output.ndim - 1 else self.class_dim
        return OutputHessian(weights * probs, weights[..., 0] > 0, weights.sqrt() * probs, axis)

    def row_terms(self, output: Tensor, target: Target) -> RowTerms:
        labels = self.labelling.read(target, output)  # The weights are those of a linear form.
        weights = torch.func.grad(lambda scores: self._weighted(labels, scores).sum())(output)
        return RowTerms("categorical", [weights])

    def count_terms(self, target: Target, output_axes: int) -> Tensor:
        counts = self._counts(self.labelling.without_scores(target, output_axes))
        return counts.unsqueeze(-1).flatten(1).sum(1)

    def check_targets(self, output: Tensor, target: Target) -> None:
        if self.is_from_library("loss"):
            self.labelling.read(target, self._arranged(output), look=True)

    def identified(self, output: Tensor) -> Tensor:
        """Logits may all shift at once, which changes no prediction."""
        return output.float().log_softmax(self.class_dim)

    def _weighted(self, labels: Labels, scores: Tensor) -> Tensor:
        """Σ_c weight_c·q_c·scores_c at each position, for the smoothed target q."""
        if self.class_weights is not None:
            scores = scores * self.class_weights.to(scores)
        if not (share := self.label_smoothing):
            return labels.picked(scores)
        return (1 - share) * labels.picked(scores) + share * scores.mean(-1).where(
            labels.counted, 0
        )

    def _counts(self, labels: Labels) -> Tensor:
        if (weights := self.class_weights) is None or labels.are_soft:
            return labels.counted.long()
        return placed(weights, labels.values.device)[labels.values] * labels.counted

    def _logits(self, output: Tensor) -> Tensor:
        return precise(self._arranged(output))

    def _arranged(self, output: Tensor) -> Tensor:
        axis = self.class_dim
        if not -output.ndim < axis < output.ndim or output.shape[axis] < 2:
            where = "(n, …, C)" if axis == -1 else f"(n, …) with C on axis {axis},"
            raise ValueError(
                f"Categorical needs logits of shape {where} with two classes or more, but got "
                f"{tuple(output.shape)}. For a single logit use tb.Bernoulli."
            )
        if (weights := self.class_weights) is not None and len(weights) != output.shape[axis]:
            raise ValueError(
                f"weight has {len(weights)} values, but the outputs {tuple(output.shape)} have "
                f"{output.shape[axis]} classes on axis {axis}."
            )
        return output if axis == -1 else output.movedim(axis, -1)
