"""The likelihood's side of the Gauss-Newton matrix JᵀΛJ: Λ, and the fit to the targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import all_finite
from ..data.targets import Target
from ..likelihoods import Likelihood
from ..likelihoods.fisher import hessian_of
from ..likelihoods.hessians import OutputHessian


class Observation(NamedTuple):
    """What a batch says at its outputs."""

    log_likelihood: float
    #: What the loss divides by.
    terms: float
    #: Under Gaussian noise, each output's sum of squared errors, and its number of targets.
    squares: Tensor
    counts: Tensor
    hessian: OutputHessian


def observe(likelihood: Likelihood, output: Tensor, targets: Target) -> Observation:
    output = output.detach().double()
    # On a GPU a wrong label would otherwise end the process's use of it.
    if not output.is_cpu:
        likelihood.check_targets(output, targets)
    mean_loss = float(likelihood.loss(output, targets))
    if not all_finite([torch.tensor(mean_loss, dtype=torch.float64)]):
        raise ValueError(
            "The likelihood of the data is NaN or zero: the inputs or targets hold NaN or "
            "infinity, or the model's outputs do. Remove or impute such rows."
        )
    squares = counts = output.new_zeros(0)
    if likelihood.offers("residuals"):
        errors = likelihood.residuals(output, targets)
        squares = errors.y.flatten(0, -2).square().sum(0)
        counts = errors.only_known(torch.ones_like(errors.y)).flatten(0, -2).sum(0)
    terms = likelihood.count_terms(targets, output.ndim).sum().item()
    hessian = hessian_of(likelihood, output, targets)
    return Observation(-mean_loss * terms, terms, squares.cpu(), counts.cpu(), hessian)
