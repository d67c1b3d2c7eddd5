"""NUTS's doubling, as in ``metropolis.nuts``, turned inside out so that it can wait for gradients.

``advance`` takes the gradient that it last asked for, and goes on until it needs another. So it
serves a compiled loss, and also a batch of chains whose gradients come from torch.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import jit
from .leapfrog import Array, CompiledLoss, Field, copy, drift, evaluated, kick, potential

# The rows of ``ends``: the end that is growing, and the other, whose momentum is the tree's NEAR.
POSITION, GRAD, MOMENTUM, OTHER_POSITION, OTHER_GRAD = range(5)
# The rows of a stretch. The first is the whole tree, and the rest are a stack of its next half.
CHOSEN, CHOSEN_GRAD, NEAR, FAR, SUM = range(5)
TALLY = np.dtype(
    [(name, np.int64) for name in ("stage", "leaves", "depth", "top", "steps", "evaluations")]
    + [(name, np.float64) for name in ("direction", "energy", "acceptance", "largest_error")]
    + [("has_moved", np.int64)]
)


class Growth(NamedTuple):
    """A tree's whole state. A stretch's ``numbers`` are its log weight and its chosen loss."""

    ends: Array
    stretches: Array
    numbers: Array
    tally: Array
    #: Of one step's kick, drift, kick, …, and kick.
    lengths: Array
    #: A C function that gives a uniform number, and its argument.
    uniforms: tuple[int, int]
    divergence: float


@jit.inlined
def _uniform(growth: Growth) -> float:
    return jit.call(growth.uniforms[0], (growth.uniforms[1],))


@jit.summing
def _squared_norm(vector: Array) -> float:
    total = 0.0
    for i in range(len(vector)):
        total += np.float64(vector[i]) * vector[i]
    return total


@jit.inner
def _swap(one: Array, other: Array) -> None:
    for i in range(len(one)):
        one[i], other[i] = other[i], one[i]


@jit.summing
def _turns(total: Array, more: Array, first: Array, last: Array) -> bool:
    at_first = at_last = total.dtype.type(0)
    for i in range(len(total)):
        at_first += (total[i] + more[i]) * first[i]
        at_last += (total[i] + more[i]) * last[i]
    return at_first <= 0 or at_last <= 0


@jit.inner
def _join(first: Array, second: Array, takes_second: bool, has_seam: bool) -> bool:
    """Add the second stretch to the first, and say whether the two have turned."""
    has_turned = _turns(first[SUM], second[SUM], first[NEAR], second[FAR]) or (
        has_seam
        and (
            _turns(first[SUM], second[NEAR], first[NEAR], second[NEAR])
            or _turns(second[SUM], first[FAR], first[FAR], second[FAR])
        )
    )
    for i in range(first.shape[1]):
        first[SUM, i] += second[SUM, i]
    copy(second[FAR], first[FAR])
    for row in range(2 * takes_second):
        copy(second[row], first[row])
    return has_turned


@jit.inlined
def _add_leaf(growth: Growth, tally: Any, loss: float, error: float) -> bool:
    """Returns whether the tree has ended."""
    ends, stretches, numbers = growth.ends, growth.stretches, growth.numbers
    tally.steps += 1
    tally.acceptance += math.exp(min(0.0, -error))
    if abs(error) > abs(tally.largest_error) or error > growth.divergence:
        tally.largest_error = error
    if error > growth.divergence:
        return True
    top = tally.top + 1
    for row in range(5):
        copy(ends[min(row, MOMENTUM)], stretches[top, row])
    numbers[top, 0], numbers[top, 1] = -error, loss
    tally.leaves += 1

    size = 1  # Of the stretch on top. It joins the one below while that is as long.
    while tally.leaves % (2 * size) == 0 or size == 1 << tally.depth:
        old, new = numbers[top - 1, 0], numbers[top, 0]
        both = max(old, new) + math.log1p(math.exp(-abs(old - new)))
        # The whole tree favours its new half.
        is_taken = _uniform(growth) < math.exp(min(0.0, new - (old if top == 1 else both)))
        has_turned = _join(stretches[top - 1], stretches[top], is_taken, size > 1)
        numbers[top - 1, 0], numbers[top - 1, 1] = both, numbers[top - 1 + is_taken, 1]
        top, size = top - 1, 2 * size
        if top == 0:
            tally.has_moved |= is_taken
            tally.depth, tally.leaves, tally.top = tally.depth + 1, 0, 0
            return has_turned or tally.depth == len(stretches) - 1
        if has_turned:
            return True
    tally.top = top
    return False


@jit.inlined
def _advance(field: Field, growth: Growth, loss: float) -> bool:
    ends, lengths, tally = growth.ends, growth.lengths, growth.tally[0]
    position, grad, momentum = ends[POSITION], ends[GRAD], ends[MOMENTUM]
    if tally.stage:
        tally.evaluations += 1
        kick(field, position, grad, momentum, tally.direction * lengths[2 * tally.stage])
        if 2 * tally.stage + 1 == len(lengths) or not math.isfinite(loss):
            kinetic = _squared_norm(momentum) / (2 * field.temperature)
            error = potential(field, position, loss) + kinetic - tally.energy
            if _add_leaf(growth, tally, loss, error if math.isfinite(error) else math.inf):
                return True
            tally.stage = 0
    if tally.stage == 0:
        if tally.leaves == 0 and _uniform(growth) < 0.5:
            tree, tally.direction = growth.stretches[0], -tally.direction
            _swap(position, ends[OTHER_POSITION])
            _swap(grad, ends[OTHER_GRAD])
            _swap(tree[NEAR], tree[FAR])
            copy(tree[FAR], momentum)
        kick(field, position, grad, momentum, tally.direction * lengths[0])
    drift(field.root, position, momentum, tally.direction * lengths[2 * tally.stage + 1])
    tally.stage += 1
    return False


@jit.entry
def advance(loss: CompiledLoss, field: Field, growth: Growth, value: float) -> bool:
    """Go on from the ``value`` of the loss at POSITION, and GRAD. Returns whether the tree is done.

    With a compiled loss it runs to the end. With (0, 0) it returns when it needs a gradient.
    """
    while not _advance(field, growth, value):
        if loss[0] == 0:
            return False
        value = evaluated(loss, growth.ends[POSITION], growth.ends[GRAD])
    return True
