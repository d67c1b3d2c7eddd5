"""Hidden units that set how rough a wide network's functions are.

The roughness η is the power in E[(f(x) − f(x′))²] ∝ |x − x′|^η for nearby inputs: 2 for smooth
functions, and 1 for Brownian ones.
"""

import torch
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Distribution,
    ExpTransform,
    Gamma,
    TransformedDistribution,
)

from ..checks import as_count, as_real

_LARGEST_LOG_SCALE = 40.0  # Such a unit is a step already, and a larger scale might overflow.


class Step(nn.Module):
    """sign(z). A wide layer of these gives locally Brownian functions, η = 1.

    Its gradient is zero, so sample the layers before it without gradients.

    Examples:
        >>> tb.Step()(torch.tensor([-0.3, 0.0, 2.0]))
        tensor([-1.,  0.,  1.])

    Neal (1996), "Bayesian learning for neural networks", chapter 2.
    """

    def forward(self, z: Tensor) -> Tensor:
        return z.sign()


class Erf(nn.Module):
    """erf(z): a smooth unit much like tanh, whose kernel has a closed form.

    Examples:
        >>> tb.Erf()(torch.tensor([0.0, 1.0]))
        tensor([0.0000, 0.8427])

    Williams (1997), "Computing with infinite networks".
    """

    def forward(self, z: Tensor) -> Tensor:
        return z.erf()


class FractionalStep(nn.Module):
    """sign(z)·|z|^((η − 1)/2). A wide layer of these gives fractional Brownian functions.

    Args:
        roughness: η, between 1 and 2.

    Examples:
        >>> tb.FractionalStep(1.5)(torch.tensor([-16.0, 0.0, 1.0]))
        tensor([-2.,  0.,  1.])

    Neal (1996), "Bayesian learning for neural networks", chapter 2.
    """

    def __init__(self, roughness: float) -> None:
        super().__init__()
        self.roughness = _checked_roughness(roughness)

    def extra_repr(self) -> str:
        return f"roughness={self.roughness}"

    def forward(self, z: Tensor) -> Tensor:
        size = z.abs().clamp(min=torch.finfo(z.dtype).tiny)  # Keeps the gradient at 0 finite.
        return z.sign() * size ** ((self.roughness - 1) / 2)


class FractionalTanh(nn.Module):
    """tanh(sⱼ·zⱼ), with a random scale for each unit: 1/sⱼ² ~ χ²(η − 1)/(η − 1).

    A unit's weights and bias so share one heavy-tailed scale, and a wide layer gives fractional
    Brownian functions. Independent heavy tails would give smooth ones. The parameter
    ``log_scale`` holds log s, and ``Prior.width_scaled`` gives it its prior.

    Args:
        units: The layer's width. Units lie on the last axis.
        roughness: η, between 1 and 2.

    Examples:
        >>> model = nn.Sequential(nn.Linear(1, 9), tb.FractionalTanh(9, 1.5), nn.Linear(9, 1))
        >>> tb.Prior.width_scaled(model).sample(1)[0]["1.log_scale"].shape
        torch.Size([9])

    Neal (1996), "Bayesian learning for neural networks", chapter 2.
    """

    def __init__(self, units: int, roughness: float) -> None:
        super().__init__()
        self.roughness = _checked_roughness(roughness)
        self.log_scale = nn.Parameter(torch.zeros(as_count("units", units, least=1)))

    def extra_repr(self) -> str:
        return f"units={len(self.log_scale)}, roughness={self.roughness}"

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_scale)

    def log_scale_prior(self) -> Distribution:
        """The distribution of ``log_scale``, for a ``Prior`` that is written out by hand."""
        half = torch.tensor((self.roughness - 1) / 2, dtype=torch.float64)
        to_log_scale = [ExpTransform().inv, AffineTransform(0.0, -0.5)]
        return TransformedDistribution(Gamma(half, half), to_log_scale)

    def forward(self, z: Tensor) -> Tensor:
        return (z * self.log_scale.clamp(max=_LARGEST_LOG_SCALE).exp()).tanh()


def _checked_roughness(roughness: float) -> float:
    if not 1 < as_real("roughness", roughness) < 2:
        raise ValueError(
            f"roughness must lie between 1 and 2, but is {roughness}. For 1 use tb.Step, and for 2 "
            "nn.Tanh."
        )
    return float(roughness)
