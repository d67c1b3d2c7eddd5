"""The fused CUDA kernel, in Triton: noise and update in one pass, for many tensors in one launch.

A launch's tensors are described in its arguments and not in a table on the device. So a step copies
nothing from the host, and a CUDA graph that captures it holds all that it needs.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import noise
from .update import FRICTION_RANGE, Coefficient, Update

_SLOTS = (1, 8, 32)  # Tensors in a launch. Each of these sizes is compiled when first needed.
_QUADS, _WARPS = 256, 4  # A program updates this many groups of four elements.
_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.int16,  # Converted by hand: the interpreter's casts differ from a GPU's.
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}

_ROUNDS = tl.constexpr(noise.ROUNDS)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, noise.MULTIPLIERS)
_INCREMENT_0, _INCREMENT_1 = map(tl.constexpr, noise.KEY_INCREMENTS)
_SINE, _COSINE = tl.constexpr(noise.SINE), tl.constexpr(noise.COSINE)
_ANGLE_UNIT = tl.constexpr(math.pi * 2.0**-31)
_LEAST_FRICTION, _MOST_FRICTION = map(tl.constexpr, FRICTION_RANGE)
_TAG = tl.constexpr(1 << 62 | 1)


def apply(updates: Sequence[Update], step: int | Tensor) -> bool:
    """Apply ``updates`` in place; see ``UpdateKernel``."""
    alike = defaultdict(list)
    for update in updates:
        if (position := update.position).numel():
            kind = position.device, update.grad.dtype, type(update.key)
            buffers = update.momentum, update.square_average, update.friction, update.mean
            parts = *(buffer is None for buffer in buffers), update.bounds
            alike[*kind, *parts, update.decay, id(update.rule)].append(update)
    for batch in alike.values():
        with torch.cuda.device_of(batch[0].position):
            for start in range(0, len(batch), _SLOTS[-1]):
                _launch(batch[start : start + _SLOTS[-1]], step)
    # Autograd cannot see writes through a pointer, and would reuse a stale graph without a word.
    torch.autograd.graph.increment_version([t for update in updates for t in update.written])
    return True


def _launch(updates: Sequence[Update], step: int | Tensor) -> None:
    jobs, programs = [], 0
    for update in updates:
        position, grad, momentum, _, _, key, rounded, start, *_ = update
        size = position.numel() // update.chains
        tensors = position, grad, momentum, rounded, _adapted(update)
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        key = key if isinstance(key, int) else key.data_ptr()
        job = (programs, size, start, *addresses, key & noise.LOW_BITS, key >> 32)
        jobs.append([_tagged(word) for word in job])
        programs += update.chains * -(-(start % 4 + size) // (4 * _QUADS))
    slots = next(count for count in _SLOTS if count >= len(jobs))
    jobs += [[_tagged(programs)] * len(jobs[0])] * (slots - len(jobs))  # No program reaches these.

    # Most launches have no means, and are spared their arguments.
    means = [update.mean.data_ptr() for update in updates if update.mean is not None]
    means += [0] * (slots - len(means) if means else 1)
    first = updates[0]
    _update[(programs,)](
        *zip(*jobs, strict=True),
        tuple(map(_tagged, means)),
        step,
        *map(_passed, (first.decay, *first.rule, *first.mirrors)),
        REAL=_TYPES[first.position.dtype],
        STORED=_TYPES[first.grad.dtype],
        MOMENTUM=first.momentum is not None,
        ADAPTED=_adapted(first) is not None,
        SCALED=first.square_average is not None,
        CENTRED=first.mean is not None,
        BOUNDED=first.bounds is not None,
        STACKED=isinstance(first.key, Tensor),
        QUADS=_QUADS,
        num_warps=_WARPS,
        enable_fp_fusion=True,  # Triton 3.9 warns that its default will change.
    )


def _adapted(update: Update) -> Tensor | None:
    """No update has both, so they share a slot, which spares each launch 32 arguments."""
    return update.square_average if update.friction is None else update.friction


def _tagged(word: int) -> int:
    """An odd int64. Triton compiles anew for each pattern of widths and factors in a tuple."""
    return word << 1 | _TAG.value


def _passed(coefficient: Coefficient) -> int | Tensor:
    """A number goes as its 64 bits, since Triton would round a float to 32."""
    if isinstance(coefficient, Tensor):
        return coefficient
    return struct.unpack("q", struct.pack("d", coefficient))[0]


@triton.jit
def _pick(words: tl.tuple, slot: tl.tensor) -> tl.tensor:
    word = words[0]
    for other in tl.static_range(1, len(words)):
        word = tl.where(slot == other, words[other], word)
    return (word ^ _TAG) >> 1


@triton.jit
def _coefficient(passed: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    if passed.dtype.is_ptr():
        value = tl.load(passed)
    else:
        value = passed.to(tl.int64).to(tl.float64, bitcast=True)
    return value.to(REAL)


@triton.jit
def _halves(number: tl.tensor) -> tl.tuple:
    number = number.to(tl.uint64)
    return number.to(tl.uint32), (number >> 32).to(tl.uint32)


@triton.jit
def _philox(quads: tl.tensor, step: tl.tensor, key: tl.tensor) -> tl.tuple:
    c0, c1 = _halves(quads)
    c2, c3 = _halves(step)
    key_low, key_high = _halves(key)
    for _ in tl.static_range(_ROUNDS):
        first_low, first_high = _halves(c0.to(tl.uint64) * _MULTIPLIER_0)
        second_low, second_high = _halves(c2.to(tl.uint64) * _MULTIPLIER_1)
        c0, c2 = second_high ^ c1 ^ key_low, first_high ^ c3 ^ key_high
        c1, c3 = second_low, first_low
        key_low = (key_low.to(tl.uint64) + _INCREMENT_0).to(tl.uint32)
        key_high = (key_high.to(tl.uint64) + _INCREMENT_1).to(tl.uint32)
    return c0, c1, c2, c3


@triton.jit
def _quartic(C: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return C[0] + x * (C[1] + x * (C[2] + x * (C[3] + x * C[4])))


@triton.jit
def _box_muller(radius_word: tl.tensor, angle_word: tl.tensor) -> tl.tuple:
    uniform = ((radius_word >> 1).to(tl.float32) + 0.5) * 2.0**-31
    radius = tl.sqrt(-2 * tl.log(uniform))
    angle = (angle_word.to(tl.int32, bitcast=True) >> 1).to(tl.float32) * _ANGLE_UNIT
    cosine, sine = _quartic(_COSINE, angle * angle), angle * _quartic(_SINE, angle * angle)
    return radius * tl.where((angle_word & 1) == 1, -cosine, cosine), radius * sine


@triton.jit
def _normals(quads: tl.tensor, step: tl.tensor, key: tl.tensor) -> tl.tensor:
    """As ``noise.keyed_normal``, for the four elements of each quad."""
    c0, c1, c2, c3 = _philox(quads, step, key)
    z0, z1 = _box_muller(c0, c1)
    z2, z3 = _box_muller(c2, c3)
    return tl.join(tl.join(z0, z2), tl.join(z1, z3)).reshape(4 * quads.shape[0])


@triton.jit
def _widened(stored: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.int16:
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored.to(REAL)


@triton.jit
def _narrowed(value: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    if tl.int16 == STORED:
        bits = value.to(tl.int32, bitcast=True)
        value = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, -1)
    return value.to(STORED)


@triton.jit
def _clamped(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.where(value < least, least, tl.where(value > most, most, value))  # Keeps a NaN.


@triton.jit
def _reflected(theta: tl.tensor, mirrors: tl.tuple) -> tl.tuple:
    """The position, and whether the momentum has turned round."""
    low, high, period = mirrors
    past = tl.maximum(low - theta, theta - high)
    left = past - tl.floor(past / period) * period
    depth = tl.abs(tl.minimum(left, period - left))
    folded = _clamped(tl.where(theta < low, low + depth, high - depth), low, high)
    return tl.where(past > 0, folded, theta), (past > 0) & (2 * left < period)


@triton.jit
def _move(
    addresses: tl.tuple,
    span: tl.tuple,
    stream: tl.tuple,
    coefficients: tl.tuple,
    mirrors: tl.tuple,
    REAL: tl.constexpr,
    STORED: tl.constexpr,
    MOMENTUM: tl.constexpr,
    ADAPTED: tl.constexpr,
    SCALED: tl.constexpr,
    CENTRED: tl.constexpr,
    BOUNDED: tl.constexpr,
    QUADS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Apply the ``Rule`` to the elements in ``span``, counted from the addresses."""
    position = addresses[0].to(tl.pointer_type(REAL))
    grad = addresses[1].to(tl.pointer_type(STORED))
    momentum = addresses[2].to(tl.pointer_type(REAL))
    rounded = addresses[3].to(tl.pointer_type(STORED))
    adapted = addresses[4].to(tl.pointer_type(REAL))
    centre = addresses[5].to(tl.pointer_type(REAL))
    offsets = tl.arange(0, 4 * QUADS)
    if WHOLE:  # Lets the compiler move 16 bytes at a time.
        position, grad = tl.multiple_of(position, 16), tl.multiple_of(grad, 16)
        momentum, rounded = tl.multiple_of(momentum, 16), tl.multiple_of(rounded, 16)
        adapted, centre = tl.multiple_of(adapted, 16), tl.multiple_of(centre, 16)
        inside = offsets < span[1] // 4 * 4
    else:
        inside = (offsets >= span[0]) & (offsets < span[1])

    decay, kick, spread, glide, retain = coefficients[0]
    average_rate, average_until, eps, scales_decay = coefficients[1]
    friction_rate, base_friction, coldness = coefficients[2]
    first_quad, step, key = stream
    theta = tl.load(position + offsets, inside)
    if STORED != REAL:
        given = _widened(tl.load(rounded + offsets, inside), REAL)
        theta = tl.where(_widened(_narrowed(theta, STORED), REAL) == given, theta, given)
    gradient = _widened(tl.load(grad + offsets, inside), REAL)
    offset = theta - tl.load(centre + offsets, inside) if CENTRED else theta
    slope = gradient + decay * offset
    jolt = spread * _normals(first_quad + tl.arange(0, QUADS), step, key).to(REAL)
    if ADAPTED:
        own = tl.load(adapted + offsets, inside, other=1)
    # Increments are summed before they meet θ, where a small one would be lost to rounding.
    if MOMENTUM and SCALED:
        scale = own * own
        root = 1 / own
        slope = gradient + decay * (1 - scales_decay + scales_decay * scale) * offset
        kicked = tl.load(momentum + offsets, inside) - kick * root * slope
        refreshed = retain * kicked + jolt
        theta += glide * root * (kicked + refreshed)
    elif MOMENTUM:
        kicked = tl.load(momentum + offsets, inside) - kick * slope
        if ADAPTED:
            # Of p before and after the friction.
            mean = 2 * kicked / (2 + base_friction + own)
            refreshed = 2 * mean - kicked + jolt
            kinetic = mean * mean + spread * spread * (4 + base_friction + own) / 8
            own += friction_rate * (coldness * kinetic - 1)
            least = tl.where(friction_rate > 0, -base_friction + _LEAST_FRICTION, 0)
            own = _clamped(own, least, -base_friction + _MOST_FRICTION)
            tl.store(adapted + offsets, own, inside)
        else:
            refreshed = retain * kicked + jolt
        theta += glide * (kicked + refreshed)
    elif ADAPTED:
        if step.to(REAL) <= average_until:
            share = tl.maximum(average_rate, 1 / step.to(REAL))
            own = (1 - share) * own + share * slope * slope
            tl.store(adapted + offsets, own, inside)
        scale = 1 / (eps + tl.sqrt(own))
        theta += tl.sqrt(scale) * jolt - kick * scale * slope
    else:
        theta += jolt - kick * slope
    if BOUNDED:
        theta, has_turned = _reflected(theta, mirrors)
        if MOMENTUM:
            refreshed = tl.where(has_turned, -refreshed, refreshed)
    if MOMENTUM:
        tl.store(momentum + offsets, refreshed, inside)
    tl.store(position + offsets, theta, inside)
    if STORED != REAL:
        tl.store(rounded + offsets, _narrowed(theta, STORED), inside)


