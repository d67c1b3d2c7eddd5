"""E[φ(z)·φ(z′)] for jointly Gaussian z and z′ of mean zero, where it has a closed form.

Williams (1997), "Computing with infinite networks"; Cho and Saul (2009), "Kernel methods for deep
learning".
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .moments import PARALLEL, Moments, correlation_of, duplicates_in, kept_together, std_of

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the covariance and the two variances, which broadcast to it, to E[φ(z)·φ(z′)]."""


def by_rule(rule: Rule, moments: Moments) -> Moments:
    cross, first, second = moments
    squares = rule(first, first, first), rule(second, second, second)
    return kept_together(duplicates_in(moments), Moments(rule(cross, first, second), *squares))


def rectifier(slope: float, moments: Moments) -> Moments:
    """φ(z) = z above zero and slope·z below, which is a·z + b·|z|. The parts are uncorrelated, and

    E[|z|·|z′|] = (2/π)·σ·σ′·(ρ·asin ρ + √(1 − ρ²))
    """
    (cross, first, second), a, b = moments, (1 + slope) / 2, (1 - slope) / 2
    first_std, second_std, weight = std_of(first), std_of(second), b * b * 2 / math.pi
    rho = correlation_of(cross, first_std, second_std)
    # With the covariance itself for σ·σ′·ρ, the two terms' errors from the clamp cancel.
    sines = ((1 - rho) * (1 + rho)).sqrt() * (weight * first_std)
    cross = torch.addcmul(sines * second_std, cross, weight * rho.asin() + a * a)
    return Moments(cross, (a * a + b * b) * first, (a * a + b * b) * second)


def step(cross: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """(2/π)·asin ρ."""
    rho = correlation_of(cross, std_of(first), std_of(second))
    return torch.where(rho.abs() < PARALLEL, 2 / math.pi * rho.asin(), rho.sign())


def erf(cross: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """(2/π)·asin(k / √((½ + σ²)·(½ + σ′²)))."""
    return 2 / math.pi * _arcsine(cross, (0.5 + first).rsqrt(), (0.5 + second).rsqrt())


def tanh(cross: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """tanh is a mixture of erfs over their slope, so this is a quadrature over two slopes.

    Unlike one over z and z′, it costs the same and is as exact at any variance.
    """
    total = torch.zeros_like(cross)
    others = [((blur + second).rsqrt(), weight) for blur, weight in _erfs_in_tanh()]
    for blur, weight in _erfs_in_tanh():
        factor = (blur + first).rsqrt()
        for other, its_weight in others:
            total.add_(_arcsine(cross, factor, other), alpha=2 / math.pi * weight * its_weight)
    return total


def sigmoid(cross: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """sigmoid(z) = (1 + tanh(z/2))/2."""
    return (1 + tanh(cross / 4, first / 4, second / 4)) / 4


def _arcsine(cross: Tensor, first_factor: Tensor, second_factor: Tensor) -> Tensor:
    return (cross * first_factor * second_factor).clamp(-PARALLEL, PARALLEL).asin()


@functools.cache
def _erfs_in_tanh() -> list[tuple[float, float]]:
    """Pairs (1/(2·s²), w) such that Σ w·erf(s·z) is within 3·10⁻⁹ of tanh(z) everywhere."""
    z = torch.linspace(0, 20, 2001, dtype=torch.float64, device="cpu").unsqueeze(1)
    slopes = z.new_tensor([0.3 * (2.2 / 0.3) ** (index / 9) for index in range(10)])
    weights = torch.linalg.lstsq((slopes * z).erf(), z.tanh(), driver="gels").solution
    return list(zip((0.5 / slopes**2).tolist(), weights.flatten().tolist(), strict=True))
