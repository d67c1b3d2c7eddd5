"""Step-size schedules, as torch schedulers."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..checks import as_count, as_real


class PolynomialDecay(LRScheduler):
    """Welling and Teh's decay, ε_t = a·(b + t)^−γ, starting from each group's own lr:

        lr_t = lr_0 · (1 + t / offset)^−gamma

    With gamma in (0.5, 1] the steps sum to infinity and their squares do not, so step-weighted
    averages converge to the posterior's.

    Args:
        optimizer: The sampler, or any optimizer.
        offset: b, the number of steps over which lr stays near its start.
        gamma: γ, in (0.5, 1].
        last_epoch: As for any torch scheduler.

    Examples:
        >>> sampler = tb.SGLD(nn.Linear(1, 1).parameters(), 0.01, num_data=1, weight_decay=0)
        >>> decay = tb.PolynomialDecay.between(sampler, final_ratio=0.01, steps=10_000)
        >>> round(decay.offset, 2)
        2.31

    Welling and Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics".
    """

    def __init__(
        self, optimizer: Optimizer, offset: float = 1.0, gamma: float = 0.55, last_epoch: int = -1
    ) -> None:
        self.offset = as_real("offset", offset, positive=True)
        self.gamma = _checked_gamma(gamma)
        super().__init__(optimizer, last_epoch)

    @classmethod
    def between(
        cls, optimizer: Optimizer, *, final_ratio: float, steps: int, gamma: float = 0.55
    ) -> "PolynomialDecay":
        """The decay that brings lr to ``final_ratio`` times its start after ``steps`` steps."""
        if as_real("final_ratio", final_ratio, positive=True) >= 1:
            raise ValueError(f"final_ratio must be below 1 for lr to fall, but is {final_ratio}.")
        growth = final_ratio ** (-1 / _checked_gamma(gamma)) - 1
        return cls(optimizer, as_count("steps", steps, least=1) / growth, gamma)

    def get_lr(self) -> list[float | Tensor]:
        # A factor on the present lr, as in torch's own schedulers, so that they can be chained.
        groups, t = self.optimizer.param_groups, self.last_epoch
        factor = 1.0 if t == 0 else (1 + 1 / (self.offset + t - 1)) ** -self.gamma
        return [group["lr"] * factor for group in groups]


class CyclicalSteps(LRScheduler):
    """Cosine cycles, whose large steps find new modes and whose small ones sample them:

        lr_t = lr_0 · (1 + cos(π·r)) / 2,    r = (t mod period) / period

    While r < ``exploration`` the sampler runs at temperature 0, nothing is collected, and Gibbs
    steps rest. Each mode gets as many draws as cycles end in it, which need not match its mass.
    The first cycle explores from the moment that this is built, in ``SequentialLR`` too.

    Args:
        optimizer: A sampler that ``can_explore``, such as ``tb.SGLD`` or ``tb.SGHMC``.
        period: The steps in a cycle. Step the scheduler after each step of the sampler.
        exploration: The share of each cycle that explores, in [0, 1).
        last_epoch: As for any torch scheduler.

    Examples:
        >>> theta = torch.zeros(1, requires_grad=True)
        >>> sampler = tb.SGLD([theta], 0.1, num_data=1, weight_decay=1.0)
        >>> cycles, theta.grad = tb.CyclicalSteps(sampler, 4, exploration=0.5), torch.zeros(1)
        >>> weights = []
        >>> for _ in range(5):
        ...     sampler.step()
        ...     weights.append(round(sampler.draw_weight, 3))
        ...     cycles.step()
        >>> weights
        [0.0, 0.0, 0.05, 0.015, 0.0]

    Zhang, Li, Zhang, Chen and Wilson (2020), "Cyclical stochastic gradient MCMC for Bayesian deep
    learning".
    """

    def __init__(
        self, optimizer: Optimizer, period: int, exploration: float = 0.5, last_epoch: int = -1
    ) -> None:
        if not getattr(optimizer, "can_explore", False):
            raise TypeError(
                f"{type(optimizer).__name__} cannot explore at temperature 0: use tb.SGLD, "
                "tb.SGHMC, tb.PSGLD or tb.SGNHT."
            )
        self.period = as_count("period", period, least=2)
        self.exploration = as_real("exploration", exploration)
        if self.exploration > (self.period - 1) / self.period:
            raise ValueError(
                f"exploration={exploration} leaves none of a cycle's {period} steps to sample: it "
                "is a share, so lower it."
            )
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        for group in self.optimizer.param_groups:
            group["exploring"] = self._progress() < self.exploration
            group.setdefault("explored", group["exploring"])

    def get_lr(self) -> list[float | Tensor]:
        factor = (1 + math.cos(math.pi * self._progress())) / 2
        return [lr * factor for lr in self.base_lrs]

    def _progress(self) -> float:
        return self.last_epoch % self.period / self.period


def _checked_gamma(gamma: float) -> float:
    if not 0.5 < as_real("gamma", gamma) <= 1:
        raise ValueError(f"gamma must be in (0.5, 1] for averages to converge, but is {gamma}.")
    return float(gamma)
