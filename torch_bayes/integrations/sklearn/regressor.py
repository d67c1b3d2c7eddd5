"""Numbers from a table, with error bars."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor
from torch.nn.functional import pad

from ...likelihoods import (
    Gaussian,
    HeteroscedasticGaussian,
    Likelihood,
    NegativeBinomial,
    Poisson,
    StudentT,
)
from .base import BayesianEstimator, Draws
from .columns import Array

_COUNTS = {"poisson": Poisson, "negative_binomial": NegativeBinomial}
_NOISES = ("auto", "constant", "varying", "student", *_COUNTS)


class BayesianRegressor(RegressorMixin, BayesianEstimator):  # type: ignore[misc]
    """Predictions with error bars, from ``tb.fit_posterior``'s draws of a small network.

        p(y | x) = mean over draws of N(y; f(x, θ), σ²(x, θ))

    It takes arrays and DataFrames, with categories and missing values, and scales them itself.
    ``y`` may have several columns. After ``fit``, ``relevance_`` holds each column's share in the
    predictions.

    Args:
        hidden_layer_sizes: The layers of GELU units.
        noise: Gaussian and ``"constant"``, or ``"varying"`` with the inputs; ``"auto"``, which fits
            both, and takes the means of both with the noise of the second; ``"student"``, for
            outliers; or for counts ``"poisson"`` or the wider ``"negative_binomial"``.
        effort: Multiplies the steps. At 1 a small table takes about 30 seconds on two cores.
        random_state: As everywhere in scikit-learn.
        verbose: Whether to say what it chose, and to show progress.

    Example:
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> regressor = BayesianRegressor(effort=0.01).fit(x, 100 * x[:, 0] + np.sin(99 * x[:, 0]))
        >>> mean, std = regressor.predict([[0.5], [9.0]], return_std=True)
        >>> round(mean[0] / 10), bool(std[1] > 3 * std[0])
        (5, True)

    Neal (1996), "Bayesian learning for neural networks".
    """

    _arrays = ("centre_", "unit_")

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (16, 16, 16, 16),
        *,
        noise: str = "auto",
        effort: float = 1.0,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden_layer_sizes, self.noise, self.effort = hidden_layer_sizes, noise, effort
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: Any, y: Any) -> Self:
        if self.noise not in _NOISES:
            raise ValueError(f"noise must be one of {', '.join(_NOISES)}, not {self.noise!r}.")
        table, y = self._table(X, y, multi_output=True, y_numeric=True)
        y = np.asarray(y, np.float64)
        self.centre_, self.unit_ = np.asarray(y.mean(0)), np.where(y.std(0) > 0, y.std(0), 1.0)
        if self.noise in _COUNTS:
            self.centre_, self.unit_ = np.zeros(y.shape[1:]), np.ones(y.shape[1:])
        targets = torch.from_numpy((y - self.centre_) / self.unit_).float().view(len(y), -1)
        return self._fit(X, table, lambda x, seeds: self._draws_for(x, targets, seeds))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; and if asked for, the standard deviation of a new target, noise included."""
        found = self.predictive(X)
        mean = self.centre_ + self._in_units(found.mean)
        return (mean, self._in_units(found.variance.sqrt())) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends between which a new target lies with that probability."""
        lower, upper = self.predictive(X).interval(level)
        return self.centre_ + self._in_units(lower), self.centre_ + self._in_units(upper)

    def epistemic_uncertainty(self, X: Any) -> Array:
        """The standard deviation of the draws' means: the part that more data would remove."""
        return self._in_units(self.predictive(X).epistemic_variance.sqrt())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _in_units(self, values: Tensor) -> Array:
        return self.unit_ * values.numpy().reshape(-1, *self.unit_.shape)

    def _likelihood(self) -> Likelihood:
        if self.noise in _COUNTS:
            return _COUNTS[self.noise]()
        return StudentT() if self.noise == "student" else HeteroscedasticGaussian()

    def _draws_for(self, x: Tensor, y: Tensor, seeds: list[int]) -> Draws:
        likelihood, count = self._likelihood(), y.shape[1]
        if self.noise == "constant":
            return _with_noise_as_outputs(self._sampled(x, y, Gaussian(1.0), count, seeds[1]))
        outputs = count * (likelihood.outputs_per_target or 1)
        draws = self._sampled(x, y, likelihood, outputs, seeds[0])
        if self.noise != "auto":
            return draws
        # A noise that varies can excuse the rows that are hard to fit, and a constant one cannot.
        even = _with_noise_as_outputs(self._sampled(x, y, Gaussian(1.0), count, seeds[1]))
        means = {name: torch.cat([draws[name], even[name]]) for name in draws}
        return _side_by_side(means, {name: torch.cat([own, own]) for name, own in draws.items()})


def _with_noise_as_outputs(draws: Draws) -> Draws:
    """A constant noise is a varying one whose last weights are zero."""
    log_variance = 2 * draws.pop("likelihood.std").log()
    *_, weight, bias = draws
    draws[weight] = torch.cat([draws[weight], torch.zeros_like(draws[weight])], 1)
    draws[bias] = torch.cat([draws[bias], log_variance.to(draws[bias])], 1)
    return draws


def _side_by_side(means: Draws, noises: Draws) -> Draws:
    """Networks twice as wide, which give the means of the first and the noise of the second."""
    names, joined = list(means), {}
    for name in names:
        first, second = means[name], noises[name]
        if name in names[-2:]:
            first, second = first.chunk(2, 1)[0], second.chunk(2, 1)[1]
        if first.ndim == 3 and name != names[0]:  # Each reads its own half of the units.
            first, second = pad(first, (0, first.shape[2])), pad(second, (second.shape[2], 0))
        joined[name] = torch.cat([first, second], 1)
    return joined
