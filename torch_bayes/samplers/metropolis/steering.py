"""MCLMC's warm-up. It looks at the chain only at the ends of a fixed number of blocks.

So a compiled loop can take a whole block at once, and tune to the same bits as ``step`` does.
"""

import bisect
import functools
import itertools
import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .adaptation import accumulate
from .target import Point
from .warmup import Warmup

BUFFERS = ("slope_mean", "slope_spread", "last_seen")
UNTUNED_STEPS = 10.0
"""The decoherence length in steps, until the warm-up has measured the target's width."""

_BLOCKS, _FIRST_STEPS = 200, 20
# As shares of the blocks. Short windows come first: while ε must suit the stiffest weight,
# each shows only a part of how wide the others are. The last stretch tunes ε alone.
_EDGES = (0.1, 0.13, 0.16, 0.2, 0.25, 0.33, 0.47, 0.8)
_MOST_RATIO = 50.0  # An outlier counts as this much.
_ROUNDINGS = 4  # No step can have an energy error below so many roundings of the energy.
_SHARE_OF_A_FALL = 0.05
_LEAST_CORRELATION = 0.3  # Between one block and the next. Less may be chance.
_SETTLED = (1e-3, 10.0)  # The range of the last blocks' mean ratio.
_LAST_BLOCKS = 20


