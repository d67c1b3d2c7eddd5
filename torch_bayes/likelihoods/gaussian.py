"""Gaussian noise of one level."""

from typing import Any

import torch
from torch import Tensor

from ..data.targets import Observed, Target, as_columns, observed
from ..prediction import Prediction
from .base import Likelihood, RowTerms, precise
from .hessians import OutputHessian, diagonal_hessian
from .heteroscedastic import HeteroscedasticGaussian, gaussian_loss, one_gaussian
from .parameters import Parameter, checked_value, for_each_output


class Gaussian(Likelihood):
    """Real targets with one level of noise: y ~ N(output, std²).

        loss = Σ_d ½·((y_d − output_d) / std_d)² + log std_d + ½·log 2π

    So ``mse_loss`` on D outputs implies std = √(D/2), up to a constant.

    Args:
        std: The noise's standard deviation: one number, or one for each output. A distribution
            is the prior of an unknown one, which is then sampled.
        ignore_nan: Whether a target of NaN is missing.

    Examples:
        >>> tb.Gaussian(2.0).predictive(torch.zeros(1, 1)).variance
        tensor([[4.]])
    """

    is_discrete, outputs_per_target = False, 1
    std: Tensor

    def __init__(self, std: Parameter, *, ignore_nan: bool = False) -> None:
        super().__init__(ignore_nan=ignore_nan)
        self.add_parameter("std", std, positive=True)

    def __setattr__(self, name: str, value: Any) -> None:
        """``std`` may be set to plain numbers, as it may be given."""
        is_plain = name == "std" and not isinstance(value, Tensor)
        super().__setattr__(name, checked_value(name, value, True) if is_plain else value)

    def extra_repr(self) -> str:
        return f"std={self.std.tolist()}"

    def stored_settings(self) -> dict[str, Any]:
        return {"std": self.prior_or_value("std")}

    def loss(self, output: Tensor, target: Target) -> Tensor:
        mean, std = self._mean_and_std(output)
        return gaussian_loss(mean, 2 * std.log(), observed(target, self.ignore_nan))

    def predictive(self, output: Tensor) -> Prediction:
        mean, std = self._mean_and_std(output)
        return one_gaussian(mean, std.square().expand_as(mean), self)

    def curvature(self, output: Tensor, target: Target) -> OutputHessian:
        mean, std = self._mean_and_std(output)
        return diagonal_hessian(
            std.detach().pow(-2).expand_as(mean), self.residuals(mean, target).mask
        )

    def residuals(self, output: Tensor, target: Target) -> Observed:
        self._mean_and_std(output := as_columns(output))
        own = observed(target, self.ignore_nan).shaped(output.shape, output.device)
        return own._replace(y=own.only_known(own.y - output))

    def noise_under(self, output: Tensor, variances: Tensor) -> Tensor:
        return self.predictive(output).variance

    def row_terms(self, output: Tensor, target: Target) -> RowTerms:
        own = observed(target, self.ignore_nan).shaped(output.shape, output.device)
        return RowTerms.of("gaussian", own, torch.zeros_like(own.y), reads=("std",))

    def for_student(self) -> Likelihood:
        """A student outputs variances too."""
        return HeteroscedasticGaussian(ignore_nan=self.ignore_nan)

    def _mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean = precise(as_columns(output))
        return mean, for_each_output("std", self.std, mean)
