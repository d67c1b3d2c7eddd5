"""Tensors in the precision that an update works in: float32, or float64 for such parameters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..distributed import shards
from ..kernels import Rule, Update, choose_kernel, stream_key
from .groups import Group


def type_of(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def copy_of(param: Tensor) -> Tensor:
    return param.detach().to(type_of(param), copy=True, memory_format=torch.contiguous_format)


def noise_like(param: Tensor, group: Group, place: int, step: int, draw: int) -> Tensor:
    """The keyed noise of the parameter at that place. Draw 0 is the one that fused updates use."""
    noise = torch.zeros_like(param, dtype=type_of(param), memory_format=torch.contiguous_format)
    own, key = shards.local(noise), stream_key(group["seed"], group["chain"], place | draw << 32)
    # It is its own gradient: zero, and without a kick.
    update = Update(own, own, None, 0.0, Rule(0.0, 1.0), key, start=shards.start_of(param))
    choose_kernel(own.device, None)([update], step)
    return noise


def conform(state: dict[str, Any], names: Iterable[str], param: Tensor) -> None:
    """Let the state follow a parameter that has been cast or moved."""
    for name in names:
        if name in state:
            check_shape(state[name], param)
            state[name] = state[name].to(param.device, type_of(param)).contiguous()


def check_shape(tensor: Tensor, param: Tensor) -> None:
    if tensor.shape != param.shape:
        raise ValueError(
            f"A parameter has shape {tuple(param.shape)}, but its gradient or momentum has "
            f"{tuple(tensor.shape)}. Build a new sampler after resizing a parameter."
        )
