"""The priors' terms, without their constants, as functions of z = (x − centre)/scale.

The last two are priors on eˣ, with the Jacobian: those of a likelihood's positive parameters.
"""

import functools

from . import stages
from .activations import softplus
from .lanes import LANES, Floats, Lanes, Total, Whole


def _normal(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    return 0.5 * z * z, z


def _laplace(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    return abs(z), z.above(0, 1, (-z).above(0, -1, 0))


def _student(z: Lanes, df: Lanes) -> tuple[Lanes, Lanes]:
    return 0.5 * (df + 1) * (z * z / df).log1p(), (df + 1) * z / (df + z * z)


def _gamma(z: Lanes, shape: Lanes) -> tuple[Lanes, Lanes]:
    return (value := z.exp()) - shape * z, value - shape


def _half_cauchy(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    value, slope = softplus(2 * z)
    return value - z, 2 * slope - 1


_FORMULAS = {
    formula.__name__.lstrip("_"): formula
    for formula in (_normal, _laplace, _student, _gamma, _half_cauchy)
}


@functools.cache
def address_of(family: str) -> int:
    def penalise(values: Floats, slopes: Floats, own: Floats, _: Whole, width: Whole) -> Total:
        total = Total(width)
        with width.loop(LANES) as at:
            weight, centre, inverse_scale, shape = (own[line * width + at] for line in range(4))
            value, slope = _FORMULAS[family]((values[at] - centre) * inverse_scale, shape)
            total.add(weight * value)
            slopes[at] = weight * inverse_scale * slope
        return total

    return stages.address_of_terms(f"{family}_penalty", penalise)
