"""The one result type of every predictor, and its two kinds."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NoReturn

import torch
from torch import Tensor

from ..checks import as_count, check_fits
from ..data.targets import IGNORED, class_labels, matched, warn_if_unshifted

_VALUES_AT_ONCE = 1 << 20  # Of a mixture. Formulas make several temporaries of that size.
_ONE_NETWORK = (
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


class ClassPrediction(Prediction):
    """Class probabilities.

    Args:
        log_probs: The averaged prediction, (n, …, C).
        mean_entropy: The average of the draws' own entropies, if there are several draws.
        draws: Each draw's log-probabilities (S, n, …, C) and the draws' normalised weights. Only
            several labels per example need them, since those are dependent in the average.
    """

    def __init__(
        self,
        log_probs: Tensor,
        mean_entropy: Tensor | None = None,
        draws: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._log_probs, self.mean_entropy, self.draws = log_probs, mean_entropy, draws

    def __repr__(self) -> str:
        return f"Prediction(probs of shape {tuple(self._log_probs.shape)})"

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs

    @property
    def mutual_information(self) -> Tensor:
        if self.mean_entropy is None:
            lacks("mutual_information", _ONE_NETWORK)
        return (self.entropy - self.mean_entropy).clamp(min=0)

    def log_prob(self, y: Tensor) -> Tensor:
        labels = class_labels(y, self._log_probs)
        warn_if_unshifted(self._log_probs, labels)
        labels = labels.unsqueeze(-1)
        alone = (self._log_probs.unsqueeze(0), self._log_probs.new_ones(1))
        log_probs, weights = self.draws or alone
        picked = log_probs.take_along_dim(labels.clamp(min=0).unsqueeze(0), -1)
        return _log_average(picked.masked_fill(labels == IGNORED, 0), weights)


class GaussianMixture(Prediction):
    """A mixture of Gaussians, one for each draw.

    Args:
        means: (S, n, …, D).
        noise_variances: The same shape.
        weights: (S,), summing to 1.
        joint: Whether to offer ``covariance`` and ``sample_functions``.
    """

    def __init__(
        self, means: Tensor, noise_variances: Tensor, weights: Tensor, joint: bool = False
    ) -> None:
        self.means, self.noise_variances = means, noise_variances
        self.weights, self.joint = weights, joint

    def __repr__(self) -> str:
        return f"Prediction(mean of shape {tuple(self.means.shape[1:])})"

    @property
    def mean(self) -> Tensor:
        return self._in_chunks(lambda means, _: self._average(means))

    @property
    def variance(self) -> Tensor:
        return self._in_chunks(lambda means, noise: self._average(self._squares(means) + noise))

    @property
    def epistemic_variance(self) -> Tensor:
        if len(self.means) == 1:
            lacks("epistemic_variance", _ONE_NETWORK)
        return self._in_chunks(lambda means, _: self._average(self._squares(means)))

    @property
    def covariance(self) -> Tensor:
        self._require_joint("covariance")
        deviations = (self.means - self.mean).flatten(1)
        size = deviations.shape[1] ** 2 * deviations.itemsize
        check_fits(size, "The covariance", "Use fewer inputs, or sample_functions.")
        return deviations.T @ (self.weights.unsqueeze(1) * deviations)

    def sample_functions(self, k: int, *, generator: torch.Generator | None = None) -> Tensor:
        self._require_joint("functions to sample")
        k = as_count("k", k, least=1)
        check_fits(k * self.means[0].nbytes, f"{k} functions", "Ask for fewer.")
        weights = self.weights.to(generator.device if generator else "cpu")
        return self.means[weights.multinomial(k, True, generator=generator).to(self.means.device)]

    def log_prob(self, y: Tensor) -> Tensor:
        y = matched(y, self.means.shape[1:]).to(self.means.device)
        rows = max(1, _VALUES_AT_ONCE * len(y) // max(1, self.means.numel()))
        chunks = self.means.split(rows, 1), self.noise_variances.split(rows, 1), y.split(rows)
        parts = []
        for means, variances, own in zip(*chunks, strict=True):
            squares = (own - means).square() / variances
            log_densities = -0.5 * (squares + (2 * math.pi * variances).log())
            parts.append(_log_average(log_densities, self.weights))
        return torch.cat(parts)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        # By symmetry both ends are lower tails, where the normal distribution function is precise.
        tail = tail_of(level)
        return (
            self._in_chunks(lambda means, noise: self._quantile(means, noise.sqrt(), tail)),
            self._in_chunks(lambda means, noise: -self._quantile(-means, noise.sqrt(), tail)),
        )

    def _in_chunks(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """``function(means, noise_variances)``, which treats each output alone, a few at a time."""
        if self.means.numel() <= _VALUES_AT_ONCE:
            return function(self.means, self.noise_variances)
        means, noise = self.means.flatten(1), self.noise_variances.flatten(1)
        # Small results left between large temporaries would fragment the heap.
        result, step = means.new_empty(means.shape[1]), max(1, _VALUES_AT_ONCE // len(means))
        for start in range(0, len(result), step):
            columns = slice(start, start + step)
            result[columns] = function(means[:, columns], noise[:, columns])
        return result.view(self.means.shape[1:])

    def _squares(self, means: Tensor) -> Tensor:
        return (means - self._average(means)).square()

    def _quantile(self, means: Tensor, stds: Tensor, tail: float) -> Tensor:
        def cdf(y: Tensor) -> Tensor:
            return self._average(torch.erfc((means - y) / (stds * math.sqrt(2)))) / 2

        with torch.no_grad():
            # The mixture's quantile lies between those of its components.
            low, high = (means + stds * NormalDist().inv_cdf(tail)).aminmax(dim=0)
            for _ in range(8 * means.itemsize):
                middle = (low + high) / 2
                below = cdf(middle) < tail
                low, high = middle.where(below, low), high.where(below, middle)
            density = self._average((-0.5 * ((high - means) / stds).square()).exp() / stds)
            density = (density / math.sqrt(2 * math.pi)).clamp(min=torch.finfo(means.dtype).tiny)
        # This adds zero, and with it the gradient that the implicit function theorem gives.
        reached = cdf(high)
        return high - (reached - reached.detach()) / density

    def _average(self, values: Tensor) -> Tensor:
        # Not a matrix product, which autocast and TF32 would round coarsely.
        return (self.weights.view(-1, *[1] * (values.ndim - 1)) * values).sum(0)

    def _require_joint(self, name: str) -> None:
        if len(self.means) == 1:
            lacks(name, _ONE_NETWORK)
        if not self.joint:
            lacks(name, "it treats each input alone. Pass joint=True to predict")


def tail_of(level: float) -> float:
    """The probability on each side of a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
    return (1 - level) / 2


def summary(prediction: Prediction) -> Tensor:
    """A tensor of the prediction's shape, which is finite only if the whole prediction is."""
    return prediction.variance if isinstance(prediction, GaussianMixture) else prediction.probs


def _log_average(log_probs: Tensor, weights: Tensor) -> Tensor:
    """log Σₛ wₛ·Πⱼ pₛᵢⱼ for each example i, from log p of shape (S, n, …)."""
    return (log_probs.flatten(2).sum(2) + weights.log().unsqueeze(1)).logsumexp(0)


def lacks(name: str, reason: str) -> NoReturn:
    raise AttributeError(f"This prediction has no {name}: {reason}.")
