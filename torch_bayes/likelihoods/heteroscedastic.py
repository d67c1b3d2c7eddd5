"""Gaussian noise whose level the network predicts."""

import math
from typing import Any

import torch
from torch import Tensor

from ..data.targets import Observed, Target, observed
from ..prediction import GaussianMixture, Prediction
from .base import Likelihood, RowTerms, positions_of, precise
from .hessians import OutputHessian, diagonal_hessian

_LOG_TWO_PI = math.log(2 * math.pi)


class HeteroscedasticGaussian(Likelihood):
    """Real targets whose noise the network predicts: D means m, and then D log variances s.

        loss = Σ_d ½·(s_d + exp(−s_d)·(y_d − m_d)² + log 2π)

    Args:
        ignore_nan: Whether a target of NaN is missing.

    Examples:
        >>> prediction = tb.HeteroscedasticGaussian().predictive(torch.tensor([[3.0, 0.0]]))
        >>> prediction.mean, prediction.variance
        (tensor([[3.]]), tensor([[1.]]))

    Nix and Weigend (1994), "Estimating the mean and variance of the target probability
    distribution".
    """

    is_discrete, outputs_per_target = False, 2

    def stored_settings(self) -> dict[str, Any]:
        return {}

    def loss(self, output: Tensor, target: Target) -> Tensor:
        return gaussian_loss(*self.split(output), observed(target, self.ignore_nan))

    def predictive(self, output: Tensor) -> Prediction:
        mean, log_variance = self.split(output)
        return one_gaussian(mean, log_variance.exp(), self)

    def curvature(self, output: Tensor, target: Target) -> OutputHessian:
        """The Hessian in (mean, log variance) is indefinite, so this is its expectation."""
        log_variance = self.split(output)[1]
        diagonal = torch.cat([(-log_variance).exp(), torch.full_like(log_variance, 0.5)], -1)
        own = observed(target, self.ignore_nan).shaped(log_variance.shape, output.device)
        return diagonal_hessian(diagonal, own.mask)

    def noise_under(self, output: Tensor, variances: Tensor) -> Tensor:
        """The mean of a log-normal."""
        return (self.split(output)[1] + self.split(variances)[1] / 2).exp()

    def row_terms(self, output: Tensor, target: Target) -> RowTerms:
        own = observed(target, self.ignore_nan).shaped(self.split(output)[0].shape, output.device)
        return RowTerms.of("gaussian", own, torch.zeros_like(own.y))

    def for_student(self) -> Likelihood:
        # Not a subclass, whose predictive would differ from what cross_entropy trains.
        return HeteroscedasticGaussian(ignore_nan=self.ignore_nan)

    def cross_entropy(self, teacher: Prediction, output: Tensor) -> Tensor:
        """½·(s + exp(−s)·((mean − m)² + variance)), with the teacher's mean and variance."""
        mean, variance = teacher.mean.to(output.device), teacher.variance.to(output.device)
        if output.shape != (expected := (*mean.shape[:-1], 2 * mean.shape[-1])):
            raise ValueError(
                f"The student's output has shape {tuple(output.shape)}, but needs {expected}: for "
                "regression, the teacher's D means and then D log variances. For D epistemic "
                "shares after those, pass epistemic=True."
            )
        own_mean, log_variance = self.split(output)
        squared_error = (mean - own_mean).square() + variance
        return 0.5 * (log_variance + (-log_variance).exp() * squared_error).sum(-1).mean()

    @staticmethod
    def split(output: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the log variances."""
        return halves(output, "D means and then D log variances")


def halves(output: Tensor, meaning: str) -> tuple[Tensor, Tensor]:
    if output.ndim < 2 or output.shape[-1] % 2:
        raise ValueError(
            f"The output must hold {meaning} on its last axis, but has shape "
            f"{tuple(output.shape)}. Give the network two outputs for each target."
        )
    first, second = precise(output).chunk(2, -1)
    return first, second


def gaussian_loss(mean: Tensor, log_variance: Tensor, own: Observed) -> Tensor:
    own = own.shaped(mean.shape, mean.device)
    terms = (own.filled(0) - mean).square() * (-log_variance).exp() + log_variance + _LOG_TWO_PI
    if own.mask is None:
        return 0.5 * terms.sum(-1).mean()
    return 0.5 * own.only_known(terms).sum() / positions_of(own, mean.ndim).sum().clamp(min=1)


def one_gaussian(mean: Tensor, variance: Tensor, likelihood: Likelihood) -> Prediction:
    return GaussianMixture(
        mean[None], variance[None], mean.new_ones(1), False, likelihood.labelling
    )
