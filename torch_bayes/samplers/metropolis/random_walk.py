"""Random-walk Metropolis, and Metropolis-Hastings with a user's proposal."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..groups import REQUIRED, Group, common_settings
from ..means import PriorMean
from .base import MetropolisSampler
from .requests import Asking, Visit
from .target import Point
from .transition import Start, Transition, acceptance_of, metropolis_test

Proposal = Callable[[list[Tensor], torch.Generator], tuple[Sequence[Tensor], float | Tensor]]


class RandomWalk(MetropolisSampler):
    """Metropolis with no gradients. It proposes θ′ = θ + ε·√T·M^−½·z, and accepts with probability

        min(1, exp((U(θ) − U(θ′))/T)·q(θ | θ′)/q(θ′ | θ))

    Args:
        params, lr, num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain,
            warmup, target_acceptance: As for ``HMC``. The closure need not call ``backward``.
        mass: As for ``HMC``. ``"auto"`` is diagonal for up to ten parameters, and else unit.
        proposal: Replaces the Gaussian step. ``proposal(values, generator)`` takes copies of the
            parameters, and returns new values and log q(θ | θ′) − log q(θ′ | θ). The warm-up then
            adapts nothing.

    Examples:
        A multiplicative step keeps a rate positive, and needs Hastings's correction:

        >>> def scale(values, generator):
        ...     log_factor = torch.randn((), generator=generator)
        ...     return [values[0] * log_factor.exp()], log_factor
        >>> rate = torch.ones((), requires_grad=True)
        >>> sampler = tb.RandomWalk([rate], 1.0, num_data=1, weight_decay=0, proposal=scale)
        >>> for _ in range(20):
        ...     _ = sampler.step(lambda: rate - 2 * rate.log())
        >>> rate.item() > 0
        True

    Hastings (1970), "Monte Carlo sampling methods using Markov chains and their applications".
    """

    uses_gradients = False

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
        target_acceptance: float = 0.234,
        mass: str = "auto",
        proposal: Proposal | None = None,
    ) -> None:
        if not (proposal is None or callable(proposal)):
            raise TypeError("proposal must be a function: proposal(values, generator).")
        defaults = common_settings(
            lr, num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain
        )
        defaults |= {"warmup": warmup, "target_acceptance": target_acceptance, "mass": mass}
        super().__init__(params, defaults)
        self.proposal = proposal  # Not in the groups, where it would spoil checkpoints.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"proposal": self.proposal}

    def _adapts(self) -> bool:
        return self.proposal is None

    def _trial_acceptance(self, start: Start, settings: Group) -> Asking[float]:
        return acceptance_of((yield from self._proposed(start))[1])

    def _transition(self, start: Start, settings: Group) -> Asking[tuple[Point, Transition]]:
        point, error = yield from self._proposed(start)
        result = metropolis_test(start, start.target.energy(start.point), error, math.inf)
        return point if result.accepted else start.point, result

    def _proposed(self, start: Start) -> Asking[tuple[Point, float]]:
        """The proposal, and minus the log of its acceptance ratio."""
        target, metric, point, step, noise, uniforms = start
        if self.proposal is None:
            position, correction = metric.drift(point.position, noise, step), 0.0
        else:
            generator = torch.Generator(target.device).manual_seed(uniforms.getrandbits(63))
            with torch.no_grad():
                result = self.proposal(target.split(point.position.clone()), generator)
            position, correction = _checked_proposal(result, start)
        proposed = yield Visit(target, position)
        return proposed, target.energy(proposed) - target.energy(point) - correction


def _checked_proposal(result: Any, start: Start) -> tuple[Tensor, float]:
    shapes = [param.shape for param in start.target.params]
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], list | tuple)
    if not is_pair or [getattr(value, "shape", None) for value in result[0]] != shapes:
        raise ValueError(
            f"proposal must return (values, log q(θ | θ′) − log q(θ′ | θ)), with a list of "
            f"values of shapes {list(map(tuple, shapes))}. If it is symmetric, the second is 0."
        )
    position, correction = start.target.join(result[0]), float(result[1])
    if (moving := start.target.moving) is not None:
        held = position.where(moving > 0, start.point.position)
        if not correction:
            return held, correction
        if not torch.equal(held, position):
            warnings.warn(
                "proposal moves an embedding's padding row, which cannot be put back, since the "
                "correction may count that move. Make it leave the row as it is.",
                stacklevel=2,
            )
    return position, correction
