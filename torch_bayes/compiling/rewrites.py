"""Forms of a few operations that the compiler turns into much faster code for the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TERMS = 13  # Of Lambert's continued fraction for tanh. Fewer would err by more than rounding.
_SATURATION = 8.7  # From here on, tanh rounds to within one step of 1.


def _convergent(terms: int) -> tuple[list[float], list[float]]:
    """tanh(x)/x = 1/(1 + x²/(3 + x²/(5 + …))) as two polynomials in x², highest power first."""
    top, bottom = [0], [1]
    for odd in range(2 * terms - 1, 0, -2):
        shifted, scaled = [0, *top], [odd * each for each in bottom]
        length = max(len(shifted), len(scaled))
        padded = (each + [0] * (length - len(each)) for each in (shifted, scaled))
        top, bottom = bottom, [a + b for a, b in zip(*padded, strict=True)]
    return [c / top[0] for c in reversed(top) if c], [c / top[0] for c in reversed(bottom) if c]


_TOP, _BOTTOM = _convergent(_TERMS)


def _polynomial(coefficients: list[float], x: Tensor) -> Tensor:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def tanh(x: Tensor) -> Tensor:
    """To a few roundings. torch's own takes longer than a small network's matrix products."""
    if not x.is_cpu or x.dtype != torch.float32:
        return NotImplemented
    square = (x * x).where(x * x < _SATURATION**2, _SATURATION**2)
    return (x * _polynomial(_TOP, square) / _polynomial(_BOTTOM, square)).clamp(-1, 1)


def thin_product(left: Tensor, right: Tensor) -> Tensor:
    """A product with a side of length 1, as a sum, which fuses with its neighbours."""
    if not left.is_cpu or left.itemsize < 4 or 1 not in (*left.shape[-2:], right.shape[-1]):
        return NotImplemented
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """Where all chains share one factor, BLAS is quickest if it has nothing to transpose."""
    if (thin := thin_product(left, right)) is not NotImplemented or not left.is_cpu:
        return thin
    if left.stride(0) == 0 and not right.is_contiguous() and right.shape[1] < left.shape[1]:
        return torch.bmm(left, _packed(right))
    if right.stride(0) == 0 and left.stride(1) == 1 and right.shape[2] < left.shape[1]:
        return torch.bmm(_packed(right[0].T).expand(len(left), -1, -1), left.mT).mT.contiguous()
    return NotImplemented


def _packed(tensor: Tensor) -> Tensor:
    """A contiguous copy that the compiler may not leave out."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


_aten = torch.ops.aten
REWRITES: dict[Any, Callable[..., Tensor]] = {
    _aten.tanh.default: tanh,
    _aten.mm.default: thin_product,
    _aten.bmm.default: batched_product,
}
