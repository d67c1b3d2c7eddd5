"""Steps of SGLD and its kin: a minibatch's gradient, and then the usual fused update."""

from typing import NamedTuple

import numpy as np
from numba import carray

from .. import jit
from ..cpu import JOB
from ..dense.gradient import WORK
from ..update import Rule
from .leapfrog import Array, CompiledLoss, evaluated

_FIRST_COEFFICIENT = JOB.fields[Rule._fields[0]][1]  # type: ignore[index]


class Descent(NamedTuple):
    #: Rows: the position, its gradient, and each element's weight decay and prior mean.
    state: Array
    #: The update's table, whose jobs move parts of that position, and the group of each.
    jobs: Array
    groups: Array
    #: The C functions that do such jobs, and that load a minibatch.
    update: int
    load_rows: int


@jit.entry
def descend(loss: CompiledLoss, own: Descent, number: int, rules: Array, rows: Array) -> None:
    """``rules`` is (step, group, coefficient). ``rows`` is (step, row), or empty for all rows."""
    position, grad, decay, mean = own.state[0], own.state[1], own.state[2], own.state[3]
    work, table = carray(jit.pointer(loss[1]), 1, WORK)[0], np.int64(own.jobs.ctypes.data)
    for step in range(len(rules)):
        if len(rows):
            jit.run(own.load_rows, (loss[1], np.int64(rows[step].ctypes.data)))
        evaluated(loss, position, grad)
        if work.stopped:
            return
        for i in range(len(position)):
            grad[i] += decay[i] * (position[i] - mean[i])
        for index in range(len(own.groups)):
            job, rule = own.jobs[index], rules[step, own.groups[index]]
            job.step, job.next_chunk = number + step, 0
            place = jit.pointer(table + index * own.jobs.itemsize + _FIRST_COEFFICIENT)
            coefficients = carray(place, len(rule), np.float64)
            for i in range(len(rule)):
                coefficients[i] = rule[i]
        jit.run(own.update, (table,))
