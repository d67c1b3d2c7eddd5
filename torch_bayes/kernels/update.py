"""The one signature that every kernel has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Coefficient = float | Tensor
"""A number, or a 0-d tensor on the weights' device, which a CUDA graph reads at each replay."""


class Rule(NamedTuple):
    """The coefficients of an update. With g = grad + decay·θ and z standard normal:

    without momentum   θ ← θ - kick·g + noise·z
    with momentum p    p ← p - kick·g;  θ ← θ + glide·p;  p ← retain·p + noise·z;  θ ← θ + glide·p
    """

    kick: Coefficient
    noise: Coefficient
    glide: Coefficient = 0.0
    retain: Coefficient = 0.0


class Update(NamedTuple):
    """One parameter's share of a step.

    The tensors are dense and contiguous, and agree in shape, device and type (float32 or float64),
    except that ``grad`` has the type of ``rounded`` where there is one.
    """

    position: Tensor
    grad: Tensor
    momentum: Tensor | None
    decay: float
    rule: Rule
    #: The noise's key; or, for chains stacked on the first axis, their ``stream_keys``.
    key: int | Tensor
    #: A 16-bit parameter, of which ``position`` is the float32 master copy. Where it is not the
    #: rounded ``position`` the user has set it, and the step starts from it. It gets the result.
    rounded: Tensor | None = None
    #: For a shard, the place of its first element in the whole parameter, which keys its noise.
    start: int = 0

    @property
    def written(self) -> list[Tensor]:
        return [t for t in (self.position, self.momentum, self.rounded) if t is not None]

    @property
    def chains(self) -> int:
        return 1 if isinstance(self.key, int) else self.key.numel()


Kernel = Callable[[Sequence[Update], int | Tensor], bool]
"""Applies updates in place with the noise of the given step, a number or a 0-d int64 tensor.

Returns False if it saw a position that is not finite. It looks only where that needs no wait for
a device, so True promises nothing off the CPU.
"""
