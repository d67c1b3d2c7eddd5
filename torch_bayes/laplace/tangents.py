"""How the linearised outputs move under draws of the weights, J·δw, by forward-mode passes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .network import Network

AT_ONCE = 8
"""Draws that share one pass. Its memory grows with their number."""


def along(network: Network, deviation: Mapping[str, Tensor], inputs: Any) -> tuple[Tensor, Tensor]:
    """The outputs, and their change along one deviation of the weights."""
    run, weights = network.functional(), {n: network.parameters[n].detach() for n in deviation}
    # The fused attention kernels have no forward mode.
    with network.differentiating(), sdpa_kernel(SDPBackend.MATH):
        found = torch.func.jvp(lambda values: run(values, inputs), (weights,), (dict(deviation),))
    return found[0], found[1]


def along_each(network: Network, stacks: dict[str, Tensor], inputs: Any) -> tuple[Tensor, Tensor]:
    """The same for deviations on a first axis. The outputs themselves are worked out once."""
    try:
        axes: Any = None, 0
        return torch.func.vmap(lambda own: along(network, own, inputs), 0, axes)(stacks)
    except (RuntimeError, ValueError):  # vmap refuses some operations.
        rows = zip(*stacks.values(), strict=True)
        each = [along(network, dict(zip(stacks, row, strict=True)), inputs) for row in rows]
        return each[0][0], torch.stack([change for _, change in each])
