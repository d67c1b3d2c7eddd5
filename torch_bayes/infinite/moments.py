"""What is known of a wide layer's units at two sets of inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]

PARALLEL = 1 - 1e-13
"""A correlation past this is 1 but for rounding, which each layer of steps would magnify."""


class Moments(NamedTuple):
    """Second moments of one unit h, in float64. A convolution's have its positions as further axes.

    Attributes:
        cross: E[h(x)·h(x′)], (n, n′, …).
        first: E[h(x)²], (n, 1, …).
        second: E[h(x′)²], (1, n′, …).
    """

    cross: Tensor
    first: Tensor
    second: Tensor

    def map(self, function: Function) -> "Moments":
        return Moments(*map(function, self))


class Means(NamedTuple):
    """E[h(x)] and E[h(x′)], shaped like their second moments."""

    first: Tensor
    second: Tensor


def std_of(variance: Tensor) -> Tensor:
    """The square root, with a finite gradient at zero."""
    return variance.where(variance > 0, 1).sqrt() * (variance > 0)


def inverse_of(std: Tensor) -> Tensor:
    """1/std, or zero for a unit that is always zero."""
    return std.where(std > 0, torch.inf).reciprocal()


def duplicates_in(moments: Moments) -> Tensor:
    """The pairs for which E[(h(x) − h(x′))²] is zero but for rounding."""
    return moments.cross >= PARALLEL / 2 * (moments.first + moments.second)


def kept_together(duplicates: Tensor, moments: Moments) -> Moments:
    """Makes these pairs exact. Steep units would magnify their rounding at every layer."""
    cross, first, second = moments
    return Moments(torch.where(duplicates, std_of(first) * std_of(second), cross), first, second)


def correlation_of(cross: Tensor, first_std: Tensor, second_std: Tensor) -> Tensor:
    """Clamped to ±``PARALLEL``, where it is stationary and so has no gradient."""
    return (cross * inverse_of(first_std) * inverse_of(second_std)).clamp(-PARALLEL, PARALLEL)
