"""The update in plain torch: it serves every device, and is the oracle for the fused kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .noise import keyed_normal
from .update import Coefficient, Update

# Philox takes about 40 bytes of temporaries an element, so large tensors go in slices.
_SLICE = 1 << 22


@torch.no_grad()
def apply(updates: Sequence[Update], step: int | Tensor) -> bool:
    """Apply ``updates`` in place; see ``Kernel``."""
    for update in updates:
        width = max(1, _SLICE // update.chains)
        for start in range(0, update.position.numel() // update.chains, width):
            _apply_to_slice(update, step, slice(start, start + width))
    return all(u.position.isfinite().all() for u in updates if u.position.is_cpu)


def follow(master: Tensor, rounded: Tensor) -> Tensor:
    """Bring a master copy up to date, wherever its 16-bit parameter has been set since."""
    # In place, because a CUDA graph goes on using the tensor that it captured.
    return torch.where(master.to(rounded.dtype) == rounded, master, rounded.float(), out=master)


def _apply_to_slice(update: Update, step: int | Tensor, part: slice) -> None:
    def sliced(tensor: Tensor) -> Tensor:
        return tensor.view(update.chains, -1)[:, part]

    rule, position = update.rule, sliced(update.position)
    if update.rounded is not None:
        follow(position, sliced(update.rounded))
    push = sliced(update.grad).to(position).add(position, alpha=update.decay).mul_(-rule.kick)
    noise = position.new_zeros(())
    if isinstance(rule.noise, Tensor) or rule.noise:
        count, start = position.shape[1], update.start + part.start
        noise = keyed_normal(update.key, step, count, start=start, device=position.device)

    if update.momentum is None:
        position.add_(_add_scaled(push, noise, rule.noise))
    else:
        momentum = sliced(update.momentum)
        kicked = push.add_(momentum)
        _add_scaled(momentum.copy_(kicked).mul_(rule.retain), noise, rule.noise)
        _add_scaled(position, kicked.add_(momentum), rule.glide)
    if update.rounded is not None:
        sliced(update.rounded).copy_(position)


def _add_scaled(total: Tensor, term: Tensor, factor: Coefficient) -> Tensor:
    if isinstance(factor, Tensor):  # As alpha it would be read on the host.
        return total.addcmul_(term, factor)
    return total.add_(term, alpha=factor)
