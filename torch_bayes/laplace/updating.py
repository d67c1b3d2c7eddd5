"""Joins two fits, and offers one as a penalty on further training."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..data.fingerprint import Fingerprint
from .evidence import Hyperparameters
from .fitting import Fit
from .structures import Structure


class Anchor:
    """½·(w − w₀)ᵀ·(H + diag(α))·(w − w₀), for a fit's weights w₀."""

    def __init__(self, fit: Fit, hyper: Hyperparameters, prior_factor: float = 1.0) -> None:
        self._centre, scales = fit.weights(), fit.scales(hyper.std)
        dtype = next(iter(self._centre.values())).dtype
        self._alphas = {
            n: (prior_factor * alpha).to(dtype) for n, alpha in hyper.precisions.items()
        }
        self._pieces = [(own.blocks, own.quadratic(scales, dtype)) for own in fit.curvatures]

    def at(self, model: nn.Module) -> Tensor:
        moves = self.moves({name: model.get_parameter(name) for name in self._centre})
        of_prior = sum((self._alphas[name] * move.square()).sum() for name, move in moves.items())
        return (self.of_data(moves) + of_prior) / 2

    def moves(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: weights[name].to(centre) - centre for name, centre in self._centre.items()}

    def of_data(self, moves: Mapping[str, Tensor]) -> Tensor:
        each = (value([block.join(moves) for block in blocks]) for blocks, value in self._pieces)
        return torch.stack([*each]).sum()


def joined_curvatures(earlier: Fit, later: Fit) -> list[Structure]:
    share = later.targets / (earlier.targets + later.targets)
    pairs = zip(earlier.curvatures, later.curvatures, strict=True)
    return [one.joined(other, share) for one, other in pairs]


def joined(earlier: Fit, later: Fit, hyper: Hyperparameters) -> Fit:
    """About the later one's weights."""
    log_likelihood, squares = earlier.log_likelihood, earlier.squares
    if later.network is not earlier.network:
        gain = _gain(earlier, later.weights(), hyper)
        log_likelihood += gain
        if hyper.std is not None and (misfit := float((squares / hyper.std.square()).sum())):
            squares = squares * max(0.0, 1 - 2 * gain / misfit)
    pairs = zip(earlier.fingerprint, later.fingerprint, strict=True)
    return dataclasses.replace(
        later,
        curvatures=joined_curvatures(earlier, later),
        squares=squares + later.squares,
        log_likelihood=log_likelihood + later.log_likelihood,
        targets=earlier.targets + later.targets,
        fingerprint=Fingerprint(*((one + other) % 2**64 for one, other in pairs)),
        counts=earlier.targets_by_output() + later.targets_by_output(),
        prior_mean=earlier.prior_mean,
        some_inputs=earlier.some_inputs,
    )


@torch.no_grad()
def _gain(fit: Fit, weights: Mapping[str, Tensor], hyper: Hyperparameters) -> float:
    """In the data's log-likelihood, to second order. At the mode its slope was α·(w − mean)."""
    anchor, centre = Anchor(fit, hyper), fit.weights()
    moves = anchor.moves(weights)
    slopes = {name: hyper.precisions[name] * (centre[name] - fit.mean_of(name)) for name in moves}
    return float(sum((slopes[n] * moves[n]).sum() for n in moves) - anchor.of_data(moves) / 2)
