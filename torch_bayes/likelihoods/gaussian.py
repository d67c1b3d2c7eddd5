"""Gaussian noise of one level."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.targets import (
    as_columns,
    matched,
)
from ..prediction import GaussianMixture, Prediction
from .base import Likelihood, precise

_LOG_TWO_PI = math.log(2 * math.pi)


class Gaussian(Likelihood):
    """Real targets with known noise: y ~ N(output, std²).

        loss = Σ_d ½·((y_d − output_d) / std_d)² + log std_d + ½·log 2π

    So ``mse_loss`` on D outputs implies std = √(D/2), up to a constant.

    Args:
        std: The noise's standard deviation: one number, or one for each output.

    Example:
        >>> tb.Gaussian(2.0).predictive(torch.zeros(1, 1)).variance
        tensor([[4.]])
    """

    std: Tensor

    def __init__(self, std: float | Sequence[float] | Tensor) -> None:
        super().__init__()
        if isinstance(std, Tensor) and std.requires_grad:
            raise ValueError("Gaussian's std is fixed. To learn it use tb.HeteroscedasticGaussian.")
        std = torch.as_tensor(std, dtype=torch.float64, device="cpu").clone()
        if std.ndim > 1 or std.numel() == 0 or not (std.isfinite() & (std > 0)).all():
            raise ValueError(
                f"std must be a finite number above 0, or one for each output, not {std.tolist()}."
            )
        self.register_buffer("std", std)

    def __setattr__(self, name: str, value: Any) -> None:
        """``std`` may be set to plain numbers, as it may be given."""
        is_plain = name == "std" and not isinstance(value, Tensor)
        super().__setattr__(name, Gaussian(value).std if is_plain else value)

    def extra_repr(self) -> str:
        return f"std={self.std.tolist()}"

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        mean, std = self._mean_and_std(output)
        return gaussian_loss(mean, 2 * std.log(), target)

    def predictive(self, output: Tensor) -> Prediction:
        mean, std = self._mean_and_std(output)
        return one_gaussian(mean, std.square().expand_as(mean))

    def _mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean = precise(as_columns(output))
        if self.std.numel() not in (1, mean.shape[-1]):
            raise ValueError(
                f"std has {self.std.numel()} values, but the output of shape {tuple(output.shape)} "
                f"has {mean.shape[-1]}. Give one number, or one for each output."
            )
        return mean, self.std.to(mean)


def gaussian_loss(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    squares = (matched(target, mean.shape).to(mean.device) - mean).square()
    return 0.5 * (squares * (-log_variance).exp() + log_variance + _LOG_TWO_PI).sum(-1).mean()


def one_gaussian(mean: Tensor, variance: Tensor) -> Prediction:
    return GaussianMixture(mean.unsqueeze(0), variance.unsqueeze(0), mean.new_ones(1))
