"""Each activation's value and slope, from its input z and a setting such as the negative slope."""

import functools
import math
from collections.abc import Callable

from . import products, stages
from .lanes import Lanes, Whole

Formula = Callable[[Lanes, Lanes], tuple[Lanes, Lanes | float]]

# tanh(x)/x as a ratio of polynomials in x², fitted to within 10⁻⁸ up to where tanh rounds to 1.
_TANH_TOP = (1.0, 0.1344679484, 0.003574312759, 2.19391148e-05, 1.529244739e-08)
_TANH_BOTTOM = (1.0, 0.4678012415, 0.02617480167, 0.0003415717678, 8.547688944e-07)
_SATURATION = 8.0
# Abramowitz and Stegun's 26.2.17: the normal's tail is its density times this polynomial in
# 1/(1 + 0.2316419·x), to within 10⁻⁷.
_TAIL = (0.0, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _identity(z: Lanes, _: Lanes) -> tuple[Lanes, float]:
    return z, 1.0


def _leaky_relu(z: Lanes, leak: Lanes) -> tuple[Lanes, Lanes]:
    return z * (slope := z.above(0, 1, leak)), slope


def _tanh(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    x = z.at_least(-_SATURATION).at_most(_SATURATION)
    value = x * (square := x * x).polynomial(_TANH_TOP) / square.polynomial(_TANH_BOTTOM)
    return value, square.above(0.999 * _SATURATION**2, 0, 1 - value * value)


def _sigmoid(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    return (value := 1 / (1 + (-z).exp())), value * (1 - value)


def _silu(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    gate, slope = _sigmoid(z, _)
    return z * gate, gate + z * slope


def _gelu(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    density = (-0.5 * z * z).exp() * (2 * math.pi) ** -0.5
    tail = density * (1 / (1 + 0.2316419 * abs(z))).polynomial(_TAIL)
    gate = z.above(0, 1 - tail, tail)
    return z * gate, gate + z * density


def _gelu_tanh(z: Lanes, _: Lanes) -> tuple[Lanes, Lanes]:
    gate, slope = _sigmoid(2 * _GELU_SCALE * z * (1 + _GELU_CUBIC * z * z), _)
    return z * gate, gate + z * slope * (2 * _GELU_SCALE) * (1 + 3 * _GELU_CUBIC * z * z)


def _elu(z: Lanes, alpha: Lanes) -> tuple[Lanes, Lanes]:
    slope = alpha * z.at_most(0).exp()
    return z.at_least(0) + (slope - alpha), z.above(0, 1, slope)


def softplus(z: Lanes, beta: Lanes | float = 1.0) -> tuple[Lanes, Lanes]:
    small = (-abs(scaled := beta * z)).exp()
    return (scaled.at_least(0) + small.log1p()) / beta, scaled.above(0, 1, small) / (1 + small)


_FORMULAS: dict[str, Formula] = {
    formula.__name__.lstrip("_"): formula
    for formula in (
        *(_identity, _leaky_relu, _tanh, _sigmoid),
        *(_silu, _gelu, _gelu_tanh, _elu, softplus),
    )
}


@functools.cache
def address_of(name: str) -> int:
    """Of the forward pass of a layer with this activation."""

    def forward(*numbers: Whole) -> None:
        weights, inputs, values, slopes, setting = (address.floats() for address in numbers[:5])

        def activate(at: Whole, z: Lanes) -> None:
            values[at], slopes[at] = _FORMULAS[name](z, setting.repeated(0))

        products.multiply(weights, inputs, numbers[5:], True, activate)

    return stages.address_of_layer(f"{name}_layer", forward)
