"""The update in plain torch: it serves every device, and is the oracle for the fused kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .noise import keyed_normal
from .update import FRICTION_RANGE, Coefficient, Rule, Update

# Philox takes about 40 bytes of temporaries an element, so large tensors go in slices.
_SLICE = 1 << 22

Normals = Callable[..., Tensor]
"""Gives what ``keyed_normal`` does."""


@torch.no_grad()
def apply(updates: Sequence[Update], step: int | Tensor, normals: Normals = keyed_normal) -> bool:
    """Apply ``updates`` in place; see ``UpdateKernel``."""
    for update in updates:
        width = max(1, _SLICE // update.chains)
        for start in range(0, update.position.numel() // update.chains, width):
            _apply_to_slice(update, step, slice(start, start + width), normals)
    return all(u.position.isfinite().all() for u in updates if u.position.is_cpu)


def follow(master: Tensor, rounded: Tensor) -> Tensor:
    """Bring a master copy up to date, wherever its 16-bit parameter has been set since."""
    # In place, because a CUDA graph goes on using the tensor that it captured.
    return torch.where(master.to(rounded.dtype) == rounded, master, rounded.float(), out=master)


def _apply_to_slice(update: Update, step: int | Tensor, part: slice, normals: Normals) -> None:
    def sliced(tensor: Tensor) -> Tensor:
        return tensor.view(update.chains, -1)[:, part]

    rule, position = update.rule, sliced(update.position)
    if update.rounded is not None:
        follow(position, sliced(update.rounded))
    offset = position if update.mean is None else position - sliced(update.mean)
    slope = sliced(update.grad).to(position).add(offset, alpha=update.decay)
    noise = position.new_zeros(())
    if isinstance(rule.noise, Tensor) or rule.noise:
        count, start = position.shape[1], update.start + part.start
        noise = normals(update.key, step, count, start=start, device=position.device)

    buffers = update.momentum, update.square_average, update.friction
    momentum, average, excess = (t if t is None else sliced(t) for t in buffers)
    if momentum is None:
        if average is not None:
            scale = _preconditioner(average, slope, rule, step)
            slope, noise = slope.mul_(scale), noise * scale.sqrt()
        position.add_(_add_scaled(slope.mul_(-rule.kick), noise, rule.noise))
    elif average is not None:
        root, scale = 1 / average, average.square()
        decay = update.decay * (1 - rule.scales_decay + rule.scales_decay * scale)
        slope = sliced(update.grad).to(position).addcmul(decay, offset)
        kicked = slope.mul_(root).mul_(-rule.kick).add_(momentum)
        _add_scaled(momentum.copy_(kicked).mul_(rule.retain), noise, rule.noise)
        _add_scaled(position, kicked.add_(momentum).mul_(root), rule.glide)
    else:
        kicked = slope.mul_(-rule.kick).add_(momentum)
        retain = rule.retain if excess is None else 4 / (2 + rule.base_friction + excess) - 1
        _add_scaled(momentum.copy_(kicked).mul_(retain), noise, rule.noise)
        if excess is not None:
            _adapt_friction(excess, kicked, rule)
        _add_scaled(position, kicked.add_(momentum), rule.glide)
    if update.bounds is not None:
        _reflect(position, momentum, *update.mirrors)
    if update.rounded is not None:
        sliced(update.rounded).copy_(position)


def _preconditioner(average: Tensor, slope: Tensor, rule: Rule, step: int | Tensor) -> Tensor:
    count = average.new_zeros(()) + step
    rate = (1 / count).clamp(min=rule.average_rate)
    # At the first step the rate is 1, and in this form the old value leaves no rounding behind.
    adapted = (1 - rate) * average + rate * slope.square()
    torch.where(count <= rule.average_until, adapted, average, out=average)
    return 1 / (rule.eps + average.sqrt())


def _adapt_friction(excess: Tensor, kicked: Tensor, rule: Rule) -> None:
    friction = rule.base_friction + excess
    kinetic = (2 * kicked / (2 + friction)).square() + rule.noise**2 * (4 + friction) / 8
    excess.add_(rule.friction_rate * (rule.coldness * kinetic - 1))
    excess.clamp_(min=(FRICTION_RANGE[0] - rule.base_friction) * (rule.friction_rate > 0)).clamp_(
        max=FRICTION_RANGE[1] - rule.base_friction
    )


def _reflect(
    position: Tensor, momentum: Tensor | None, low: float, high: float, period: float
) -> None:
    is_below, past = position < low, torch.maximum(low - position, position - high)
    left = past - (past / period).floor() * period
    depth = torch.minimum(left, period - left).abs()
    folded = torch.where(is_below, low + depth, high - depth).clamp_(low, high)
    if momentum is not None:
        momentum.copy_(torch.where((past > 0) & (2 * left < period), -momentum, momentum))
    position.copy_(torch.where(past > 0, folded, position))


def _add_scaled(total: Tensor, term: Tensor, factor: Coefficient) -> Tensor:
    if isinstance(factor, Tensor):  # As alpha it would be read on the host.
        return total.addcmul_(term, factor)
    return total.add_(term, alpha=factor)
