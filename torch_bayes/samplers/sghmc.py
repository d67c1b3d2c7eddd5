"""Stochastic gradient Hamiltonian Monte Carlo."""

import math
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..checks import as_real
from ..kernels import Coefficient, Rule
from .bounds import Bounds
from .groups import REQUIRED, Group, common_settings
from .means import PriorMean
from .stochastic_gradient import StochasticGradientSampler, sqrt


class SGHMC(StochasticGradientSampler):
    """Stochastic gradient Hamiltonian Monte Carlo: SGD with momentum, made to sample the posterior.

    With g = ∇L + weight_decay·θ, μ = momentum, h = √(2·lr / (N·(1 + μ))) and z standard normal,
    one step of BAOA splitting is

        p ← p − h·N·g;   θ ← θ + (h/2)·p;   p ← μ·p + √(T·(1 − μ²))·z;   θ ← θ + (h/2)·p

    p, kept as ``state[param]["momentum"]``, has variance T whatever lr is, so schedules of lr and
    momentum are safe. On a Gaussian with exact gradients the variance is exact at any stable lr.
    Minibatch noise heats the chain 1 / (1 − μ) times as much as it heats ``SGLD`` at equal lr.

    Args:
        params: Parameters, or groups of them. A group may override any setting below.
        lr: The learning rate, as in ``torch.optim.SGD``.
        momentum: μ, in [0, 1), as in ``torch.optim.SGD``.
        num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain, bounds,
            fused: As for ``SGLD``.

    Examples:
        At temperature 0 it is SGD with momentum. Two unit gradients move θ by 1 and then 1.9:

        >>> theta = torch.zeros(1, requires_grad=True)
        >>> sampler = tb.SGHMC([theta], lr=1.0, num_data=1, weight_decay=0, temperature=0)
        >>> theta.grad = torch.ones(1)
        >>> sampler.step(), sampler.step(), round(theta.item(), 5)
        (None, None, -2.9)

    Chen, Fox and Guestrin (2014), "Stochastic gradient Hamiltonian Monte Carlo".
    """

    buffer_names: ClassVar[tuple[str, ...]] = ("momentum",)
    momentum_name: ClassVar[str | None] = "momentum"
    has_inertia = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.9,
        *,
        num_data: int = REQUIRED,
        weight_decay: float | None = None,
        prior_precision: float | Tensor | None = None,
        prior_mean: PriorMean = None,
        temperature: float = 1.0,
        seed: int | None = None,
        chain: int = 0,
        bounds: Bounds | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = common_settings(
            lr, num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain
        )
        super().__init__(
            params, defaults | {"momentum": momentum, "bounds": bounds, "fused": fused}
        )

    def _checked_settings(self, group: Group) -> Group:
        return super()._checked_settings(group) | {"momentum": self._momentum(group)}

    def _rule(self, group: Group, lr: Coefficient, num_data: int, temperature: float) -> Rule:
        momentum = self._momentum(group)
        h = sqrt(2 * lr / (num_data * (1 + momentum)))
        noise = math.sqrt(temperature * (1 - momentum**2))
        return Rule(kick=h * num_data, noise=noise, glide=h / 2, retain=momentum)

    def _momentum(self, group: Group) -> float:
        if (momentum := as_real("momentum", group["momentum"])) >= 1:
            raise ValueError(f"momentum must be below 1 to leave some friction, but is {momentum}.")
        return momentum
