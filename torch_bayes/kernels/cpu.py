"""The fused CPU kernel: one threaded, vectorised pass that makes the noise and applies the update.

Each thread takes chunks from a shared counter and works through them a tile at a time, with the
tile's noise on its stack. An element's result depends on neither its shard, chunk nor thread.
A tile passes through stages: noise, widening from 16 bits, the pull of a prior's mean, the move,
reflection, and rounding back.
"""

import array
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, float32, int32, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from . import jit, threads
from .cpu_noise import TILE, fill_tile, tile_on_stack
from .update import FRICTION_RANGE, Rule, Update

_CHUNK = 64 * TILE  # Elements that a thread claims at once.
_ELEMENTS_PER_THREAD = 2 * _CHUNK  # With fewer, waking a thread costs more than it saves.

# The threads read a table with one job for each tensor, and a job of size 0 at its end.
_JOB_FIELDS = {
    **dict.fromkeys(("position", "grad", "momentum", "rounded", "average", "friction"), "Q"),
    **dict.fromkeys(("mean", "key", "keys", "step"), "Q"),
    **dict.fromkeys(("chains", "size", "start", "type", "next_chunk", "diverged"), "q"),
    **dict.fromkeys(("decay", *Rule._fields, "low", "high", "period"), "d"),
}
JOB = np.dtype(list(_JOB_FIELDS.items()))
_JOB_BYTES = JOB.itemsize
_NEXT_CHUNK, _DIVERGED = (list(_JOB_FIELDS).index(name) for name in ("next_chunk", "diverged"))
_pack_job = struct.Struct("".join(_JOB_FIELDS.values())).pack
_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # Of the parameter.
_FLOAT64, _BFLOAT16 = _TYPES.index(torch.float64), _TYPES.index(torch.bfloat16)

_wide_tile_on_stack = jit.allocator(2 * TILE)


def apply(updates: Sequence[Update], step: int | torch.Tensor) -> bool:
    """Apply ``updates`` in place; see ``UpdateKernel``."""
    jobs, elements = job_table(updates, step), sum(u.position.numel() for u in updates)
    count = min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD)
    threads.run(address_of_worker(), jobs.buffer_info()[0], count)
    # Autograd cannot see writes through a pointer, and would reuse a stale graph without a word.
    torch.autograd.graph.increment_version([t for update in updates for t in update.written])
    return not any(jobs[_DIVERGED :: len(_JOB_FIELDS)])


def address_of_worker() -> int:
    """A C function that takes a job table's address, and does as many jobs as it can claim."""
    return jit.address_of(_work, "void(uint64)")


