"""Turns the posterior into the common ``Prediction``."""

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..checks import check_fits
from ..predicting.logits import average_over_outputs
from ..prediction.base import Prediction, join
from ..prediction.gaussian import GaussianPrediction, square_root
from .classification import Classification
from .fitting import LatentPosterior, Problem
from .regression import Regression
from .tuning import ScaleTuning
from .variances import Variances

_VALUES_AT_ONCE = 1 << 24  # Triangular solves are quick only on many columns.


@dataclasses.dataclass
class ProcessFit:
    """A posterior, with the scales and the noise that it belongs to."""

    problem: Problem
    variances: Variances
    std: Tensor | None
    posterior: LatentPosterior
    tuning: ScaleTuning | None = None

    def is_at(self, variances: Variances, std: Tensor | None) -> bool:
        pairs = [(self.variances[name], variance) for name, variance in variances.items()]
        pairs += [] if std is None or self.std is None else [(self.std, std)]
        return all(torch.equal(*pair) for pair in pairs)

    def predict(
        self, x: Tensor, joint: bool, draws: int, seed: int, batch_size: int | None
    ) -> Prediction:
        if isinstance(self.posterior, Regression):
            return self._regress(self.posterior, x, joint, batch_size)
        parts = x.split(batch_size or self._rows(2 * self.problem.targets.shape[1]))
        return join([self._classify(self.posterior, p, draws, seed) for p in parts], joint=joint)

    def _regress(
        self, posterior: Regression, x: Tensor, joint: bool, batch_size: int | None
    ) -> Prediction:
        kernel, covariance = self.problem.kernel, None
        if joint:
            size = len(x) * posterior.weights.shape[1]
            held = 3 * size**2 + 2 * len(x) * (len(x) + len(posterior.weights))
            check_fits(8 * held, "The covariance", "Use fewer inputs, or joint=False.", x.device)
            cross = self._cross(x)
            each = self._cast(posterior.covariances(cross, kernel.matrix(x, None, self.variances)))
            mean, variances = cross @ posterior.weights, each.diagonal().T.clamp(min=0)
            covariance = each.diag_embed().transpose(1, 2).reshape(size, size)
        else:
            means, spreads = [], []
            for part in x.split(batch_size or self._rows(len(posterior.factors))):
                means.append((cross := self._cross(part)) @ posterior.weights)
                spreads.append(posterior.variances(cross, kernel.diagonal(part, self.variances)))
            mean, variances = torch.cat(means), torch.cat(spreads)
        mean, variances, noise = map(self._cast, (mean, variances, posterior.noise.expand_as(mean)))
        blocks = functools.partial(_independent_outputs, variances)
        return GaussianPrediction(
            mean, variances, noise, blocks, covariance, self.problem.likelihood.labelling
        )

    def _classify(self, posterior: Classification, x: Tensor, draws: int, seed: int) -> Prediction:
        cross, prior = self._cross(x), self.problem.kernel.diagonal(x, self.variances)
        roots = self._cast(square_root(posterior.covariances(cross, prior)))

        def deviations(rows: slice, normals: Tensor) -> Tensor:
            return torch.einsum("sk,rck->src", normals, roots[rows])

        logits = self._cast(cross @ posterior.weights)
        return average_over_outputs(self.problem.likelihood, logits, deviations, draws, seed)

    def _cross(self, x: Tensor) -> Tensor:
        return self.problem.kernel.matrix(x, self.problem.inputs, self.variances)

    def _rows(self, copies: int) -> int:
        return max(1, _VALUES_AT_ONCE // (copies * len(self.problem.inputs)))

    def _cast(self, values: Tensor) -> Tensor:
        return values if self.problem.kernel.trace.dtype == torch.float64 else values.float()


def _independent_outputs(variances: Tensor) -> Iterator[Tensor]:
    for part in variances.split(max(1, _VALUES_AT_ONCE // 8 // variances.shape[1] ** 2)):
        yield part.diag_embed()
