"""The evidence, and MacKay's fixed point for the prior precisions α and the noise β.

MacKay (1992), "A practical Bayesian framework for backpropagation networks".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..progress import Forecast
from .blocks import SLICE
from .fitting import Fit
from .linearisation import Plan
from .prior import Group, Precisions

# log(γ/‖w‖²) falls with log α at a slope between 0 and −1, so whole steps can swing for ever. Two
# thirds of a step leave at most a third of the error.
_DAMPING = 2 / 3
_LARGEST_STEP = math.log(1e3)
_SWITCHED_OFF = 1e-6  # With less γ than this, no larger α could change the evidence.
_UNSEEN = 1e-12  # With less, the data say nothing about a group, or rounding does.


class Evidence(NamedTuple):
    """log evidence = log_likelihood + log_occam_factor.

    Attributes:
        log_likelihood: The fit, log p(data | w).
        log_occam_factor: −½·Σ α·w² − ½·log|A| + ½·Σ log α, for the posterior precision A.
    """

    log_evidence: float
    log_likelihood: float
    log_occam_factor: float


class Tuning(NamedTuple):
    """The outcome of tuning α and β.

    Attributes:
        converged: Whether the last step changed no hyperparameter by more than the tolerance.
        iterations: The steps taken.
        prior_precision, effective_parameters: α and γ of each group that was tuned.
        noise_degrees: N − γ for each noise level that was tuned.
    """

    converged: bool
    iterations: int
    log_evidence: float
    prior_precision: dict[str, float]
    effective_parameters: dict[str, float]
    noise_degrees: list[float]


class Hyperparameters(NamedTuple):
    precisions: Precisions
    std: Tensor | None

    def distance(self, other: "Hyperparameters") -> float:
        """The largest difference between the logarithms of an α or a β."""
        pairs = [(alpha, other.precisions[name]) for name, alpha in self.precisions.items()]
        if self.std is not None and other.std is not None:
            pairs.append((self.std.square(), other.std.square()))
        return max(float((one / two).log().abs().max()) for one, two in pairs)


class Assessment(NamedTuple):
    """The evidence, and γ by parameter and by part of the curvature."""

    evidence: Evidence
    gammas: dict[str, Tensor]
    part_gammas: Tensor


@torch.inference_mode(False)  # It leaves eigenvectors in a cache, which gradients may later pass.
def assess(fit: Fit, hyper: Hyperparameters, groups: Sequence[Group] = ()) -> Assessment:
    by_input = {group.names[0] for group in groups if group.by_input}
    scales, gammas = fit.scales(hyper.std), dict[str, Tensor]()
    log_determinant, part_gammas = scales.new_zeros(()), torch.zeros_like(scales)
    for curvature in fit.curvatures:
        blocks = curvature.blocks
        prior = [block.join(hyper.precisions) for block in blocks]
        account = curvature.account(prior, scales, not by_input.isdisjoint(blocks[0].shapes))
        log_determinant += account.log_determinant
        part_gammas += account.part_gammas
        for block, matrix in zip(blocks, account.gammas, strict=True):
            gammas |= block.split(matrix)
    occam = -(weight_penalty(fit, hyper) + float(log_determinant)) / 2
    log_likelihood = fit.log_likelihood_at(hyper.std)
    evidence = Evidence(log_likelihood + occam, log_likelihood, occam)
    return Assessment(evidence, gammas, part_gammas.cpu())


def tied(hyper: Hyperparameters, groups: Sequence[Group], plan: Plan) -> Hyperparameters:
    """One α for each group, the geometric mean of what its members have."""
    precisions, shapes = dict(hyper.precisions), plan.shapes
    for group in groups:
        logs = {name: precisions[name].log().expand(shapes[name]) for name in group.names}
        count = group.total({name: log.new_ones(()).expand_as(log) for name, log in logs.items()})
        precisions |= dict.fromkeys(group.names, (group.total(logs) / count).exp())
    return Hyperparameters(precisions, hyper.std)


def reestimated(
    fit: Fit, hyper: Hyperparameters, found: Assessment, groups: Sequence[Group], noise: bool
) -> tuple[Hyperparameters, float]:
    """One step towards α = γ/‖w‖² and 1/β = Σ(y − t)²/(N − γ), with its largest change of a log."""
    precisions, std, largest = dict(hyper.precisions), hyper.std, 0.0
    squares = squared_weights(fit, hyper)
    for group in groups:
        alpha, gamma = precisions[group.names[0]], group.total(found.gammas)
        step = _limited((gamma / (alpha * group.total(squares))).log() * _DAMPING)
        step = step.where((gamma > _UNSEEN) & ((gamma > _SWITCHED_OFF) | (step < 0)), 0)
        precisions |= dict.fromkeys(group.names, alpha * step.exp())
        largest = max(largest, float(step.abs().max()))
    if noise and std is not None:
        count, gamma, misfit = _targets_by_part(fit), found.part_gammas, fit.squares / std.square()
        misfit = misfit.sum() if fit.parts == 1 else misfit
        # Factors and diagonals can count more than N parameters on the way. The second form has
        # the same fixed point, β·Σ(y − t)² + γ = N, and is slower but never negative.
        mackay = ((count - gamma) / misfit).log() * _DAMPING
        step = _limited(mackay.where(gamma < count / 2, (count / (misfit + gamma)).log()))
        largest = max(largest, float(step.abs().max()))
        # A perfect fit has no fixed point: the evidence rises without end as the noise falls.
        std = std * (-step.where(misfit > 0, 0) / 2).exp().squeeze(0)
    return Hyperparameters(precisions, std), largest


def tune(
    fit: Fit,
    hyper: Hyperparameters,
    groups: Sequence[Group],
    noise: bool,
    tolerance: float,
    max_iterations: int,
    forecast: Forecast | None = None,
) -> tuple[Hyperparameters, Tuning]:
    """Maximise the evidence at the fitted weights."""
    hyper, converged, iterations = tied(hyper, groups, fit.plan), False, 0
    found = assess(fit, hyper, groups)
    if forecast is not None:  # The first step decomposes what the others reuse.
        forecast.start()
    while not converged and iterations < max_iterations:
        proposal, change = reestimated(fit, hyper, found, groups, noise)
        try:
            found, hyper = assess(fit, proposal, groups), proposal
        except FloatingPointError:  # A perfect fit sends β past what float64 can resolve.
            break
        converged, iterations = change < tolerance, iterations + 1
        if forecast is not None:
            forecast.advance(1)

    alphas, gammas = dict[str, float](), dict[str, float]()
    for group in groups:
        alphas |= group.labelled(hyper.precisions[group.names[0]])
        gammas |= group.labelled(group.total(found.gammas))
    tuned_noise = noise and hyper.std is not None
    degrees = (_targets_by_part(fit) - found.part_gammas).tolist() if tuned_noise else []
    return hyper, Tuning(
        converged, iterations, found.evidence.log_evidence, alphas, gammas, degrees
    )


def squared_weights(fit: Fit, hyper: Hyperparameters) -> dict[str, Tensor]:
    """(w − prior mean)², summed over a matrix's units where α is the same for all of them."""
    squares = {}
    for name, weight in fit.weights().items():
        mean, alpha = fit.mean_of(name), hyper.precisions[name]
        if weight.ndim < 2 or (alpha.ndim == weight.ndim and len(alpha) > 1):
            squares[name] = (weight.double() - mean).square()
            continue
        step = max(1, SLICE // weight[0].numel())
        strips = zip(weight.split(step), mean.expand_as(weight).split(step), strict=True)
        sums = [(own.double() - centre).square_().sum(0) for own, centre in strips]
        squares[name] = torch.stack(sums).sum(0, keepdim=True)
    return squares


def weight_penalty(fit: Fit, hyper: Hyperparameters) -> float:
    """Σ α·(w − prior mean)²."""
    squares = squared_weights(fit, hyper).items()
    return float(sum((hyper.precisions[name] * own).sum() for name, own in squares))


def _targets_by_part(fit: Fit) -> Tensor:
    return fit.targets_by_output().view(fit.parts, -1).sum(1)


def _limited(step: Tensor) -> Tensor:
    return step.clamp(-_LARGEST_STEP, _LARGEST_STEP)
