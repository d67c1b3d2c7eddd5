"""The compiled loss and gradient. ``loss.DenseLoss`` lays out the records that they read."""

import math
from typing import Any

import numpy as np
from numba import carray, float32

from .. import jit
from . import products
from .lanes import LANES, Register, Total, Whole, vectorised
from .products import STRIP

TILE = 240
"""The rows that go through all the layers together. It is a multiple of every ``STRIP``."""


def _record(names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names.split()])


# Places are offsets in bytes within a chain's own memory. A weight's gradient lies ``sums`` on
# from the weight, and a value's slope ``slopes`` on from the value. A layer
# with no ``forward`` has plain rows of weights.
LAYER = _record("units inputs stride weights transposed values forward setting")
PENALTY = _record("stage values constants width")
WORK = np.dtype(
    [
        *_record(
            "stopped memory sums slopes size layers depth penalties penalty_count"
            " places sources gathered scattered terms targets parameters parameter_count"
            " table table_rows columns tiles rows"
        ).descr,
        ("per_term", np.float64),
        ("offset", np.float64),
    ]
)


@vectorised
def _fill(line: Whole, source: Whole, width: Whole) -> None:
    value = source.floats().repeated(0)
    with width.loop(LANES) as at:
        line.floats()[at] = value


@vectorised
def _sum(line: Whole, width: Whole) -> Total:
    total = Register(width)
    with width.loop(LANES) as at:
        total.add(line.floats()[at])
    (result := Total(width)).add(total.get())
    return result


@jit.inlined
def _do_tile(work: Any, tile: int, width: int) -> float:
    """Add the tile's gradient to the sums, and return its loss."""
    memory, line, slopes = work.memory, 4 * width, work.slopes
    layers, inputs = carray(jit.pointer(work.layers), work.depth, LAYER), tile
    for index in range(work.depth):
        layer = layers[index]
        weights, values = memory + layer.weights, memory + layer.values
        sizes = layer.units, layer.inputs, layer.stride, width
        if layer.forward:
            setting = memory + layer.setting
            jit.run(layer.forward, (weights, inputs, values, values + slopes, setting, *sizes))
            _fill((values + layer.units * line, memory, width))  # The ones, for the next bias.
        else:
            products.forward_by_rows((weights, inputs, values, *sizes))
        inputs = values

    extra = layers[work.depth - 1].units * line + inputs
    logs, log_sums = memory + work.parameters, jit.floats(memory + work.parameters + work.sums)
    for index in range(work.parameter_count):
        square = jit.floats(memory + 4)
        square[0] = float32(2) * jit.floats(logs)[index]
        _fill((extra + index * line, memory + 4, width))
    known = tile + (layers[0].inputs + 1) * line
    loss = jit.call(work.terms, (inputs, inputs + slopes, known, work.targets, width))
    for index in range(work.parameter_count):
        log_sums[index] += 2 * _sum((extra + index * line + slopes, width))

    for index in range(work.depth - 1, -1, -1):
        layer = layers[index]
        inputs = memory + layers[index - 1].values if index else tile
        sums, own_slopes = memory + layer.weights + work.sums, memory + layer.values + slopes
        operands = sums, inputs, own_slopes, layer.units, layer.stride, width
        if layer.forward:
            products.add_gradient(operands)
        else:
            products.add_gradient_by_rows(operands)
        if index:
            sizes = layer.inputs, layer.units, layer.units, width
            products.backward((memory + layer.transposed, own_slopes, inputs + slopes, *sizes))
    return loss


@jit.inlined
def _width(rows: int) -> int:
    return (min(rows, TILE) + STRIP - 1) // STRIP * STRIP


def evaluate(address: int, position_at: int, grad_at: int) -> float:
    """The mean loss of the rows that are loaded. It is NaN if the work has been stopped."""
    work = carray(jit.pointer(address), 1, WORK)[0]
    position, grad = jit.floats(position_at), jit.floats(grad_at)
    weights, sums = jit.floats(work.memory), jit.floats(work.memory + work.sums)
    places, sources, count = jit.indices(work.places), jit.indices(work.sources), work.sums // 4
    for index in range(work.gathered):
        weights[places[index]] = position[sources[index]]
    for index in range(count):
        sums[index] = 0

    loss = 0.0
    for first in range(0, work.rows, TILE):
        if work.stopped:
            return math.nan
        loss += _do_tile(work, work.tiles + 4 * first * work.columns, _width(work.rows - first))
    loss, per_term = loss * work.per_term, float32(work.per_term)
    for index in range(count):
        sums[index] *= per_term
    for penalty in carray(jit.pointer(work.penalties), work.penalty_count, PENALTY):
        values = work.memory + penalty.values
        own = values, values + work.sums, penalty.constants, 1, penalty.width
        loss += jit.call(penalty.stage, own)

    for index in range(work.size):
        grad[index] = 0
    for index in range(work.scattered):
        grad[sources[index]] += sums[places[index]]
    return loss + work.offset


def load_rows(address: int, rows_at: int) -> None:
    """Turn those rows of the table into tiles. Its last row, which weighs nothing, pads them."""
    work = carray(jit.pointer(address), 1, WORK)[0]
    rows, columns, count = jit.words(rows_at), work.columns, 0.0
    for first in range(0, work.rows, TILE):
        tile, width = jit.floats(work.tiles + 4 * first * columns), _width(work.rows - first)
        for lane in range(width):
            row = rows[first + lane] if first + lane < work.rows else work.table_rows - 1
            cells = jit.floats(work.table + 4 * row * columns)
            for column in range(columns):
                tile[column * width + lane] = cells[column]
            count += cells[columns - 1]
    work.per_term = 1 / count if count > 0 else 1.0
