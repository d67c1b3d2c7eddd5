"""The update for a device with no kernel of its own, such as Apple's: the host makes the noise.

In plain torch the noise takes over a hundred operations a tensor. Here it takes one copy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import cpu, reference
from .update import Rule, Update


def apply(updates: Sequence[Update], step: int | Tensor) -> bool:
    """Apply ``updates`` in place; see ``UpdateKernel``."""
    return reference.apply(updates, int(step), _normals)


def _normals(
    key: int | Tensor, step: int | Tensor, count: int, *, start: int, device: torch.device
) -> Tensor:
    key, shape = (key, (count,)) if isinstance(key, int) else (key.cpu(), (len(key), count))
    noise = torch.zeros(shape, dtype=torch.float32, device="cpu")
    # It is its own gradient: zero, and without a kick.
    cpu.apply([Update(noise, noise, None, 0.0, Rule(0.0, 1.0), key, start=start)], step)
    return noise.to(device)
