"""A Gaussian for each draw."""

import math
from collections.abc import Callable
from statistics import NormalDist

import torch
from torch import Tensor

from ..checks import as_count, check_fits
from ..data.targets import matched
from .base import ONE_NETWORK, Prediction, lacks, log_average, tail_of

_VALUES_AT_ONCE = 1 << 20  # Of a mixture. Formulas make several temporaries of that size.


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
            lacks("epistemic_variance", ONE_NETWORK)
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
            parts.append(log_average(log_densities, self.weights))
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
            lacks(name, ONE_NETWORK)
        if not self.joint:
            lacks(name, "it treats each input alone. Pass joint=True to predict")


def summary(prediction: Prediction) -> Tensor:
    """A tensor of the prediction's shape, which is finite only if the whole prediction is."""
    return prediction.variance if isinstance(prediction, GaussianMixture) else prediction.probs
