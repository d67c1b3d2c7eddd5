"""Adam's own step on the kernels' tensors, by torch's functional form."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.optim.adam import adam

from .reference import follow
from .update import Update


class AdamSettings(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    is_decoupled: bool
    is_fused: bool


@torch.no_grad()
def apply(settings: AdamSettings, count: int, updates: Sequence[Update], _: int | Tensor) -> bool:
    """Their ``count``-th step. ``momentum`` and ``square_average`` are Adam's two moments."""
    for update in updates:
        if update.rounded is not None:
            follow(update.position, update.rounded)
    if any(update.mean is not None for update in updates):  # Torch's decay knows only zero.
        updates = [_decayed(update, settings) for update in updates]
    steps = [
        torch.full((), count - 1.0, dtype=torch.float32, device=u.position.device) for u in updates
    ]
    adam(
        [update.position for update in updates],
        [update.grad.to(update.position.dtype) for update in updates],
        [cast(Tensor, update.momentum) for update in updates],
        [cast(Tensor, update.square_average) for update in updates],
        [],
        steps,
        fused=settings.is_fused,
        decoupled_weight_decay=settings.is_decoupled,
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=settings.lr,
        weight_decay=updates[0].decay,
        eps=settings.eps,
        maximize=False,
    )
    for update in updates:
        if update.rounded is not None:
            update.rounded.copy_(update.position)
    torch.autograd.graph.increment_version([update.position for update in updates])
    return True


def _decayed(update: Update, settings: AdamSettings) -> Update:
    """The rest of the update, once its decay has been applied."""
    position, grad = update.position, update.grad
    mean = position.new_zeros(()) if update.mean is None else update.mean
    if settings.is_decoupled:
        position.lerp_(mean, settings.lr * update.decay)
    else:
        grad = (position - mean).mul_(update.decay).add_(grad)
    return update._replace(grad=grad, decay=0.0)
