"""Checks that every kernel must pass, on whichever device it serves."""

import math

import torch

from support import assert_same_bits
from torch_bayes.kernels import Rule, Update, reference, stream_keys

RULE = Rule(0.3, 0.7, glide=0.2, retain=0.9, average_rate=0.4, average_until=3, eps=0.5)
RULE = RULE._replace(friction_rate=0.35, base_friction=0.45, coldness=1.5)
BOUNDS = [None, (-0.3, 0.2), (0.0, math.inf), (-math.inf, 1.0)]


def assert_adapts_and_reflects_as_reference(kernel, momentum, adapted, bounds, step, device="cpu"):
    """In float64, so that no element is on two sides of a mirror by rounding.

    With momentum, ``adapted`` is True for a thermostat, or names a preconditioner's kind of decay.
    The prior has a mean at even steps.
    """
    rule, results = RULE._replace(scales_decay=float(adapted == "decoupled")), []
    for each in (kernel, reference):
        generator = torch.Generator().manual_seed(0)
        tensors = torch.randn(5, 2, 515, dtype=torch.float64, generator=generator).to(device)
        position, grad, buffer, own, mean = tensors
        own.abs_().clamp_(min=0.5 * isinstance(adapted, str), max=1.5)
        parts = position, grad, buffer if momentum else None, 0.1, rule
        keys = stream_keys(5, range(2), 1, tensors.device)
        state = (
            {"friction" if momentum and adapted is True else "square_average": own}
            if adapted
            else {}
        )
        each.apply(
            [Update(*parts, keys, **state, mean=None if step % 2 else mean, bounds=bounds)], step
        )
        results.append(tensors)
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)  # The normals are float32.


def after_whole_and_shards(kernel, sizes, momentum, device="cpu"):
    def update(tensors, start):
        position, grad, buffer = tensors
        return Update(position, grad, buffer if momentum else None, 0.1, RULE, 7, start=start)

    whole = torch.randn(3, sum(sizes), device=device)
    sharded = whole.clone()
    kernel.apply([update(whole, 0)], 2)
    parts = enumerate(sharded.split(sizes, 1))
    kernel.apply([update(part, sum(sizes[:index])) for index, part in parts], 2)
    return whole, sharded


def assert_converts_as_torch_does(kernel, dtype, device="cpu", stride=1):
    """On every finite 16-bit number, at the ties between them, and on either side of those."""

    def stay(master, rounded, grad):
        kernel.apply([Update(master, grad, None, 0.0, Rule(-1.0, 0.0), 0, rounded)], 1)

    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    every = every[every.isfinite()].sort().values
    numbers, above = every[:-1:stride].clone(), every[1::stride].float()
    stay(master := torch.full_like(above, 0.3), numbers.clone(), torch.zeros_like(numbers))
    assert_same_bits(master, numbers.float().where(numbers != 0.3, 0.3))

    ties = numbers.float() / 2 + above / 2
    for values in (ties, ties.nextafter(above), ties.nextafter(numbers.float())):
        stay(master := values.clone(), rounded := values.to(dtype), torch.zeros_like(numbers))
        assert_same_bits([master, rounded], [values, values.to(dtype)])

    grad = torch.tensor([6e4, -6e4, torch.inf, torch.nan], dtype=dtype, device=device)
    stay(master := grad.float().sign().nan_to_num() * 2**15, rounded := master.to(dtype), grad)
    torch.testing.assert_close(rounded, master.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert rounded[2:].isfinite().tolist() == [False, False]


def assert_master_moves_as_float32(kernel, dtype, momentum, device="cpu"):
    master, grad, buffer = torch.randn(3, 1031, device=device)
    rounded, grad = master.to(dtype), grad.to(dtype)
    plain, plain_buffer = master.clone(), buffer.clone()
    rounded[::7] = plain[::7] = 8.0  # As when the user loads weights.
    buffers = (buffer, plain_buffer) if momentum else (None, None)
    kernel.apply([Update(master, grad, buffers[0], 0.1, RULE, 7, rounded, start=3)], 2)
    kernel.apply([Update(plain, grad.float(), buffers[1], 0.1, RULE, 7, start=3)], 2)
    assert_same_bits([master, buffer, rounded], [plain, plain_buffer, plain.to(dtype)])
