"""Keyed Gaussian noise in plain torch: the definition that every kernel follows.

Noise is a pure function of (seed, chain, parameter, step, element):

1. ``stream_key`` folds the seed, the chain and the parameter's index into a 64-bit key.
2. Philox4x32-7 maps that key and the counter (element // 4, step) to four 32-bit words.
3. Box-Muller turns words (0, 1) and (2, 3) into the normals of four consecutive elements.

Elements are counted in row-major order over the whole parameter, whatever its memory layout.
The normals are float32 for every parameter type, and lie within ±6.66.

Salmon, Moraes, Dror and Shaw (2011), "Parallel random numbers: as easy as 1, 2, 3".
"""

import functools
import math
from typing import TypeVar

import torch
from torch import Tensor

ROUNDS = 7  # Philox's authors found that seven rounds pass all of TestU01's BigCrush.
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
LOW_BITS = 0xFFFFFFFF
# The fused kernels' Chebyshev interpolants in x², lowest power first, exact to float32 rounding.
SINE = (0.999999996, -0.166666579, 0.00833305017, -0.000198090174, 2.60510763e-06)  # sin(x)/x
COSINE = (0.999999953, -0.499999048, 0.0416635732, -0.00138536295, 2.31524167e-05)  # |x| ≤ π/2

Word = TypeVar("Word", int, Tensor)


def philox(
    counter: tuple[Word, Word, Word, Word], key: Word | int
) -> tuple[Word, Word, Word, Word]:
    """Philox4x32-7 on 32-bit words held in Python integers or int64 tensors."""
    c0, c1, c2, c3 = counter
    key_low, key_high = key & LOW_BITS, (key >> 32) & LOW_BITS
    for _ in range(ROUNDS):
        # An int64 product may wrap to a negative number; its 64 bits are right all the same.
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0 = ((second >> 32) & LOW_BITS) ^ c1 ^ key_low
        c2 = ((first >> 32) & LOW_BITS) ^ c3 ^ key_high
        c1, c3 = second & LOW_BITS, first & LOW_BITS
        key_low = (key_low + KEY_INCREMENTS[0]) & LOW_BITS
        key_high = (key_high + KEY_INCREMENTS[1]) & LOW_BITS
    return c0, c1, c2, c3


@functools.lru_cache(maxsize=1 << 16)
def stream_key(seed: int, chain: int, parameter: int) -> int:
    """The 64-bit key of one parameter's noise in one chain."""
    counter = (parameter & LOW_BITS, parameter >> 32, chain & LOW_BITS, chain >> 32)
    low, high, _, _ = philox(counter, seed)
    return low | high << 32


def stream_keys(seed: int, chains: range, parameter: int, device: torch.device) -> Tensor:
    """The keys of several chains, as the bits of an int64 tensor."""
    keys = [stream_key(seed, chain, parameter) for chain in chains]
    return torch.tensor(keys, dtype=torch.uint64, device="cpu").view(torch.int64).to(device)


def keyed_normal(
    key: int | Tensor,
    step: int | Tensor,
    count: int,
    *,
    start: int = 0,
    device: torch.device | None = None,
) -> Tensor:
    """The standard normals of elements ``start`` to ``start + count`` of a stream at one step.

    Several keys give a row each.
    """
    quads = torch.arange(start // 4, (start + count + 3) // 4, device=device)
    zero = quads.new_zeros(())
    counter = (quads & LOW_BITS, quads >> 32, zero + (step & LOW_BITS), zero + (step >> 32))
    words = philox(counter, key if isinstance(key, int) else key.unsqueeze(1))
    normals = (*_box_muller(*words[:2]), *_box_muller(*words[2:]))
    return torch.stack(normals, dim=-1).flatten(-2).narrow(-1, start % 4, count)


def _box_muller(radius_word: Tensor, angle_word: Tensor) -> tuple[Tensor, Tensor]:
    # 31 bits, because vector units convert only signed integers cheaply. The half keeps log finite.
    uniform = ((radius_word >> 1).float() + 0.5) * 2.0**-31
    radius = (-2 * uniform.log()).sqrt()
    # Bit 0 picks the right or left half of the circle; the rest, read as signed, the angle in it.
    signed = (angle_word ^ 1 << 31) - (1 << 31)
    angle = (signed >> 1).float() * (math.pi * 2.0**-31)
    side = 1 - 2 * (angle_word & 1)
    return radius * angle.cos() * side, radius * angle.sin()
