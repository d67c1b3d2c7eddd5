"""A regression whose posterior over functions is Gaussian."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from ..checks import as_count, check_fits
from ..data.labels import Labelling
from ..data.targets import Target
from ..randomness import as_generator
from .base import Prediction, concatenate, lacks, tail_of
from .gaussian_mixture import NOISELESS, GaussianMixture, is_noiseless, normal_like


class GaussianPrediction(GaussianMixture):
    """y ~ N(mean, covariance + noise): a mixture of one, whose spread is partly epistemic.

    Args:
        mean, epistemic_variance, noise_variance: Each (n, …, D).
        blocks: Yields the covariances among each example's own K outputs, as successive tensors
            (rows, K, K). None if those are not known.
        covariance: That of ``mean.flatten()``, for a joint prediction.
        labelling: Says whether NaN is a missing target.
    """

    def __init__(
        self,
        mean: Tensor,
        epistemic_variance: Tensor,
        noise_variance: Tensor,
        blocks: Callable[[], Iterable[Tensor]] | None,
        covariance: Tensor | None = None,
        labelling: Labelling = Prediction.labelling,
    ) -> None:
        total = epistemic_variance + noise_variance
        joint = covariance is not None
        super().__init__(mean[None], total[None], mean.new_ones(1), joint, labelling)
        self._epistemic_variance, self._noise_variance = epistemic_variance, noise_variance
        self._blocks, self._covariance = blocks, covariance

    @property
    def epistemic_variance(self) -> Tensor:
        return self._epistemic_variance

    @property
    def mutual_information(self) -> Tensor:
        if is_noiseless(self._noise_variance):
            lacks("mutual_information", NOISELESS)
        return (self._epistemic_variance / self._noise_variance).log1p() / 2

    @property
    def is_average(self) -> bool:
        return True

    @property
    def covariance(self) -> Tensor:
        if self._covariance is None:
            lacks("covariance", "it treats each input alone. Pass joint=True to predict")
        return self._covariance

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        half_width = -NormalDist().inv_cdf(tail_of(level)) * self.variance.sqrt()
        return self.mean - half_width, self.mean + half_width

    def sample(
        self, k: int, *, seed: int | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        k, generator, mean = as_count("k", k, least=1), as_generator(seed, generator), self.mean
        check_fits(4 * k * mean.nbytes, f"{k} targets for each input", "Ask for fewer.")
        if self.joint:
            functions = self.sample_functions(k, generator=generator)
        else:
            deviations = [
                square_root(blocks) @ normal_like(blocks[..., :1].expand(-1, -1, k), generator)
                for blocks in self._covariances_within_examples("targets to sample")
            ]
            functions = mean + torch.cat(deviations).movedim(-1, 0).reshape(k, *mean.shape).to(mean)
        return functions + self._noise_variance.sqrt() * normal_like(functions, generator)

    def sample_functions(
        self, k: int, *, seed: int | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        k, mean, covariance = as_count("k", k, least=1), self.mean, self.covariance
        generator = as_generator(seed, generator)
        check_fits(k * mean.nbytes, f"{k} functions", "Ask for fewer.", mean.device)
        device = generator.device if generator else "cpu"
        noise = torch.randn(k, mean.numel(), generator=generator, dtype=mean.dtype, device=device)
        return mean + (noise.to(mean.device) @ square_root(covariance).T).view(k, *mean.shape)

    def given(self, y: Target) -> Prediction:
        if (std := self._observed(y).std) is None:
            return self
        other = copy.copy(self)
        other._noise_variance = self._noise_variance + std.to(self.means).square()
        other.noise_variances = (other._noise_variance + self._epistemic_variance)[None]
        return other

    def log_prob(self, y: Target) -> Tensor:
        mean, own = self.mean, self._observed(y)
        if own.std is None and is_noiseless(self._noise_variance):
            lacks("log_prob", NOISELESS)
        noise = self._noise_variance + (0 if own.std is None else own.std**2)
        stds, known = (
            noise.flatten(1).double().sqrt(),
            own.only_known(torch.ones_like(mean)).flatten(1),
        )
        residuals = own.only_known(own.filled(0) - mean).flatten(1) / stds
        identity = torch.eye(stds.shape[1], dtype=stds.dtype, device=stds.device)
        parts, start = [], 0
        for blocks in self._covariances_within_examples("log_prob"):
            rows = slice(start, start := start + len(blocks))
            root = square_root(blocks.double()) * known[rows, :, None] / stds[rows, :, None]
            cholesky = torch.linalg.cholesky(root @ root.mT + identity)
            white = torch.linalg.solve_triangular(cholesky, residuals[rows, :, None], upper=False)
            scales = cholesky.diagonal(dim1=1, dim2=2) * stds[rows] * math.sqrt(2 * math.pi)
            parts.append(-(white[..., 0].square() / 2 + known[rows] * scales.log()).sum(1))
        return torch.cat(parts).to(mean.dtype)

    def _covariances_within_examples(self, wanted: str) -> Iterable[Tensor]:
        if self._covariance is not None:
            examples = len(self.mean)
            size = len(self._covariance) // examples
            pairs = self._covariance.reshape(examples, size, examples, size)
            return [pairs.diagonal(dim1=0, dim2=2).movedim(-1, 0)]
        if self._blocks is None:
            lacks(
                wanted,
                "an example has too many outputs for their covariance to be kept. Pass joint=True "
                "to predict, with a few examples at a time",
            )
        return self._blocks()


class SplitGaussian(GaussianPrediction):
    """It knows each output's epistemic variance, but not how the outputs covary."""

    def __init__(
        self,
        mean: Tensor,
        epistemic_variance: Tensor,
        noise_variance: Tensor,
        labelling: Labelling = Prediction.labelling,
    ) -> None:
        super().__init__(mean, epistemic_variance, noise_variance, None, None, labelling)

    @property
    def covariance(self) -> Tensor:
        reason = "a student treats each input alone. Predict with its teacher"
        lacks("covariance", f"{reason}, or give a Laplace approximation joint=True")

    sample, log_prob = GaussianMixture.sample, GaussianMixture.log_prob

    def joined(self, others: Sequence[Self], joint: bool) -> Prediction:
        each = [(p.mean, p._epistemic_variance, p._noise_variance) for p in (self, *others)]
        mean, epistemic, noise = (concatenate(parts, 0) for parts in zip(*each, strict=True))
        return SplitGaussian(mean, epistemic, noise, self.labelling)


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
