"""The one result type of every predictor, and its two kinds."""

import math
from typing import NoReturn

import torch
from torch import Tensor

ONE_NETWORK = (
    "it measures how networks disagree, and this prediction is from a single one. Predict with "
    "Samples that hold two draws or more"
)


class Prediction:
    """A predictive distribution: the average Σₛ wₛ·p(y | x, θₛ) over draws s with weights wₛ.

    Classification has ``probs``, ``entropy`` and ``mutual_information``. Regression has ``mean``,
    ``variance``, ``epistemic_variance`` and ``interval``. Both have ``log_prob``. A quantity that
    a predictor lacks raises ``AttributeError``; it is never zero.

    Example:
        >>> prediction = tb.predict(nn.Linear(4, 3), torch.randn(5, 4), tb.Categorical())
        >>> prediction.probs.shape, hasattr(prediction, "mutual_information")
        (torch.Size([5, 3]), False)

    Depeweg, Hernández-Lobato, Doshi-Velez and Udluft (2018), "Decomposition of uncertainty in
    Bayesian deep learning for efficient and risk-sensitive learning".
    """

    @property
    def probs(self) -> Tensor:
        """Class probabilities, (n, …, C)."""
        return self.log_probs.exp()

    @property
    def log_probs(self) -> Tensor:
        """The logarithm of ``probs``, exact where they underflow."""
        lacks("class probabilities", "it is a regression; see mean and variance")

    @property
    def entropy(self) -> Tensor:
        """Total uncertainty in nats, (n, …): −Σ p·log p."""
        return -(self.probs * self.log_probs.nan_to_num(nan=math.nan, neginf=0.0)).sum(-1)

    @property
    def mutual_information(self) -> Tensor:
        """The part of ``entropy`` that comes from the draws' disagreement, (n, …)."""
        lacks("mutual_information", "it is a regression; see epistemic_variance")

    @property
    def mean(self) -> Tensor:
        """The predictive mean, (n, …, D)."""
        lacks("mean", "it is a classification; see probs")

    @property
    def variance(self) -> Tensor:
        """The predictive variance, noise included, (n, …, D)."""
        lacks("variance", "it is a classification; see entropy")

    @property
    def epistemic_variance(self) -> Tensor:
        """The part of ``variance`` that comes from the draws' disagreement, (n, …, D)."""
        lacks("epistemic_variance", "it is a classification; see mutual_information")

    @property
    def covariance(self) -> Tensor:
        """The covariance of ``mean.flatten()`` over functions, without noise: (n·D, n·D)."""
        lacks("covariance", "it is a classification")

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central (lower, upper) that holds a new target with probability ``level``."""
        lacks("interval", "it is a classification; see probs")

    def sample_functions(self, k: int, *, generator: torch.Generator | None = None) -> Tensor:
        """``k`` functions from the posterior at these inputs, without noise: (k, n, …, D)."""
        lacks("functions to sample", "it is a classification")

    def log_prob(self, y: Tensor) -> Tensor:
        """log p(yᵢ | xᵢ) of each example, jointly over its outputs or tokens: (n,)."""
        raise NotImplementedError


def tail_of(level: float) -> float:
    """The probability on each side of a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
    return (1 - level) / 2


def log_average(log_probs: Tensor, weights: Tensor) -> Tensor:
    """log Σₛ wₛ·Πⱼ pₛᵢⱼ for each example i, from log p of shape (S, n, …)."""
    return (log_probs.flatten(2).sum(2) + weights.log().unsqueeze(1)).logsumexp(0)


def lacks(name: str, reason: str) -> NoReturn:
    raise AttributeError(f"This prediction has no {name}: {reason}.")
