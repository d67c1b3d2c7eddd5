"""Real targets with outliers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from ..data.targets import Target, observed
from .base import Likelihood, RowTerms
from .hessians import OutputHessian, diagonal_hessian
from .heteroscedastic import halves
from .parameters import Parameter, for_each_output

_LARGE_DF = 50  # From which the gamma functions cancel, and their series is exact to 10⁻¹².


class StudentT(Likelihood):
    """Heavy-tailed noise, so that a few wild rows neither bend the fit nor widen every interval.

        loss = Σ_d ½·(ν + 1)·log(1 + (y_d − m_d)²/(ν·σ_d²)) + log σ_d + a constant in ν

    The noise's variance is σ²·ν/(ν − 2), and infinite for ν ≤ 2. ``mean`` is the centre m.

    Args:
        df: ν. One number, one for each output, or the prior of an unknown one.
        scale: σ, likewise. With None the outputs are D means m and then D log squared scales.
        ignore_nan: Whether a target of NaN is missing.

    Examples:
        >>> tb.StudentT(4.0, scale=1.0).predictive(torch.zeros(1, 1)).interval(0.95)
        (tensor([[-2.7764]]), tensor([[2.7764]]))

    Lange, Little and Taylor (1989), "Robust statistical modeling using the t distribution".
    """

    is_discrete, broadcasts_parameters = False, True
    df: Tensor
    scale: Tensor | None

    def __init__(
        self, df: Parameter = 4.0, scale: Parameter | None = None, *, ignore_nan: bool = False
    ) -> None:
        super().__init__(ignore_nan=ignore_nan)
        self.add_parameter("df", df, positive=True)
        if scale is None:
            self.scale = None
        else:
            self.add_parameter("scale", scale, positive=True)
        self.outputs_per_target = 2 if scale is None else 1

    def extra_repr(self) -> str:
        return f"df={self.df.tolist()}, scale={None if self.scale is None else self.scale.tolist()}"

    def stored_settings(self) -> dict[str, Any]:
        return {name: self.prior_or_value(name) for name in ("df", "scale")}

    def distribution(self, output: Tensor) -> "StudentNoise":
        if (scale := self.scale) is None:
            centre, log_square = halves(output, "D means and then D log squared scales")
        else:
            centre, log_square = output, 2 * for_each_output("scale", scale, output).log()
        return StudentNoise(for_each_output("df", self.df, centre), centre, log_square)

    def curvature(self, output: Tensor, target: Target) -> OutputHessian:
        """The Fisher matrix, as an outlier's own Hessian is negative."""
        noise = self.distribution(output)
        df, shape = noise.df, noise.batch_shape
        blocks = [(df + 1) / (df + 3) * (-noise.log_square).exp(), df / (2 * df + 6)]
        diagonal = torch.cat([b.expand(shape) for b in blocks[: self.outputs_per_target]], -1)
        own = observed(target, self.ignore_nan).shaped(shape, output.device)
        return diagonal_hessian(diagonal.detach(), own.mask)

    def row_terms(self, output: Tensor, target: Target) -> RowTerms:
        shape = self.distribution(output).batch_shape
        own = observed(target, self.ignore_nan).shaped(shape, output.device)
        return RowTerms.of("student", own, reads=("df",) if self.scale is None else ("scale", "df"))

    def for_student(self) -> Likelihood:
        """A student outputs scales too."""
        df = self.parameter_priors.get("df") or self.df.detach()
        return StudentT(df, ignore_nan=self.ignore_nan)


class StudentNoise(Distribution):
    """Unlike torch's, it has a ``cdf``, and takes its gamma functions once for all rows."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real

    def __init__(self, df: Tensor, centre: Tensor, log_square: Tensor) -> None:
        super().__init__(centre.shape, validate_args=False)
        self.df, self.centre, self.log_square = df, centre, log_square

    @property
    def mean(self) -> Tensor:
        return self.centre

    @property
    def scale(self) -> Tensor:
        return (self.log_square / 2).exp()

    @property
    def variance(self) -> Tensor:
        return self.log_square.exp() * self.df / (self.df - 2).clamp(min=0)

    def log_prob(self, value: Tensor) -> Tensor:
        df, power = self.df, (self.df + 1) / 2
        constant = power.lgamma() - (df / 2).lgamma() - (math.pi * df).log() / 2
        series = -math.log(2 * math.pi) / 2 - 1 / (4 * df) + df**-3 / 24 - df**-5 / 20
        constant = constant.where(df < _LARGE_DF, series)
        squares = (value - self.centre).square() * ((-self.log_square).exp() / df)
        return constant - self.log_square / 2 - power * squares.log1p()

    def cdf(self, value: Tensor) -> Tensor:
        from scipy.special import stdtr

        standard = (value - self.centre) / self.scale
        found = stdtr(self.df.detach().cpu().numpy(), standard.detach().cpu().numpy())
        found = torch.as_tensor(found).to(standard)
        if not standard.requires_grad:
            return found
        slope = (self.log_prob(value).exp() * self.scale).detach()
        return found + slope * (standard - standard.detach())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        own = distributions.StudentT(self.df, self.centre, self.scale, validate_args=False)
        return own.sample(sample_shape)
