"""A layer's three matrix products, on tiles that hold a line of ``width`` rows for each unit.

Weights lie in panels of four outputs, (panel, input, output), with room for ``stride`` inputs. The
bias is the weight of one more input, which is a line of ones. Each product keeps twelve vectors of
sums, which with its operands fill the sixteen registers of AVX2. A last layer of one or two outputs
would leave most of a panel empty, so it has plain rows of weights, and products of its own.
"""

import itertools
from collections.abc import Callable

from .lanes import LANES, Floats, Lanes, Register, Whole, vectorised

PANEL, SIDE = 4, 3
STRIP = SIDE * LANES
"""A tile's width is a multiple of this."""
ROW_BLOCK = 2 * PANEL
"""The stride of plain rows is a multiple of this."""

_BLOCK = list(itertools.product(range(PANEL), range(SIDE)))


def multiply(
    weights: Floats,
    inputs: Floats,
    sizes: tuple[Whole, ...],
    has_bias: bool,
    put: Callable[[Whole, Lanes], None],
) -> None:
    """Hands each vector of weights·inputs to ``put``, with its place in a tile."""
    units, depth, stride, width = sizes
    with width.loop(STRIP) as row, units.loop(PANEL) as first:
        panel = weights + first * stride
        starts = [panel.repeated(depth * PANEL + u) if has_bias else 0.0 for u in range(PANEL)]
        sums = {(unit, side): Register(width, starts[unit]) for unit, side in _BLOCK}
        with depth.loop() as index:
            values = [inputs[index * width + row + side * LANES] for side in range(SIDE)]
            for unit in range(PANEL):
                weight = panel.repeated(index * PANEL + unit)
                for side in range(SIDE):
                    sums[unit, side].add(weight * values[side])
        for unit, side in _BLOCK:
            put((first + unit) * width + row + side * LANES, sums[unit, side].get())


@vectorised
def backward(*numbers: Whole) -> None:
    """earlier ← earlier · (transposed weights · slopes)."""
    weights, slopes, earlier = (address.floats() for address in numbers[:3])

    def scale(at: Whole, total: Lanes) -> None:
        earlier[at] = earlier[at] * total

    multiply(weights, slopes, numbers[3:], False, scale)


@vectorised
def add_gradient(*numbers: Whole) -> None:
    """sums ← sums + slopes·inputsᵀ, laid out like the weights. ``stride`` is a multiple of 3."""
    sums, inputs, slopes = (address.floats() for address in numbers[:3])
    units, stride, width = numbers[3:]
    with units.loop(PANEL) as first, stride.loop(SIDE) as index:
        own = {place: Register(width) for place in _BLOCK}
        with width.loop(LANES) as row:
            values = [inputs[(index + side) * width + row] for side in range(SIDE)]
            for unit in range(PANEL):
                slope = slopes[(first + unit) * width + row]
                for side in range(SIDE):
                    own[unit, side].add(slope * values[side])
        for side in range(SIDE):
            place = sums + (first * stride + (index + side) * PANEL)
            place.add_totals([own[unit, side].get() for unit in range(PANEL)])


@vectorised
def forward_by_rows(*numbers: Whole) -> None:
    """Two inputs at a time, so that no sum waits for itself. The ones may be the last of them."""
    weights, inputs, outputs = (address.floats() for address in numbers[:3])
    units, depth, stride, width = numbers[3:]
    with width.loop(STRIP) as row, units.loop() as unit:
        own = weights + unit * stride
        # With an odd depth, the loop comes to the bias.
        bias = own.repeated(depth) * depth.is_even()
        sums = [[Register(width, start) for _ in range(SIDE)] for start in (bias, 0.0)]
        with depth.loop(2) as index:
            for half, side in itertools.product(range(2), range(SIDE)):
                line = inputs + (index + half) * width
                sums[half][side].add(own.repeated(index + half) * line[row + side * LANES])
        for side in range(SIDE):
            outputs[unit * width + row + side * LANES] = sums[0][side].get() + sums[1][side].get()


@vectorised
def add_gradient_by_rows(*numbers: Whole) -> None:
    sums, inputs, slopes = (address.floats() for address in numbers[:3])
    units, stride, width = numbers[3:]
    with units.loop() as unit, stride.loop(ROW_BLOCK) as index:
        own = [Register(width) for _ in range(ROW_BLOCK)]
        with width.loop(LANES) as row:
            slope = slopes[unit * width + row]
            for side, total in enumerate(own):
                total.add(slope * inputs[(index + side) * width + row])
        for start in range(0, ROW_BLOCK, PANEL):
            place = sums + (unit * stride + index + start)
            place.add_totals([total.get() for total in own[start : start + PANEL]])
