"""Predictive checks: how far predictions can be trusted on held-out data."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import as_count
from ..data.targets import IGNORED, class_labels, matched
from ..prediction.base import Prediction


class Calibration(NamedTuple):
    """For each bin that holds any prediction: its mean confidence, accuracy and size."""

    confidence: Tensor
    accuracy: Tensor
    size: Tensor

    @property
    def error(self) -> float:
        """The expected calibration error, as a fraction."""
        gaps = (self.accuracy - self.confidence).abs()
        return float((gaps * self.size).sum() / self.size.sum())


def calibration(prediction: Prediction, y: Tensor, *, bins: int = 15) -> Calibration:
    """Accuracy against confidence, the top class's probability, in bins b of equal width.

        error = Σ_b (n_b / n)·|accuracy_b − confidence_b|

    Args:
        prediction: A classification.
        y: The true labels; −100 is ignored.
        bins: The number of bins on [0, 1].

    Example:
        >>> prediction = tb.Categorical().predictive(torch.tensor([[0.9, 0.1]] * 4).log())
        >>> round(tb.calibration(prediction, torch.tensor([0, 0, 0, 1])).error, 3)
        0.15

    Guo, Pleiss, Sun and Weinberger (2017), "On calibration of modern neural networks".
    """
    bins, probs = as_count("bins", bins, least=1), prediction.probs.detach().cpu().double()
    labels, counted = _labelled(y, probs)
    confidence, guesses = probs[counted].max(-1)
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    size = torch.bincount(index, minlength=bins)
    confidences = torch.bincount(index, confidence, bins)
    hits = torch.bincount(index, (guesses == labels[counted]).double(), bins)
    used = size > 0
    return Calibration(confidences[used] / size[used], hits[used] / size[used], size[used])


def score(prediction: Prediction, y: Tensor, *, level: float = 0.95) -> dict[str, float]:
    """The usual checks of a prediction against held-out targets, as means over the examples.

    Both kinds have ``log_likelihood``, log p(y | x). Classification adds ``error``,
    ``calibration_error`` and ``brier``, which is Σ_c (p_c − [y = c])². Regression adds ``rmse``
    and ``coverage``, the share of targets inside the central interval.

    Args:
        prediction: From any predictor.
        y: The true targets. The label −100 is ignored.
        level: The interval's probability.

    Example:
        >>> prediction = tb.Categorical().predictive(torch.tensor([[0.9, 0.1]] * 4).log())
        >>> scores = tb.score(prediction, torch.tensor([0, 0, 0, 1]))
        >>> scores["error"], round(scores["brier"], 3)
        (0.25, 0.42)

    Gneiting and Raftery (2007), "Strictly proper scoring rules, prediction, and estimation".
    """
    log_probs = prediction.log_prob(y).detach().cpu().double()
    if hasattr(prediction, "mean"):
        lower, upper = prediction.interval(level)
        y = matched(y, lower.shape).to(lower.device)
        return {
            "log_likelihood": log_probs.mean().item(),
            "rmse": (prediction.mean - y).square().mean().sqrt().item(),
            "coverage": ((lower <= y) & (y <= upper)).float().mean().item(),
        }
    probs = prediction.probs.detach().cpu().double()
    labels, counted = _labelled(y, probs)
    probs, labels = probs[counted], labels[counted]
    true = probs.gather(1, labels.unsqueeze(1)).squeeze(1)
    return {
        "log_likelihood": log_probs[counted.view(len(counted), -1).any(1)].mean().item(),
        "error": (probs.argmax(1) != labels).double().mean().item(),
        "calibration_error": calibration(prediction, y).error,
        "brier": (probs.square().sum(1) - 2 * true + 1).mean().item(),
    }


def auroc(familiar: Tensor, unfamiliar: Tensor) -> float:
    """The chance that an unfamiliar input is the more uncertain of a random pair; ties count half.

    Args:
        familiar, unfamiliar: One uncertainty for each input, such as a prediction's ``entropy``,
            ``mutual_information`` or ``epistemic_variance``.

    Example:
        >>> tb.auroc(torch.tensor([0.1, 0.4]), torch.tensor([0.3, 0.9]))
        0.75

    Hendrycks and Gimpel (2017), "A baseline for detecting misclassified and out-of-distribution
    examples in neural networks".
    """
    from scipy.stats import mannwhitneyu

    if not all(isinstance(each, Tensor) for each in (familiar, unfamiliar)):
        raise TypeError("auroc takes two tensors of uncertainties, such as prediction.entropy.")
    for each in (familiar, unfamiliar):
        if not each.ndim or not 0 < len(each) == each.numel() or each.isnan().any():
            raise ValueError(
                "auroc needs one number for each of one or more inputs, and no NaN, but got shape "
                f"{tuple(each.shape)}. Sum over outputs or tokens first."
            )
    low, high = (each.detach().cpu().double().flatten() for each in (familiar, unfamiliar))
    return float(mannwhitneyu(high, low, method="asymptotic").statistic) / len(low) / len(high)


def _labelled(y: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """The labels, and which of them count."""
    if not (counted := (labels := class_labels(y, probs)) != IGNORED).any():
        raise ValueError("There is nothing to score: every label is −100, or there are none.")
    return labels, counted
