"""The one signature that every kernel has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Coefficient = float | Tensor
"""A number, or a 0-d tensor on the weights' device, which a CUDA graph reads at each replay."""

FRICTION_RANGE = (-1.0, 2.0)  # At 2 the old momentum is forgotten, so more would damp no better.


class Rule(NamedTuple):
    """The coefficients of an update. With g = grad + decay·(θ - mean) and z standard normal:

    without momentum   θ ← θ - kick·g + noise·z
    with momentum p    p ← p - kick·g;  θ ← θ + glide·p;  p ← retain·p + noise·z;  θ ← θ + glide·p

    Each further part has fields of its own, which only an update with that part's tensor reads.

    A preconditioner keeps ``square_average``, V. Without momentum, and up to step
    ``average_until``, V ← V + max(average_rate, 1/step)·(g² - V). With G = 1/(eps + √V), kick is
    scaled by G and noise by √G. With momentum, G is frozen, and the tensor holds 1/√G itself, which
    saves two roots an element. √G then scales kick and glide. If ``scales_decay`` is 1, decay is
    divided by G.

    A thermostat, for an update with momentum, keeps ``friction``, γ - base_friction, and puts
    (2 - γ)/(2 + γ) in place of retain. With p just after its kick, and
    k = (2·p/(2 + γ))² + noise²·(4 + γ)/8, γ ← γ + friction_rate·(coldness·k - 1) within
    ``FRICTION_RANGE``. At rate 0 it stays at base_friction or above, since nothing would bring back
    one that drives the chain.
    """

    kick: Coefficient
    noise: Coefficient
    # The momentum's.
    glide: Coefficient = 0.0
    retain: Coefficient = 0.0
    # The preconditioner's.
    average_rate: Coefficient = 0.0
    average_until: Coefficient = 0.0
    eps: Coefficient = 0.0
    scales_decay: Coefficient = 0.0
    # The thermostat's.
    friction_rate: Coefficient = 0.0
    base_friction: Coefficient = 0.0
    coldness: Coefficient = 0.0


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
    #: A preconditioner's state, and a thermostat's: see ``Rule``.
    square_average: Tensor | None = None
    friction: Tensor | None = None
    #: The prior's centre. None is zero.
    mean: Tensor | None = None
    #: Mirrors. A step that passes one goes on behind it, and its momentum turns round.
    bounds: tuple[float, float] | None = None

    @property
    def written(self) -> list[Tensor]:
        tensors = self.position, self.momentum, self.rounded, self.square_average, self.friction
        return [tensor for tensor in tensors if tensor is not None]

    @property
    def mirrors(self) -> tuple[float, float, float]:
        """The bounds, and the finite length of a path there and back. It is 0 without bounds."""
        if self.bounds is None:
            return 0.0, 0.0, 0.0
        return *self.bounds, min(2 * (self.bounds[1] - self.bounds[0]), 1e30)

    @property
    def chains(self) -> int:
        return 1 if isinstance(self.key, int) else self.key.numel()


UpdateKernel = Callable[[Sequence[Update], int | Tensor], bool]
"""Applies updates in place with the noise of the given step, a number or a 0-d int64 tensor.

Returns False if it saw a position that is not finite. It looks only where that needs no wait for
a device, so True promises nothing off the CPU.
"""