@functools.cache
def _block_ends(warmup: int) -> list[int]:
    """The first steps are each a block, as lr may be far out."""
    even = {math.ceil(block * warmup / _BLOCKS) for block in range(1, _BLOCKS + 1)}
    return sorted(even.union(range(1, min(warmup // 10, _FIRST_STEPS) + 1)))


def block_end(warmup: int, number: int) -> int:
    """The last step of that step's block."""
    return _block_ends(warmup)[bisect.bisect_left(_block_ends(warmup), number)]


@functools.cache
def _edges(warmup: int) -> list[int]:
    """The blocks, counted from 1, between which windows lie. A short warm-up has none."""
    count = len(_block_ends(warmup))
    return [round(share * count) for share in _EDGES] if count >= _BLOCKS // 2 else []


class Steering(NamedTuple):
    """What the warm-up keeps, besides its vectors.

    A step's ratio is its error over the one that is wanted: the squared energy error, or for a
    proposal its chance of rejection.
    """

    #: L/ε.
    decoherence: float = UNTUNED_STEPS
    #: Sums: of this block's ratios, of the last blocks' means of those, and of the squared distance
    #: covered in each of this window's blocks.
    ratios: float = 0.0
    late_ratios: float = 0.0
    jumps: float = 0.0
    #: U/T where the last stretch began, and after the last step.
    energy: float = 0.0
    last_energy: float = 0.0

    def including(self, ratios: Iterable[float]) -> "Steering":
        total = self.ratios
        for ratio in ratios:  # In order, so that the sum is the same however the steps were cut.
            total += min(ratio, _MOST_RATIO)
        return self._replace(ratios=total)

    def including_steps(
        self,
        errors: list[float],
        energies: list[float],
        wanted: float,
        rounding: float,
        share: float,
    ) -> "Steering":
        """``wanted`` is the squared error's target, and ``share`` the warm-up's progress."""
        # Far from the typical set a step may err by a part of its descent, or that would crawl.
        slack = _SHARE_OF_A_FALL if share <= _EDGES[-2] else 0.0
        falls = (max(0.0, a - b) for a, b in itertools.pairwise([self.last_energy, *energies]))
        ratios = (
            error * error / max(wanted, (_ROUNDINGS * rounding * energy) ** 2, (slack * fall) ** 2)
            for error, energy, fall in zip(errors, energies, falls, strict=True)
        )
        return self.including(ratios)._replace(last_energy=energies[-1])

    def after(
        self, number: int, warmup: Warmup, point: Point, step: float
    ) -> tuple["Steering", float]:
        """After that step, which ends a block. The second result is the factor for ε."""
        settings = warmup.settings
        ends, edges = _block_ends(settings["warmup"]), _edges(settings["warmup"])
        block = bisect.bisect_left(ends, number) + 1
        steps = number - (ends[block - 2] if block > 1 else 0)
        begun, ratio = max([edge for edge in edges if edge < block], default=0), self.ratios / steps

        # A running mean of the ratio, which each change of ε sets back to 1. A step's squared error
        # grows as ε⁶, and a whole trajectory's error as ε² or faster.
        weight = 1 / (block - begun) if begun else 1.0 if block <= _FIRST_STEPS else 0.5
        power = 3 if settings["adjusted"] else 6
        factor = min(2.0, max(1 - weight + weight * ratio, 1e-9) ** (-1 / power))
        late = self.late_ratios + (ratio / _LAST_BLOCKS if block > len(ends) - _LAST_BLOCKS else 0)
        state = self._replace(ratios=0.0, late_ratios=late)

        if begun and begun != edges[-1]:
            state = state._including_visit(warmup, point, block - begun)
            if block in edges:
                is_last = block == edges[-1]
                state, change = state._closing(warmup, block - begun, steps, step, is_last)
                state, factor = state._replace(energy=warmup.target.energy(point)), factor * change
        if edges and block == len(ends):
            state._warn_unless_settled(warmup, point)
        return state, factor

    def _including_visit(self, warmup: Warmup, point: Point, count: int) -> "Steering":
        for prefix, value in (("", point.position), ("slope_", warmup.target.slope(point))):
            names = f"{prefix}mean", f"{prefix}spread"
            before = warmup.read(names[0], value), warmup.read(names[1], 0 * value)
            warmup.write(**dict(zip(names, accumulate(count, *before, value), strict=True)))
        jump = point.position - warmup.read("last_seen", point.position)
        warmup.write(last_seen=point.position)
        return self._replace(jumps=self.jumps + _sum(jump.square() / warmup.inverse_mass))

    def _closing(
        self, warmup: Warmup, count: int, steps: int, step: float, is_last: bool
    ) -> tuple["Steering", float]:
        """At a window's end: new scales and L, and the factor that keeps ε as stable as it was."""
        old = new = warmup.inverse_mass
        variance, stiffness = (
            warmup.read(n, old) / (count - 1) for n in ("spread", "slope_spread")
        )
        warmup.forget("mean", "spread", *BUFFERS)
        if warmup.settings["mass"] != "unit":
            # For a Gaussian with independent elements this is exact, however little it has mixed.
            new = (variance / stiffness).sqrt()
            warmup.write(inverse_mass=(new := new.where(new.isfinite() & (new > 0), old)))
        width, stiffnesses = _sum(variance / old), [_sum(own * stiffness) for own in (old, new)]
        if not all(0 < each < math.inf for each in (width, *stiffnesses)):
            return self._replace(jumps=0.0), 1.0
        change = math.sqrt(stiffnesses[0] / stiffnesses[1])
        decoherence = math.sqrt(_sum(variance / new)) / (step * change)

        correlation = 1 - self.jumps / (count - 1) / (2 * width)
        if is_last and _LEAST_CORRELATION < correlation < 1:
            # The steps to an effective draw. Proposals diffuse, so theirs falls as 1/L².
            span = -2 * steps / math.log(correlation)
            is_adjusted = warmup.settings["adjusted"]
            longer = self.decoherence * math.sqrt(0.4 * span) if is_adjusted else 0.4 * span
            decoherence = max(decoherence, longer)
        return self._replace(decoherence=decoherence, jumps=0.0), change

    def _warn_unless_settled(self, warmup: Warmup, point: Point) -> None:
        target = warmup.target
        # Two draws from a Gaussian differ in U/T by about √d.
        if (fall := self.energy - target.energy(point)) > 10 + 8 * math.sqrt(target.dimensions):
            problem = f"the energy still fell by {fall:,.0f} in its last fifth"
            fix = "Lengthen the warm-up, or start from trained weights."
        elif self.late_ratios < _SETTLED[0]:
            problem = "the step was still growing at its end"
            fix = "Lengthen the warm-up, and check that the prior keeps every weight finite."
        elif self.late_ratios > _SETTLED[1]:
            problem = f"the energy error was still {self.late_ratios:.0f} times its target"
            fix = "Lengthen the warm-up. If the loss has jumps or bounds, pass adjusted=True."
        else:
            return
        warnings.warn(
            f"Chain {warmup.record['chain']} needs attention. Its warm-up of "
            f"{warmup.settings['warmup']:,} steps has not settled: {problem}. {fix}",
            stacklevel=2,
        )


def _sum(values: Tensor) -> float:
    return values.sum().item()
