"""The symmetric stable distributions, which torch lacks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..checks import as_real
from ..devices import wide_device

_LOWEST_INDEX = 0.25
_KNOTS, _SPACING = 2000, 0.025


class Stable(Distribution):
    """The symmetric stable law about zero: E[exp(i·t·w)] = exp(−|scale·t|^index).

    A sum of H draws is distributed as H^(1/index) times one. Index 1 is the Cauchy distribution.
    The variance is infinite. The density has no closed form, so ``log_prob`` interpolates a table.

    Args:
        index: From 0.25 to below 2. The lower it is, the heavier the tails.
        scale: A number or a tensor.

    Examples:
        >>> tb.Stable(1.0).log_prob(torch.tensor(0.0))  # −log π
        tensor(-1.1447)

    Chambers, Mallows and Stuck (1976), "A method for simulating stable random variables".
    """

    has_rsample = True

    def __init__(
        self, index: float, scale: float | Tensor = 1.0, validate_args: bool | None = None
    ) -> None:
        self.index = as_real("index", index)
        if not _LOWEST_INDEX <= self.index < 2:
            raise ValueError(
                f"index must be at least {_LOWEST_INDEX} and below 2, but is {index}. For 2 use "
                "Normal."
            )
        self.scale = scale if isinstance(scale, Tensor) else torch.tensor(float(scale))
        super().__init__(self.scale.shape, validate_args=validate_args)

    def __repr__(self) -> str:
        return f"Stable(index: {self.index}, scale: {self.scale})"

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"scale": constraints.positive}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.real

    @property
    def mean(self) -> Tensor:
        return torch.full_like(self.scale, 0.0 if self.index > 1 else math.nan)

    @property
    def variance(self) -> Tensor:
        return torch.full_like(self.scale, math.inf)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Stable":
        return Stable(self.index, self.scale.expand(batch_shape), validate_args=False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, index = (*sample_shape, *self.batch_shape), self.index
        uniform = torch.rand(shape, dtype=torch.float64, device=wide_device(self.scale.device))
        angle, exponential = math.pi * (uniform - 0.5), torch.empty_like(uniform).exponential_()
        spread = (((1 - index) * angle).cos() / exponential) ** ((1 - index) / index)
        standard = (index * angle).sin() / angle.cos() ** (1 / index) * spread
        return self.scale * standard.to(self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        position = (value / self.scale / _peak_width(self.index)).abs().asinh()
        inside = position.clamp(max=(_KNOTS - 1) * _SPACING)
        piece = (inside.detach().nan_to_num() / _SPACING).long().clamp(max=_KNOTS - 2)
        offset = inside - piece.to(inside.dtype) * _SPACING
        a, b, c, d = torch.from_numpy(_spline(self.index)).to(position)[:, piece]
        tail = (1 + self.index) * (position - inside)  # Past the table it is a power law.
        return ((a * offset + b) * offset + c) * offset + d - tail - self.scale.log()


def _peak_width(index: float) -> float:
    """√(−p/p″) at zero."""
    return math.exp((math.lgamma(1 / index) - math.lgamma(3 / index)) / 2)


@functools.cache
def _spline(index: float) -> Any:
    """Cubic pieces of log p(w) against asinh(w / peak width), as an array (4, pieces).

    p(w) = Re ∫₀^∞ exp(i·w·t − t^index) dt / π, here along a tilted ray, where it decays quickly.
    """
    from scipy.interpolate import CubicSpline

    knots, width, step = np.arange(_KNOTS) * _SPACING, _peak_width(index), 0.08
    w = width * np.sinh(knots)[:, None]
    t = np.exp(np.arange(-32, 10, step) + 1j * math.pi / 8) / (w + width)
    # The integral of exp(i·w·t) alone is imaginary, and would swamp the tails in rounding.
    decay = np.where(w > 1, np.expm1(-(t**index)), np.exp(-(t**index)))
    density = (np.exp(1j * w * t) * decay * t).real.sum(1) * step / math.pi
    return CubicSpline(knots, np.log(density), bc_type=((1, 0.0), "natural")).c
