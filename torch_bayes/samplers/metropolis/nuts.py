"""The No-U-Turn sampler, with multinomial draws from the trajectory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...checks import as_count
from ..groups import REQUIRED, Group, common_settings
from ..means import PriorMean
from .hmc import HamiltonianSampler, shares_in
from .integrator import Integrator, Shares
from .requests import Asking, Trajectory, Tree
from .target import Point
from .transition import DIVERGENCE, Start, Transition, acceptance_of

_USUAL_STEPS = 100  # A low guess for a network.
_VECTORS_A_DOUBLING = 8


class NUTS(HamiltonianSampler):
    """``HMC`` that finds each trajectory's length for itself.

    It doubles the trajectory, forwards or backwards at random, until for the whole or for a half of
    any doubling the summed momentum ρ has ρᵀ·M⁻¹·p ≤ 0 at an end. The next state is drawn from the
    trajectory with weights exp(−H/T). Memory grows with the depth, not the length.

    Args:
        params, lr, num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain,
            warmup, target_acceptance, mass, integrator: As for ``HMC``.
        max_depth: A trajectory has at most 2^max_depth − 1 steps.

    Examples:
        >>> theta = torch.zeros(10, requires_grad=True)
        >>> sampler = tb.NUTS([theta], 0.1, num_data=1, weight_decay=0, warmup=0)
        >>> def closure():
        ...     loss = theta.square().sum() / 2
        ...     loss.backward()
        ...     return loss
        >>> _ = sampler.step(closure)
        >>> sampler.last_transition.tree_depth in (4, 5, 6)  # Half an orbit takes 31 steps.
        True

    Hoffman and Gelman (2014), "The No-U-Turn sampler"; Betancourt (2017), "A conceptual
    introduction to Hamiltonian Monte Carlo".
    """

    grows_trees = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        num_data: int = REQUIRED,
        weight_decay: float | None = None,
        prior_precision: float | Tensor | None = None,
        prior_mean: PriorMean = None,
        temperature: float = 1.0,
        seed: int | None = None,
        chain: int = 0,
        warmup: int = 1000,
        target_acceptance: float = 0.8,
        mass: str = "diagonal",
        max_depth: int = 10,
        integrator: str | Integrator = "leapfrog",
    ) -> None:
        defaults = common_settings(
            lr, num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain
        )
        defaults |= {"warmup": warmup, "target_acceptance": target_acceptance, "mass": mass}
        super().__init__(params, defaults | {"max_depth": max_depth}, integrator)

    @property
    def evaluations_per_step(self) -> int:
        steps = min(_USUAL_STEPS, 2 ** self.param_groups[0]["max_depth"])
        return steps * super().evaluations_per_step

    def copies_held(self, num_weights: int) -> int:
        doublings = self.param_groups[0]["max_depth"]
        return super().copies_held(num_weights) + _VECTORS_A_DOUBLING * doublings

    def _checked_settings(self, group: Group) -> Group:
        depth = as_count("max_depth", group["max_depth"], least=1)
        return super()._checked_settings(group) | {"max_depth": depth}

    def _transition(self, start: Start, settings: Group) -> Asking[tuple[Point, Transition]]:
        shares, depth = shares_in(settings), settings["max_depth"]
        grown = yield Tree(start, shares, depth)
        return grown or (yield from _Doubling(start, shares).run(depth))


class _Stretch(NamedTuple):
    """A stretch of trajectory, from the momentum at its near end to the state at its far one."""

    near: Tensor
    far: Tensor
    tip: Point
    momentum_sum: Tensor
    chosen: Point
    log_weight: float


class _Doubling:
    def __init__(self, start: Start, shares: Shares) -> None:
        self.shares = shares
        self.start, self.energy = start, start.target.energy(start.point, start.noise)
        self.steps, self.acceptance, self.largest_error = 0, 0.0, 0.0

    def run(self, max_depth: int) -> Asking[tuple[Point, Transition]]:
        _, _, first, step, momentum, uniforms = self.start
        tree, other_tip = _Stretch(momentum, momentum, first, momentum, first, 0.0), first
        direction, depth = 1, 0
        while depth < max_depth:
            if uniforms.random() < 0.5:
                turned = tree._replace(near=tree.far, far=tree.near, tip=other_tip)
                tree, other_tip, direction = turned, tree.tip, -direction
            new = yield from self._grow(tree.tip, tree.far, direction * step, depth)
            if new is None:
                break
            depth += 1
            # Favouring the new half moves further, and leaves the target as it is.
            is_taken = uniforms.random() < acceptance_of(tree.log_weight - new.log_weight)
            tree, has_turned = _joined(tree, new, is_taken)
            if has_turned:
                break
        return tree.chosen, Transition(
            accepted=tree.chosen is not first,
            acceptance=self.acceptance / self.steps,
            energy=self.energy,
            energy_error=self.largest_error,
            diverged=self.largest_error > DIVERGENCE,
            step_size=step,
            tree_depth=depth,
        )

    def _grow(
        self, point: Point, momentum: Tensor, step: float, depth: int
    ) -> Asking[_Stretch | None]:
        """2^depth steps on from a state; None if they diverge or turn back on themselves."""
        if depth == 0:
            target, metric = self.start.target, self.start.metric
            point, momentum = yield Trajectory(
                target, metric, point, momentum, step, 1, self.shares
            )
            error = target.energy(point, momentum) - self.energy
            self.steps, self.acceptance = self.steps + 1, self.acceptance + acceptance_of(error)
            self.largest_error = max(self.largest_error, error, key=abs)
            if error > DIVERGENCE:
                self.largest_error = error
                return None
            return _Stretch(momentum, momentum, point, momentum, point, -error)
        if (first := (yield from self._grow(point, momentum, step, depth - 1))) is None:
            return None
        if (second := (yield from self._grow(first.tip, first.far, step, depth - 1))) is None:
            return None
        share = math.exp(second.log_weight - _log_sum(first.log_weight, second.log_weight))
        tree, has_turned = _joined(first, second, self.start.uniforms.random() < share)
        return None if has_turned else tree


def _joined(first: _Stretch, second: _Stretch, takes_second: bool) -> tuple[_Stretch, bool]:
    total = first.momentum_sum + second.momentum_sum
    has_turned = _turns(total, first.near, second.far)
    # Each half with the first step of the other, as in Stan: a turn can hide at the seam.
    if not has_turned and first.near is not first.far:
        has_turned = _turns(first.momentum_sum + second.near, first.near, second.near) or _turns(
            second.momentum_sum + first.far, first.far, second.far
        )
    chosen, log_weight = (
        (second if takes_second else first).chosen,
        _log_sum(first.log_weight, second.log_weight),
    )
    return _Stretch(first.near, second.far, second.tip, total, chosen, log_weight), has_turned


def _turns(momentum_sum: Tensor, *ends: Tensor) -> bool:
    return any(torch.dot(momentum_sum, end).item() <= 0 for end in ends)


def _log_sum(one: float, other: float) -> float:
    return max(one, other) + math.log1p(math.exp(-abs(one - other)))
