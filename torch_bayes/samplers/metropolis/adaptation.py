"""Warm-up as in Stan: a first search for the step length, dual averaging, and windows for the mass.

Hoffman and Gelman (2014), "The No-U-Turn sampler"; Stan's reference manual, "MCMC sampling".
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .requests import Asking

_FIRST_BUFFER, _LAST_BUFFER, _FIRST_WINDOW = 75, 50, 25
_OFFSET, _FORGETTING = 10, 0.75
_MOST_DOUBLINGS = 60
_LOG_RANGE = 40.0  # On a flat target the step would grow until it overflowed.


def search_step(
    acceptance_at: Callable[[float], Asking[float]], step: float, wanted: float
) -> Asking[float]:
    """Double or halve ``step`` until the acceptance of a single step crosses ``wanted``."""
    growing = (yield from acceptance_at(step)) > wanted
    for _ in range(_MOST_DOUBLINGS):
        step *= 2 if growing else 0.5
        if ((yield from acceptance_at(step)) > wanted) != growing:
            break
    return step


class DualAveraging(NamedTuple):
    """Steers log(step) so that the mean acceptance meets a target, and averages what it tries."""

    centre: float
    shrinkage: float
    steps: int = 0
    shortfall: float = 0.0
    averaged: float = 0.0

    @classmethod
    def starting_at(cls, step: float, is_last: bool = False) -> "DualAveraging":
        """Stan's bold swings suit a mass that is still changing.

        In the short last stretch their average would be too small a step, with an acceptance of
        0.95 for a target of 0.8. So that stretch steers gently.
        """
        centre, shrinkage = (step, 0.25) if is_last else (10 * step, 0.05)
        return cls(math.log(centre), shrinkage, averaged=math.log(step))

    @property
    def log_step(self) -> float:
        change = -self.shortfall * math.sqrt(self.steps) / self.shrinkage
        return self.centre + max(-_LOG_RANGE, min(_LOG_RANGE, change))

    def after(self, acceptance: float, target: float) -> "DualAveraging":
        count = self.steps + 1
        shortfall = self.shortfall + (target - acceptance - self.shortfall) / (count + _OFFSET)
        moved = self._replace(steps=count, shortfall=shortfall)
        share = count**-_FORGETTING
        return moved._replace(averaged=share * moved.log_step + (1 - share) * self.averaged)


@functools.cache
def window_edges(warmup: int) -> tuple[int, ...]:
    """A window holds the steps after one edge, up to and with the next. Each is twice the last."""
    if warmup < 20:
        return ()
    first, last, size = _FIRST_BUFFER, _LAST_BUFFER, _FIRST_WINDOW
    if first + size + last > warmup:
        first, last = int(0.15 * warmup), int(0.1 * warmup)
        size = warmup - first - last
    edges = [first]
    while edges[-1] + 3 * size <= warmup - last:
        edges.append(edges[-1] + size)
        size *= 2
    return (*edges, warmup - last)


def accumulate(count: int, mean: Tensor, spread: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """Welford's update with the ``count``-th position. ``spread`` is a vector or a matrix."""
    before = position - mean
    product = before.square() if spread.ndim == 1 else torch.outer(before, before)
    return mean + before / count, spread + product * ((count - 1) / count)


def estimated_inverse_mass(count: int, spread: Tensor, previous: Tensor) -> Tensor:
    """The window's (co)variance, with a little of the previous diagonal so that it is never zero.

    Stan adds a fixed 10⁻³ there, which swamps the variance of a well-determined weight.
    """
    floor = previous if spread.ndim == 1 else previous.diagonal().diag()
    return (count * spread / (count - 1) + 5e-3 * floor) / (count + 5)
