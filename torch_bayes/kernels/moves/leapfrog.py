"""Kicks, drifts and energies, and a trajectory of them, as in ``metropolis.integrator``."""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import jit

Array = np.ndarray[Any, Any]
CompiledLoss = tuple[int, int]


class Field(NamedTuple):
    """U = N·L + ½·Σ precisions·(θ − mean)², and the metric's root: one row if it is diagonal."""

    root: Array
    precisions: Array
    mean: Array
    num_data: float
    temperature: float


@jit.summing
def dot(one: Array, other: Array) -> Any:
    total = one.dtype.type(0)
    for i in range(len(one)):
        total += one[i] * other[i]
    return total


@jit.inner
def copy(source: Array, place: Array) -> None:
    for i in range(len(source)):
        place[i] = source[i]


@jit.inner
def kick(field: Field, position: Array, grad: Array, momentum: Array, length: float) -> None:
    """momentum ← momentum − length·Sᵀ·∇U."""
    root, precisions, mean, real = field.root, field.precisions, field.mean, position.dtype.type
    count, step = real(field.num_data), real(length)
    if len(root) == 1:
        for i in range(len(position)):
            slope = count * grad[i] + precisions[i] * (position[i] - mean[i])
            momentum[i] -= step * root[0, i] * slope
        return
    for i in range(len(position)):
        push = step * (count * grad[i] + precisions[i] * (position[i] - mean[i]))
        for j in range(i + 1):  # A dense root is a Cholesky factor.
            momentum[j] -= push * root[i, j]


@jit.inner
def drift(root: Array, position: Array, momentum: Array, length: float) -> None:
    step = position.dtype.type(length)
    if len(root) == 1:
        for i in range(len(position)):
            position[i] += step * root[0, i] * momentum[i]
        return
    for i in range(len(position)):
        position[i] += step * dot(root[i], momentum)


@jit.summing
def potential(field: Field, position: Array, loss: float) -> float:
    """U/T, in float64."""
    precisions, mean, total = field.precisions, field.mean, 0.0
    for i in range(len(position)):
        offset = np.float64(position[i] - mean[i])
        total += offset * offset * precisions[i]
    return (field.num_data * loss + total / 2) / field.temperature


@jit.inlined
def evaluated(loss: CompiledLoss, position: Array, grad: Array) -> float:
    return jit.call(loss[0], (loss[1], np.int64(position.ctypes.data), np.int64(grad.ctypes.data)))


@jit.entry
def trajectory(
    loss: CompiledLoss, field: Field, state: Array, lengths: Array, steps: int
) -> tuple[float, int]:
    """Move ``state``: position, gradient and momentum. Returns the loss, and its evaluations.

    ``lengths`` are those of one step's kick, drift, kick, …, and kick.
    """
    position, grad, momentum = state[0], state[1], state[2]
    value, stages = math.nan, len(lengths) // 2
    kick(field, position, grad, momentum, lengths[0])
    for done in range(1, steps * stages + 1):
        stage = (done - 1) % stages
        drift(field.root, position, momentum, lengths[2 * stage + 1])
        value = evaluated(loss, position, grad)
        if not math.isfinite(value):
            return math.inf, done
        is_joint = stage == stages - 1 and done < steps * stages
        kick(field, position, grad, momentum, lengths[2 * stage + 2] + is_joint * lengths[0])
    return value, steps * stages
