"""One closure from those of several ranks: L = Σᵣ nᵣ·Lᵣ / N, for nᵣ examples on rank r."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...distributed.ranks import Ranks
from .target import as_loss


def pooled(
    closure: Callable[[], Any],
    params: Sequence[Tensor],
    ranks: Ranks,
    local_data: int | None,
    num_data: int,
) -> Callable[[], Tensor]:
    """Every rank gets the same bits of the loss and gradient, and so makes the same decisions.

    DDP's own average would weigh uneven shards alike, and wait for ever on a rank whose closure
    fails or skips ``backward``. So it is switched off, and one message carries everything.
    """
    count, device = math.nan if local_data is None else local_data, params[0].device
    sizes = [param.numel() for param in params]

    def pooled_closure() -> Tensor:
        loss, failure = 0.0, None
        try:
            with ranks.keeping_gradients_local():
                loss = as_loss(closure())
        except Exception as error:
            failure = error
        head = [failure is not None, count, count * loss, *(p.grad is not None for p in params)]
        message = torch.zeros(len(head) + sum(sizes), dtype=torch.float64, device=device)
        message[: len(head)] = message.new_tensor(head)
        grads = message[len(head) :].split(sizes)
        for param, grad in zip(params, grads, strict=True):
            if param.grad is not None:
                grad.copy_(param.grad.detach().to_dense().flatten()).mul_(count / num_data)

        failures, total, summed, *have_grads = ranks.sum(message)[: len(head)].tolist()
        if failures:
            raise failure or RuntimeError("The closure failed on another rank: see its error.")
        _check_total(total, num_data)
        for param, grad, has_grad in zip(params, grads, have_grads, strict=True):
            param.grad = grad.view(param.shape).to(param, copy=True) if has_grad else None
        return message.new_tensor(summed / num_data)

    return pooled_closure


def _check_total(total: float, num_data: int) -> None:
    if math.isnan(total):
        raise ValueError(
            "The acceptance test weighs each rank's loss by its examples. Say how many this rank "
            "has, on every rank: sampler.spread_over(local_data=len(x))."
        )
    if total != num_data:
        raise ValueError(
            f"The ranks' local_data add up to {total:.0f}, but num_data={num_data}. Give each "
            "example to one rank, as data[rank::ranks] does: DistributedSampler repeats some."
        )