def job_table(updates: Sequence[Update], step: int | torch.Tensor) -> "array.array[int]":
    jobs = array.array("q")
    for update in updates:
        position, grad, momentum, decay, rule, key, rounded, start, average, friction, *_ = update
        if size := position.numel():
            addresses = (
                position.data_ptr(),
                grad.data_ptr(),
                0 if momentum is None else momentum.data_ptr(),
                0 if rounded is None else rounded.data_ptr(),
                0 if average is None else average.data_ptr(),
                0 if friction is None else friction.data_ptr(),
                0 if update.mean is None else update.mean.data_ptr(),
            )
            keys = (
                (key, 0, step, 1) if isinstance(key, int) else (0, key.data_ptr(), step, len(key))
            )
            layout = (size // keys[-1], start, _TYPES.index(grad.dtype))
            numbers = (decay, *rule, *update.mirrors)
            jobs.frombytes(_pack_job(*addresses, *keys, *layout, 0, 0, *numbers))
    jobs.frombytes(bytes(_JOB_BYTES))
    return jobs


@intrinsic
def _fetch_and_add(typing_context: Any, address: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        return builder.atomic_rmw("add", counter, arguments[1], "monotonic")

    return types.int64(types.uint64, types.int64), generate


def _prefetcher(*, writing: bool) -> Any:
    @intrinsic
    def prefetch(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            integer, pointer = cgutils.int32_t, cgutils.voidptr_t
            kind = ir.FunctionType(ir.VoidType(), [pointer, integer, integer, integer])
            function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
            hints = integer(int(writing)), integer(3), integer(1)  # Into every cache, as data.
            builder.call(function, [builder.inttoptr(arguments[0], pointer), *hints])

        return types.void(types.uint64), generate

    return prefetch


_prefetch_to_read, _prefetch_to_write = _prefetcher(writing=False), _prefetcher(writing=True)


@jit.inlined
def _widened(half: Any, kind: int) -> Any:
    """A 16-bit float from its bits. LLVM's own conversion needs a library on some processors."""
    if kind == _BFLOAT16:
        return np.int32(half << 16).view(np.float32)
    size = int32(half & 0x7FFF)
    bits = int32((size << 13) + (0x38000000 if size < 0x7C00 else 0x70000000))  # The new bias.
    value = float32(size) * float32(2.0**-24) if size < 0x400 else np.int32(bits).view(np.float32)
    return -value if half & 0x8000 else value


@jit.inlined
def _narrowed(value: Any, kind: int) -> Any:
    """The bits of the nearest 16-bit float, with ties to even."""
    bits = np.float32(value).view(np.int32)
    if kind == _BFLOAT16:
        return np.uint16(int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else -1)
    size = int32(bits & 0x7FFFFFFF)
    normal = min(int32(int32(size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13), int32(0x7C00))
    # Beside a half, float32's last digit is float16's smallest number, so the sum rounds to it.
    tiny = int32(np.float32(abs(value) + float32(0.5)).view(np.int32) - 0x3F000000)
    half = int32((tiny if size < 0x38800000 else normal) | (bits >> 16 & 0x8000))
    return np.uint16(half if value == value else -1)


@jit.inlined
def _tile(address: Any, first: int, size: int, kind: Any) -> Any:
    width = carray(jit.pointer(address), 0, kind).itemsize
    return carray(jit.pointer(address + uint64(first * width)), size, kind)


@jit.inlined
def _pulled(job: Any, first: int, grad: Any, position: Any, real: Any) -> Any:
    """The gradient, with the decay's pull towards the prior's mean."""
    size, decay = len(grad), real(job.decay)
    mean, pulled = _tile(job.mean, first, size, real), carray(_wide_tile_on_stack(), size, real)
    if job.momentum and job.average and job.scales_decay:
        frozen = _tile(job.average, first, size, real)
        for i in range(size):
            pulled[i] = grad[i] + decay * frozen[i] * frozen[i] * (position[i] - mean[i])
    else:
        for i in range(size):
            pulled[i] = grad[i] + decay * (position[i] - mean[i])
    return pulled


@jit.inlined
def _move(job: Any, first: int, grad: Any, normals: Any, real: Any) -> None:
    """Apply the job's ``Rule`` to one tile, in the precision ``real``."""
    size = len(grad)
    position, momentum = (
        _tile(job.position, first, size, real),
        _tile(job.momentum, first, size, real),
    )
    decay, kick, noise, glide = real(job.decay), real(job.kick), real(job.noise), real(job.glide)
    one = real(1)
    if job.mean:
        grad, decay = _pulled(job, first, grad, position, real), real(0)
    # Increments are summed before they meet θ, where a small one would be lost to rounding.
    if job.momentum == 0 and job.average == 0:
        for i in range(size):
            position[i] += noise * normals[i] - kick * (grad[i] + decay * position[i])
    elif job.momentum == 0:
        average, eps = _tile(job.average, first, size, real), real(job.eps)
        if job.step <= job.average_until:
            rate = max(real(job.average_rate), one / real(job.step))
            for i in range(size):
                slope = grad[i] + decay * position[i]
                average[i] = (one - rate) * average[i] + rate * slope * slope
        for i in range(size):
            scale, slope = one / (eps + np.sqrt(average[i])), grad[i] + decay * position[i]
            position[i] += noise * np.sqrt(scale) * normals[i] - kick * scale * slope
    elif job.average:
        frozen, retain = _tile(job.average, first, size, real), real(job.retain)
        scaled, plain = decay * real(job.scales_decay), decay * real(1 - job.scales_decay)
        for i in range(size):
            scale, root = frozen[i] * frozen[i], one / frozen[i]
            kicked = momentum[i] - kick * root * (grad[i] + (plain + scaled * scale) * position[i])
            momentum[i] = refreshed = retain * kicked + noise * normals[i]
            position[i] += glide * root * (kicked + refreshed)
    elif job.friction == 0:
        retain = real(job.retain)
        for i in range(size):
            kicked = momentum[i] - kick * (grad[i] + decay * position[i])
            momentum[i] = refreshed = retain * kicked + noise * normals[i]
            position[i] += glide * (kicked + refreshed)
    else:
        excess = _tile(job.friction, first, size, real)
        base, rate = real(job.base_friction), real(job.friction_rate)
        least = real(FRICTION_RANGE[0]) - base if rate else real(0)
        most = real(FRICTION_RANGE[1]) - base
        coldness, eighth = real(job.coldness), noise * noise / real(8)
        for i in range(size):
            kicked = momentum[i] - kick * (grad[i] + decay * position[i])
            friction = base + excess[i]
            mean = real(2) * kicked / (real(2) + friction)  # Of p before and after the friction.
            momentum[i] = refreshed = real(2) * mean - kicked + noise * normals[i]
            position[i] += glide * (kicked + refreshed)
            heat = coldness * (mean * mean + eighth * (real(4) + friction)) - one
            excess[i] = min(max(excess[i] + rate * heat, least), most)
    diverged = False
    for i in range(size):
        diverged |= position[i] - position[i] != 0
    if diverged:
        job.diverged = 1
    elif job.period:
        _reflect(job, position, momentum, real)


@jit.inlined
def _reflect(job: Any, position: Any, momentum: Any, real: Any) -> None:
    low, high, period = real(job.low), real(job.high), real(job.period)
    for i in range(len(position)):
        past = max(low - position[i], position[i] - high)
        if past > 0:
            left = past - np.floor(past / period) * period
            depth = abs(min(left, period - left))
            position[i] = min(max(low + depth if position[i] < low else high - depth, low), high)
            if job.momentum and 2 * left < period:
                momentum[i] = -momentum[i]


@jit.inlined
def _widen_tile(job: Any, first: int, grad: Any) -> None:
    """Bring the master copy up to date, and fill ``grad`` with the gradient in float32."""
    size = len(grad)
    master, kind = _tile(job.position, first, size, np.float32), job.type
    rounded = _tile(job.rounded, first, size, np.uint16)
    halves = _tile(job.grad, first, size, np.uint16)
    for i in range(size):
        grad[i] = _widened(halves[i], kind)
    for i in range(size):
        is_current = _narrowed(master[i], kind) == rounded[i]
        master[i] = master[i] if is_current else _widened(rounded[i], kind)


@jit.inlined
def _round_tile(job: Any, first: int, size: int) -> None:
    master, kind = _tile(job.position, first, size, np.float32), job.type
    rounded = _tile(job.rounded, first, size, np.uint16)
    for i in range(size):
        rounded[i] = _narrowed(master[i], kind)


@jit.inlined
def _prefetch(job: Any, first: int, size: int) -> None:
    """The forward pass left the weights in every core's cache, and taking them back is slow."""
    width = 8 if job.type == _FLOAT64 else 4
    for offset in range(first * width, (first + size) * width, jit.CACHE_LINE):
        _prefetch_to_write(job.position + uint64(offset))
        _prefetch_to_read(job.grad + uint64(offset // 2 if job.rounded else offset))
        if job.momentum:
            _prefetch_to_write(job.momentum + uint64(offset))
        if job.average:
            _prefetch_to_write(job.average + uint64(offset))
        if job.friction:
            _prefetch_to_write(job.friction + uint64(offset))
        if job.mean:
            _prefetch_to_read(job.mean + uint64(offset))
        if job.rounded:
            _prefetch_to_write(job.rounded + uint64(offset // 2))


@jit.inlined
def _do_chunk(job: Any, chain: int, chunk: int, normals: Any) -> None:
    key = carray(jit.pointer(job.keys), job.chains, np.uint64)[chain] if job.keys else job.key
    widened = tile_on_stack()
    lead = job.start % 4  # Noise comes in fours, and a shard may begin inside one.
    for tile in range(chunk * _CHUNK - lead, min((chunk + 1) * _CHUNK - lead, job.size), TILE):
        begin = max(tile, 0)
        first, size = chain * job.size + begin, min(tile + TILE, job.size) - begin
        if job.noise:
            _prefetch(job, first, size)
            fill_tile(normals, key, job.step, job.start + tile)
        own = normals[begin - tile :]
        if job.type == _FLOAT64:
            _move(job, first, _tile(job.grad, first, size, np.float64), own, np.float64)
            continue
        if job.rounded:
            grad = carray(widened, size, np.float32)
            _widen_tile(job, first, grad)
        else:
            grad = _tile(job.grad, first, size, np.float32)
        _move(job, first, grad, own, np.float32)
        if job.rounded:
            _round_tile(job, first, size)


def _work(address: Any) -> None:
    """One thread's part: claim chunks of each job in turn, until none is left."""
    normals = carray(tile_on_stack(), TILE, np.float32)
    normals[:] = 0
    while True:
        job = carray(jit.pointer(address), 1, JOB)[0]
        if job.size == 0:
            return
        claimed = _fetch_and_add(address + uint64(8 * _NEXT_CHUNK), 1)
        chain, chunk = divmod(claimed, (job.start % 4 + job.size + _CHUNK - 1) // _CHUNK)
        if chain < job.chains:
            _do_chunk(job, chain, chunk, normals)
        else:
            address += uint64(_JOB_BYTES)