_NUMBERS = (
    "step decay kick spread glide retain average_rate average_until eps scales_decay friction_rate "
    "base_friction coldness low high period"
)


@triton.jit(do_not_specialize=_NUMBERS.split())
def _update(
    first_programs: tl.tuple,
    sizes: tl.tuple,
    starts: tl.tuple,
    positions: tl.tuple,
    grads: tl.tuple,
    momenta: tl.tuple,
    roundeds: tl.tuple,
    adapteds: tl.tuple,
    key_lows: tl.tuple,
    key_highs: tl.tuple,
    means: tl.tuple,
    step: tl.tensor,
    decay: tl.tensor,
    kick: tl.tensor,
    spread: tl.tensor,
    glide: tl.tensor,
    retain: tl.tensor,
    average_rate: tl.tensor,
    average_until: tl.tensor,
    eps: tl.tensor,
    scales_decay: tl.tensor,
    friction_rate: tl.tensor,
    base_friction: tl.tensor,
    coldness: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    period: tl.tensor,
    REAL: tl.constexpr,
    STORED: tl.constexpr,
    MOMENTUM: tl.constexpr,
    ADAPTED: tl.constexpr,
    SCALED: tl.constexpr,
    CENTRED: tl.constexpr,
    BOUNDED: tl.constexpr,
    STACKED: tl.constexpr,
    QUADS: tl.constexpr,
) -> None:
    """Each program finds its tensor, its chain and its stretch of that chain's elements."""
    program, slot = tl.program_id(0), 0
    for other in tl.static_range(1, len(first_programs)):
        slot += (program >= (first_programs[other] >> 1).to(tl.int32)).to(tl.int32)
    program -= _pick(first_programs, slot).to(tl.int32)
    size, start = _pick(sizes, slot), _pick(starts, slot)
    lead = start % 4  # Noise comes in fours, and a shard may begin inside one.
    key = _pick(key_lows, slot) | _pick(key_highs, slot) << 32
    skipped = 0
    if STACKED:
        programs_a_chain = ((lead + size + 4 * QUADS - 1) // (4 * QUADS)).to(tl.int32)
        chain, program = program // programs_a_chain, program % programs_a_chain
        key, skipped = tl.load(key.to(tl.pointer_type(tl.int64)) + chain), chain * size
    if step.dtype.is_ptr():
        step = tl.load(step)

    first = program.to(tl.int64) * (4 * QUADS) - lead
    span = tl.maximum(-first, 0).to(tl.int32), tl.minimum(size - first, 4 * QUADS).to(tl.int32)
    wide = (skipped + first) * (REAL.primitive_bitwidth // 8)
    stored = (skipped + first) * (STORED.primitive_bitwidth // 8)
    position, grad = _pick(positions, slot) + wide, _pick(grads, slot) + stored
    momentum = _pick(momenta, slot) + wide if MOMENTUM else position
    rounded = _pick(roundeds, slot) + stored if STORED != REAL else position
    adapted = _pick(adapteds, slot) + wide if ADAPTED else position
    centre = _pick(means, slot) + wide if CENTRED else position
    addresses = position, grad, momentum, rounded, adapted, centre
    stream = (start + first) // 4, step, key
    motion = (
        _coefficient(decay, REAL),
        _coefficient(kick, REAL),
        _coefficient(spread, REAL),
        _coefficient(glide, REAL),
        _coefficient(retain, REAL),
    )
    preconditioner = (
        _coefficient(average_rate, REAL),
        _coefficient(average_until, REAL),
        _coefficient(eps, REAL),
        _coefficient(scales_decay, REAL),
    )
    thermostat = (
        _coefficient(friction_rate, REAL),
        _coefficient(base_friction, REAL),
        _coefficient(coldness, REAL),
    )
    coefficients = motion, preconditioner, thermostat
    mirrors = _coefficient(low, REAL), _coefficient(high, REAL), _coefficient(period, REAL)
    is_aligned = (position | grad | momentum | rounded | adapted | centre) % 16 == 0
    if is_aligned & (span[0] == 0) & (span[1] % 4 == 0):
        _move(
            addresses,
            span,
            stream,
            coefficients,
            mirrors,
            REAL,
            STORED,
            MOMENTUM,
            ADAPTED,
            SCALED,
            CENTRED,
            BOUNDED,
            QUADS,
            True,
        )
    else:
        _move(
            addresses,
            span,
            stream,
            coefficients,
            mirrors,
            REAL,
            STORED,
            MOMENTUM,
            ADAPTED,
            SCALED,
            CENTRED,
            BOUNDED,
            QUADS,
            False,
        )
