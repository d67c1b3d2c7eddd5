"""A regression whose posterior over functions is Gaussian."""

import math
from collections.abc import Callable, Iterable
from statistics import NormalDist

import torch
from torch import Tensor

from ..checks import as_count, check_fits
from ..data.targets import matched
from .base import lacks, tail_of
from .gaussian_mixture import GaussianMixture


class GaussianPrediction(GaussianMixture):
    """y ~ N(mean, covariance + noise): a mixture of one, whose spread is partly epistemic.

    Args:
        mean, epistemic_variance, noise_variance: Each (n, …, D).
        blocks: Yields the covariances among each example's own K outputs, as successive tensors
            (rows, K, K). None if those are not known.
        covariance: That of ``mean.flatten()``, for a joint prediction.
    """

    def __init__(
        self,
        mean: Tensor,
        epistemic_variance: Tensor,
        noise_variance: Tensor,
        blocks: Callable[[], Iterable[Tensor]] | None,
        covariance: Tensor | None = None,
    ) -> None:
        total = epistemic_variance + noise_variance
        super().__init__(mean[None], total[None], mean.new_ones(1), covariance is not None)
        self._epistemic_variance, self._noise_variance = epistemic_variance, noise_variance
        self._blocks, self._covariance = blocks, covariance

    @property
    def epistemic_variance(self) -> Tensor:
        return self._epistemic_variance

    @property
    def covariance(self) -> Tensor:
        if self._covariance is None:
            lacks("covariance", "it treats each input alone. Pass joint=True to predict")
        return self._covariance

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        half_width = -NormalDist().inv_cdf(tail_of(level)) * self.variance.sqrt()
        return self.mean - half_width, self.mean + half_width

    def sample_functions(self, k: int, *, generator: torch.Generator | None = None) -> Tensor:
        k, mean, covariance = as_count("k", k, least=1), self.mean, self.covariance
        check_fits(k * mean.nbytes, f"{k} functions", "Ask for fewer.", mean.device)
        device = generator.device if generator else "cpu"
        noise = torch.randn(k, mean.numel(), generator=generator, dtype=mean.dtype, device=device)
        return mean + (noise.to(mean.device) @ square_root(covariance).T).view(k, *mean.shape)

    def log_prob(self, y: Tensor) -> Tensor:
        mean = self.mean
        stds = self._noise_variance.flatten(1).double().sqrt()
        residuals = (matched(y, mean.shape).to(mean.device) - mean).flatten(1) / stds
        identity = torch.eye(stds.shape[1], dtype=stds.dtype, device=stds.device)
        parts, start = [], 0
        for blocks in self._covariances_within_examples():
            rows = slice(start, start := start + len(blocks))
            root = square_root(blocks.double()) / stds[rows].unsqueeze(2)
            cholesky = torch.linalg.cholesky(root @ root.mT + identity)
            white = torch.linalg.solve_triangular(cholesky, residuals[rows, :, None], upper=False)
            scales = cholesky.diagonal(dim1=1, dim2=2) * stds[rows] * math.sqrt(2 * math.pi)
            parts.append(-(white[..., 0].square() / 2 + scales.log()).sum(1))
        return torch.cat(parts).to(mean.dtype)

    def _covariances_within_examples(self) -> Iterable[Tensor]:
        if self._covariance is not None:
            examples = len(self.mean)
            size = len(self._covariance) // examples
            pairs = self._covariance.reshape(examples, size, examples, size)
            return [pairs.diagonal(dim1=0, dim2=2).movedim(-1, 0)]
        if self._blocks is None:
            lacks(
                "log_prob",
                "an example has too many outputs for their covariance to be kept. Pass joint=True "
                "to predict, with a few examples at a time",
            )
        return self._blocks()


def square_root(covariances: Tensor) -> Tensor:
    """R with R·Rᵀ = each matrix, to rounding, though it be singular or slightly indefinite."""
    wide = covariances.double()
    variances = wide.diagonal(dim1=-2, dim2=-1)
    stds = variances.clamp(min=torch.finfo(covariances.dtype).tiny).sqrt()
    correlations = wide / stds.unsqueeze(-1) / stds.unsqueeze(-2)
    identity = torch.eye(wide.shape[-1], dtype=wide.dtype, device=wide.device)
    # Cholesky's factor is differentiable, unlike eigenvectors where eigenvalues repeat.
    jitter = wide.new_full(wide.shape[:-2], 1e-15)
    for _ in range(16):
        root, failed = torch.linalg.cholesky_ex(correlations + jitter[..., None, None] * identity)
        if not failed.any():
            return (root * stds.unsqueeze(-1)).to(covariances.dtype)
        more = (10 * jitter).clamp(min=torch.finfo(covariances.dtype).eps)
        jitter = jitter.where(failed == 0, more)
    raise FloatingPointError("The predictive covariance holds NaN or infinity.")
