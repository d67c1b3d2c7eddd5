"""Splitting integrators: reversible, volume-preserving, and of second order in the step or more."""

import functools
import math
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from .metric import Metric
from .target import Point, Potential

Shares = tuple[float, ...]
"""An integrator as plain numbers: the shares of a step that kick, drift, kick, …, and kick."""

_LAMBDA = 0.1931833275037836
LEAPFROG: Shares = (0.5, 1.0, 0.5)
_NAMED = {"leapfrog": LEAPFROG, "minimal_norm": (_LAMBDA, 0.5, 1 - 2 * _LAMBDA, 0.5, _LAMBDA)}


class Integrator(Protocol):
    """One step of Hamilton's equations, for ``integrator=`` in ``tb.HMC`` and ``tb.NUTS``.

    It is any function that spends the step's length ε on

        kick(h): p ← p − h·∇U,    drift(h): θ ← θ + h·M⁻¹·p

    Both keep volume. The calls must read the same backwards, which makes the step reversible, and
    each kind must add up to ε. A drift costs one gradient. The sampler records the calls when it is
    built, and keeps their shares of ε in its groups, so checkpoints hold them.

    Examples:
        Leapfrog twice, with half of the step each time:

        >>> def halves(kick, drift, step):
        ...     for _ in range(2):
        ...         kick(step / 4), drift(step / 2), kick(step / 4)
        >>> theta = torch.zeros(1, requires_grad=True)
        >>> sampler = tb.HMC([theta], 0.1, num_data=1, weight_decay=1.0, integrator=halves)
        >>> sampler.param_groups[0]["integrator"]
        (0.25, 0.5, 0.5, 0.5, 0.25)
    """

    def __call__(
        self, kick: Callable[[float], None], drift: Callable[[float], None], step: float, /
    ) -> object: ...


def integrate(
    target: Potential,
    metric: Metric,
    point: Point,
    momentum: Tensor,
    step: float,
    count: int = 1,
    shares: Shares = LEAPFROG,
) -> tuple[Point, Tensor]:
    """``count`` steps, with a gradient for each drift. It stops where the loss is not finite."""
    joined, last = _stages(shares)
    momentum = metric.kick(momentum, target.slope(point), step * shares[0])
    for left in reversed(range(count)):
        for drift, kick in joined if left else last:
            point = target.evaluate(metric.drift(point.position, momentum, step * drift))
            if point.grad is None:
                return point, momentum
            momentum = metric.kick(momentum, target.slope(point), step * kick)
    return point, momentum


def gradients_in(shares: Shares) -> int:
    return len(shares) // 2


def shares_of(given: object) -> Shares:
    """Of a name, an ``Integrator``, or the shares themselves, as a checkpoint has them."""
    if isinstance(given, str) and given in _NAMED:
        return _NAMED[given]
    if callable(given):
        shares, doubled = _recorded(given, 1.0), _recorded(given, 2.0)
        if not _are_close(shares, tuple(length / 2 for length in doubled)):
            raise ValueError(
                "The integrator's kicks and drifts must be fixed shares of the step that it is "
                "given, as in kick(step / 2)."
            )
    elif isinstance(given, tuple | list) and len(given) % 2:
        shares = tuple(map(float, given))
    else:
        raise ValueError(
            'integrator must be "leapfrog", "minimal_norm", or a function integrator(kick, drift, '
            f"step), but is {given!r}."
        )
    if not _are_close(totals := (sum(shares[::2]), sum(shares[1::2])), (1.0, 1.0)):
        raise ValueError(
            "The integrator's kicks and its drifts must each add up to the step, but come to "
            f"{totals[0]:.10g} and {totals[1]:.10g} times it."
        )
    if not _are_close(shares, shares[::-1]):
        raise ValueError(
            "The integrator is not reversible, so the draws would be wrong. Its kicks and drifts "
            f"must read the same backwards, but their shares of the step are {shares}."
        )
    return shares


@functools.cache
def _stages(shares: Shares) -> tuple[list[tuple[float, float]], list[tuple[float, float]]]:
    """Each drift and the kick after it, with the next step's first kick added, and without."""
    alone = list(zip(shares[1::2], shares[2::2], strict=True))
    return [*alone[:-1], (shares[-2], shares[-1] + shares[0])], alone


def _recorded(integrator: Integrator, step: float) -> Shares:
    lengths = [0.0]  # Kicks have the even places. Calls of one kind in a row add up.

    def note(parity: int, length: float) -> None:
        if (len(lengths) - 1) % 2 != parity:
            lengths.append(0.0)
        lengths[-1] += float(length)

    integrator(lambda length: note(0, length), lambda length: note(1, length), step)
    note(0, 0.0)
    return tuple(lengths)


def _are_close(one: Shares, other: Shares) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(math.isclose(*p, abs_tol=1e-12) for p in pairs)
