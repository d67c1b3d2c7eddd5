"""The likelihood's side of the Gauss-Newton matrix JᵀΛJ: Λ, and the fit to the targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import all_finite
from ..data.targets import IGNORED, class_labels, matched
from ..likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian, Likelihood

KINDS = (Categorical, Bernoulli, Gaussian, HeteroscedasticGaussian)


class OutputHessian(NamedTuple):
    """Λ = diag(diagonal) − probs·probsᵀ at each position. Both are (n, positions, C), in float64.

    Only the softmax has the second term, and its diagonal is ``probs`` too.
    """

    diagonal: Tensor
    probs: Tensor | None
    #: The positions that have a target, (n, positions).
    counted: Tensor

    def root_times(self, vectors: Tensor) -> Tensor:
        """S·v for a root S·Sᵀ = Λ, with vectors (c, n, positions, C).

        Unit vectors give S's columns, and random signs give an unbiased estimate of Λ.
        """
        scaled = self.diagonal.sqrt() * vectors
        if self.probs is None:
            return scaled
        return scaled - self.probs * scaled.sum(-1, keepdim=True)

    def of_output(self, output: int) -> "OutputHessian":
        """One Gaussian output's share."""
        own = torch.arange(self.diagonal.shape[-1], device=self.diagonal.device) == output
        return self._replace(diagonal=self.diagonal * own)


def observe(
    likelihood: Likelihood, output: Tensor, targets: Tensor
) -> tuple[float, Tensor, OutputHessian]:
    """The log-likelihood, each Gaussian output's sum of squared errors, and Λ."""
    output = output.double()
    # Labels are checked only on the CPU. On a GPU a wrong one would end the process's use of it.
    mean_loss = float(likelihood.loss(output.cpu(), targets.cpu()))
    if not all_finite([torch.tensor(mean_loss, dtype=torch.float64)]):
        raise ValueError(
            "The likelihood of the data is NaN or zero: the inputs or targets hold NaN or "
            "infinity, or the model's outputs do. Remove or impute such rows."
        )
    squares = output.new_zeros(0)
    flat = output.reshape(len(output), -1, output.shape[-1])
    counted, probs = torch.ones_like(flat[..., 0], dtype=torch.bool), None

    if isinstance(likelihood, Categorical):
        counted = (class_labels(targets, output) != IGNORED).reshape(counted.shape)
        diagonal = probs = flat.softmax(-1) * counted.unsqueeze(-1)
    elif isinstance(likelihood, Bernoulli):
        labelled = (matched(targets, output.shape) != IGNORED).reshape(flat.shape)
        diagonal, counted = flat.sigmoid() * (-flat).sigmoid() * labelled, labelled.any(-1)
    elif isinstance(likelihood, Gaussian):
        diagonal = likelihood.std.to(flat).pow(-2).expand_as(flat)
        squares = (matched(targets, output.shape).reshape(flat.shape) - flat).square().sum((0, 1))
    else:
        # The Hessian in (mean, log variance) is indefinite, so this is its expectation.
        log_variance = HeteroscedasticGaussian.split(flat)[1]
        diagonal = torch.cat([(-log_variance).exp(), torch.full_like(log_variance, 0.5)], -1)
    hessian = OutputHessian(diagonal, probs, counted)
    return -mean_loss * int(counted.sum()), squares.cpu(), hessian
