"""Preconditioned stochastic gradient Langevin dynamics."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..checks import as_count, as_real
from ..kernels import Coefficient, Rule
from .bounds import Bounds
from .groups import REQUIRED, Group, common_settings
from .means import PriorMean
from .stochastic_gradient import StochasticGradientSampler, sqrt


class PSGLD(StochasticGradientSampler):
    """SGLD with RMSprop's preconditioner, for weights of very different scales.

    With g = ∇L + weight_decay·θ and z standard normal:

        V ← α·V + (1 − α)·g²;   G = 1/(eps + √V);   θ ← θ − lr·G·g + √(2·lr·G·T/N)·z

    While V adapts the chain is biased at any lr. So it is frozen after ``warmup`` steps, which are
    never collected. Over its first 1/(1 − α) steps V is a plain mean, and before them it is 1.

    Args:
        params: Parameters, or groups of them. A group may override any setting below.
        lr: The learning rate, as in ``torch.optim.RMSprop``.
        warmup: The steps that adapt. Make it cover the burn-in, where gradients are still
            shrinking.
        alpha: α, in [0, 1).
        eps: Caps G, so that a weight whose gradient was idle in the warm-up cannot leap later.
        num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain, bounds,
            fused: As for ``SGLD``.

    Examples:
        >>> theta = torch.zeros(2, requires_grad=True)
        >>> sampler = tb.PSGLD([theta], 0.1, num_data=1, weight_decay=0, warmup=1, eps=1e-8)
        >>> for gradient in ([0.25, 2.0], [7.0, 7.0]):
        ...     theta.grad = torch.tensor(gradient)
        ...     sampler.step()
        >>> sampler.preconditioner(theta)
        tensor([4.0000, 0.5000])

    Li, Chen, Carlson and Carin (2016), "Preconditioned stochastic gradient Langevin dynamics for
    deep neural networks".
    """

    buffer_names = ("square_average",)
    buffer_starts: ClassVar[Mapping[str, float]] = {"square_average": 1.0}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        num_data: int = REQUIRED,
        weight_decay: float | None = None,
        prior_precision: float | Tensor | None = None,
        prior_mean: PriorMean = None,
        temperature: float = 1.0,
        seed: int | None = None,
        chain: int = 0,
        warmup: int = 1000,
        alpha: float = 0.99,
        eps: float = 1e-3,
        bounds: Bounds | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = common_settings(
            lr, num_data, weight_decay, prior_precision, prior_mean, temperature, seed, chain
        )
        defaults |= {"warmup": warmup, "alpha": alpha, "eps": eps}
        super().__init__(params, defaults | {"bounds": bounds, "fused": fused})

    def preconditioner(self, param: Tensor) -> Tensor:
        """G, for each element of a parameter that has taken a step."""
        [group] = (g for g in self.param_groups if any(param is own for own in g["params"]))
        return 1 / (group["eps"] + self.state[param]["square_average"].sqrt())

    def lr_factors(self, param: Tensor) -> Tensor | None:
        return self.preconditioner(param) if param in self.state else None

    def _checked_settings(self, group: Group) -> Group:
        return super()._checked_settings(group) | _own_settings(group)

    def _rule(self, group: Group, lr: Coefficient, num_data: int, temperature: float) -> Rule:
        own, noise = _own_settings(group), sqrt(2 * lr * temperature / num_data)
        rate, until = 1 - own["alpha"], float(own["warmup"])
        return Rule(lr, noise, average_rate=rate, average_until=until, eps=own["eps"])


def _own_settings(group: Group) -> Group:
    if (alpha := as_real("alpha", group["alpha"])) >= 1:
        raise ValueError(f"alpha must be below 1 for the average to move, but is {alpha}.")
    eps = as_real("eps", group["eps"], positive=True)
    return {"alpha": alpha, "eps": eps, "warmup": as_count("warmup", group["warmup"])}
