"""MCLMC's steps, as in ``metropolis.flight``."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32

from .. import isokinetic, jit
from .leapfrog import Array, CompiledLoss, Field, copy, dot, drift, evaluated, kick, potential

_turn = jit.inner(isokinetic.turn)


class Course(NamedTuple):
    #: Of one step's kick, drift, kick, …, and kick.
    lengths: Array
    #: u ← normalise(retain·u + stir·z) before each step.
    retain: float
    stir: float
    #: ``cpu_noise.fill``, its streams, and the number of the first step.
    fill: int
    streams: Array
    number: int
    #: After how many steps to keep the position and the gradient.
    stops: Array
    limit: float


@jit.inner
def _mix(velocity: Array, own: float, other: Array, share: float) -> None:
    for i in range(len(velocity)):
        velocity[i] = float32(own) * velocity[i] + float32(share) * other[i]


@jit.inner
def _kick(field: Field, state: Array, length: float) -> float:
    """Returns ΔK."""
    velocity, force, freedom = state[2], state[3], state.shape[1] - 1
    for i in range(len(force)):
        force[i] = 0
    kick(field, state[0], state[1], force, 1 / field.temperature)
    size = math.sqrt(1.0 * dot(force, force))
    if size == 0:
        return 0.0
    along, kept, change = _turn(length * size / freedom, dot(force, velocity) / size)
    _mix(velocity, kept, force, along / size)
    return freedom * change


@jit.entry
def fly(
    loss: CompiledLoss,
    field: Field,
    course: Course,
    state: Array,
    value: float,
    kept: Array,
    log: Array,
) -> None:
    """``state`` holds the position, gradient and velocity, and four rows to work in.

    ``log`` gets each step's energy error, and the loss and U/T after it.
    """
    position, grad, velocity, noise = state[0], state[1], state[2], state[3]
    lengths, energy, stop = course.lengths, potential(field, position, value), 0
    for step in range(len(log)):
        if course.stir:
            places = np.int64(noise.ctypes.data), np.int64(course.streams.ctypes.data)
            jit.run(course.fill, (*places, len(course.streams), course.number + step))
            _mix(velocity, course.retain, noise, course.stir)
        _mix(velocity, 1 / math.sqrt(dot(velocity, velocity)), position, 0.0)
        for row in range(3):
            copy(state[row], state[4 + row])

        error, after = _kick(field, state, lengths[0]), value
        for stage in range(1, len(lengths), 2):
            drift(field.root, position, velocity, lengths[stage])
            after = evaluated(loss, position, grad)
            if not math.isfinite(after):
                break
            error += _kick(field, state, lengths[stage + 1])
        reached = potential(field, position, after)
        error += reached - energy

        if abs(error) <= course.limit:
            value, energy = after, reached
        else:
            for row in range(3):
                copy(state[4 + row], state[row])
            _mix(velocity, -1.0, position, 0.0)
        log[step, 0] = error if math.isfinite(error) else math.inf
        log[step, 1], log[step, 2] = value, energy
        if step + 1 == course.stops[stop]:
            copy(position, kept[stop, 0])
            copy(grad, kept[stop, 1])
            stop += 1
