"""The keyed noise on the CPU, a tile at a time. ``noise`` defines it."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numba import carray, float32, int32, uint64
from torch import Tensor

from . import jit
from .noise import COSINE, KEY_INCREMENTS, LOW_BITS, MULTIPLIERS, ROUNDS, SINE

TILE = 256
tile_on_stack = jit.allocator(TILE)

# A Chebyshev interpolant in x², like the sine's and the cosine's:
_ARTANH = (4.0, 1.33333631, 0.79949701, 0.59848781)  # 4·artanh(x)/x, for |x| ≤ 3 - 2√2
_SQRT_HALF_BITS = 0x3F3504F3
_Fill = ctypes.CFUNCTYPE(None, *4 * [ctypes.c_int64])
_LOW, _HALF = np.uint64(LOW_BITS), np.uint64(32)


@jit.inlined
def _counter(quad: int, step: Any) -> Any:
    return uint64(quad), uint64(quad) >> _HALF, step, step >> _HALF


@jit.inlined
def _round(c: Any, key_low: Any, key_high: Any) -> Any:
    # Bits above the 32nd hold rubbish, which the vector multiply ignores at no cost.
    first = (c[0] & _LOW) * uint64(MULTIPLIERS[0])
    second = (c[2] & _LOW) * uint64(MULTIPLIERS[1])
    c0, c2 = (second >> _HALF) ^ (c[1] ^ key_low), (first >> _HALF) ^ (c[3] ^ key_high)
    return c0, second, c2, first


@jit.inlined
def _pack(first: Any, second: Any) -> Any:
    return (first & _LOW) | (second << _HALF)


@jit.inlined
def _philox(radius_words: Any, angle_words: Any, key: Any, step: Any, first_quad: int) -> None:
    """Write a tile's random words: each quad's words 0 and 2 as radii, and 1 and 3 as angles."""
    radii = carray(radius_words, TILE // 4, np.uint64)
    angles = carray(angle_words, TILE // 4, np.uint64)
    # Each round waits for the one before, so two counters go side by side to fill the pipeline.
    for i in range(TILE // 8):
        j = i + TILE // 8
        a, b = _counter(first_quad + i, step), _counter(first_quad + j, step)
        key_low, key_high = key, key >> _HALF
        for _ in range(ROUNDS):
            a, b = _round(a, key_low, key_high), _round(b, key_low, key_high)
            key_low += uint64(KEY_INCREMENTS[0])
            key_high += uint64(KEY_INCREMENTS[1])
        radii[i], angles[i] = _pack(a[0], a[2]), _pack(a[1], a[3])
        radii[j], angles[j] = _pack(b[0], b[2]), _pack(b[1], b[3])


@jit.inlined
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    total = float32(coefficients[-1])
    for power in range(len(coefficients) - 2, -1, -1):
        total = total * x + float32(coefficients[power])
    return total


@jit.inlined
def _minus_two_log(u: Any) -> Any:
    """-2·log(u), from u = m·2^e with m in [√½, √2) and log(m) = 2·artanh((m - 1)/(m + 1))."""
    bits = np.float32(u).view(np.int32)
    exponent = int32(bits - _SQRT_HALF_BITS) >> 23
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    x = (float32(1) - mantissa) / (float32(1) + mantissa)
    return x * _polynomial(_ARTANH, x * x) - float32(int32(exponent)) * float32(2 * math.log(2))


@jit.inlined
def fill_tile(normals: Any, key: Any, step: Any, start: int) -> None:
    """As ``noise.keyed_normal``, with polynomials: calls into libm would not vectorise."""
    pairs = TILE // 2
    first, second = tile_on_stack(), tile_on_stack()
    radius_words, angle_words = carray(first, pairs, np.uint32), carray(second, pairs, np.int32)
    _philox(first, second, key, step, start // 4)
    # Short loops overlap their iterations; a single long one would wait on its own results.
    squared_radii = carray(tile_on_stack(), pairs, np.float32)
    for i in range(pairs):
        uniform = (float32(int32(radius_words[i] >> 1)) + float32(0.5)) * float32(2.0**-31)
        squared_radii[i] = _minus_two_log(uniform)
    for i in range(pairs):
        radius = np.sqrt(squared_radii[i])
        angle = float32(int32(angle_words[i] >> 1)) * float32(math.pi * 2.0**-31)
        cosine = _polynomial(COSINE, angle * angle)
        normals[2 * i] = radius * (-cosine if angle_words[i] & 1 else cosine)
        normals[2 * i + 1] = radius * angle * _polynomial(SINE, angle * angle)


def fill(normals_at: int, streams_at: int, count: int, step: int) -> None:
    """Consecutive parts of a vector, each from the start of a stream. See ``streams``."""
    tile = carray(tile_on_stack(), TILE, np.float32)
    vector, own, done = jit.floats(normals_at), jit.words(streams_at), 0
    for stream in range(count):
        key, size = uint64(own[2 * stream]), own[2 * stream + 1]
        for start in range(0, size, TILE):
            fill_tile(tile, key, uint64(step), start)
            for index in range(min(TILE, size - start)):
                vector[done + start + index] = tile[index]
        done += size


def normals(keys: Iterable[int], sizes: list[int], step: int, like: Tensor, scale: float) -> Tensor:
    """As ``keyed_normals``. It compiles in a fraction of the time that the whole update takes."""
    noise, table = like.new_empty(sum(sizes), dtype=torch.float32), streams(keys, sizes)
    _Fill(address_of_fill())(noise.data_ptr(), table.ctypes.data, len(table), step)
    return noise.to(like.dtype).mul_(scale)


def address_of_fill() -> int:
    return jit.address_of(fill, "void(int64, int64, int64, int64)")


def streams(keys: Iterable[int], sizes: list[int]) -> np.ndarray:
    return np.array(list(zip(keys, sizes, strict=True)), np.uint64)
