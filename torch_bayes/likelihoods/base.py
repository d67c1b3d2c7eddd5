"""Likelihoods: what a network's outputs mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.targets import (
    IGNORED,
    as_columns,
    class_labels,
    is_readable,
    matched,
    warn_of_probabilities,
)
from ..prediction.base import ClassPrediction, GaussianMixture, Prediction

_LOG_TWO_PI = math.log(2 * math.pi)
_SQUASHINGS = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}


class Likelihood(nn.Module):
    """The base of all likelihoods p(y | output). Calling one gives its ``loss``.

    Classes and outputs lie on the last axis. Targets (n,) and (n, 1) are interchangeable, and any
    other mismatch raises.

    Example:
        >>> isinstance(tb.Categorical(), tb.Likelihood)
        True
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """−log p(target | output), summed over outputs and averaged over examples or tokens."""
        raise NotImplementedError

    def predictive(self, output: Tensor) -> Prediction:
        """The distribution of the target, given one network's output."""
        raise NotImplementedError

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.loss(output, target)


class Categorical(Likelihood):
    """One of C classes: p(y = c) = softmax(output)_c.

    Outputs are logits (n, …, C), and targets are labels (n, …). The label −100 is ignored.

    Example:
        >>> tb.Categorical().loss(torch.zeros(5, 2), torch.ones(5).long())  # log 2
        tensor(0.6931)
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        _warn_if_squashed(output, "Categorical")
        logits = self._logits(output)
        labels = class_labels(target, logits).flatten()
        total = functional.cross_entropy(logits.flatten(0, -2), labels, reduction="sum")
        return total / (labels != IGNORED).sum().clamp(min=1)

    def predictive(self, output: Tensor) -> Prediction:
        return ClassPrediction(self._logits(output).log_softmax(-1))

    def _logits(self, output: Tensor) -> Tensor:
        if output.ndim < 2 or output.shape[-1] < 2:
            raise ValueError(
                "Categorical needs logits of shape (n, …, C) with two classes or more, but got "
                f"{tuple(output.shape)}. For a single logit use tb.Bernoulli."
            )
        return _precise(output)


class Bernoulli(Likelihood):
    """Yes or no: p(y = 1) = sigmoid(output).

    Outputs are logits (n,) or (n, 1), or (n, …, K) for K labels at once; targets have the same
    shape and lie in [0, 1], or are −100 to be ignored. ``probs`` is (n, 2), or (n, …, K, 2).

    Example:
        >>> tb.Bernoulli().predictive(torch.zeros(1, 1)).probs
        tensor([[0.5000, 0.5000]])
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        _warn_if_squashed(output, "Bernoulli")
        logits = _precise(as_columns(output))
        target = matched(target, logits.shape).to(logits)
        counted = target != IGNORED
        checkable = target.is_cpu and is_readable(counted)
        if checkable and (wrong := counted & ~((target >= 0) & (target <= 1))).any():
            raise ValueError(
                f"Bernoulli targets must lie in [0, 1], but one is {target[wrong][0].item():g}. "
                "For labels of ±1 use (y + 1) / 2, and for more classes tb.Categorical."
            )
        losses = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return losses.where(counted, 0).sum() / counted.any(-1).sum().clamp(min=1)

    def predictive(self, output: Tensor) -> Prediction:
        logits = _precise(as_columns(output)).squeeze(-1)
        return ClassPrediction(functional.logsigmoid(torch.stack([-logits, logits], -1)))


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
        return _gaussian_loss(mean, 2 * std.log(), target)

    def predictive(self, output: Tensor) -> Prediction:
        mean, std = self._mean_and_std(output)
        return _one_gaussian(mean, std.square().expand_as(mean))

    def _mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean = _precise(as_columns(output))
        if self.std.numel() not in (1, mean.shape[-1]):
            raise ValueError(
                f"std has {self.std.numel()} values, but the output of shape {tuple(output.shape)} "
                f"has {mean.shape[-1]}. Give one number, or one for each output."
            )
        return mean, self.std.to(mean)


class HeteroscedasticGaussian(Likelihood):
    """Real targets whose noise the network predicts: D means m, and then D log variances s.

        loss = Σ_d ½·(s_d + exp(−s_d)·(y_d − m_d)² + log 2π)

    Example:
        >>> prediction = tb.HeteroscedasticGaussian().predictive(torch.tensor([[3.0, 0.0]]))
        >>> prediction.mean, prediction.variance
        (tensor([[3.]]), tensor([[1.]]))

    Nix and Weigend (1994), "Estimating the mean and variance of the target probability
    distribution".
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return _gaussian_loss(*self.split(output), target)

    def predictive(self, output: Tensor) -> Prediction:
        mean, log_variance = self.split(output)
        return _one_gaussian(mean, log_variance.exp())

    @staticmethod
    def split(output: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the log variances."""
        if output.ndim < 2 or output.shape[-1] % 2:
            raise ValueError(
                "The output must hold D means and then D log variances on its last axis, but has "
                f"shape {tuple(output.shape)}. Give the network two outputs for each target."
            )
        mean, log_variance = _precise(output).chunk(2, -1)
        return mean, log_variance


def checked_likelihood(likelihood: object) -> Likelihood:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be an instance such as tb.Categorical() or tb.Gaussian(std), but is "
            f"{likelihood!r}."
        )
    return likelihood


def terms_by_row(likelihood: Likelihood, targets: Tensor, output_axes: int) -> Tensor:
    """Each example's count of what the loss averages over: itself, or its tokens that count.

    Only the output's axes tell whether targets (n, T) are T tokens, or T outputs of one example.
    """
    if isinstance(likelihood, Categorical):
        return (targets != IGNORED).reshape(len(targets), -1).sum(1)
    tokens = targets.shape[1 : output_axes - 1].numel()
    if isinstance(likelihood, Bernoulli):
        return (targets != IGNORED).reshape(len(targets), tokens, -1).any(2).sum(1)
    return torch.full((len(targets),), tokens, device=targets.device)


def one_of(kinds: tuple[type[Likelihood], ...], likelihood: object, method: str) -> Likelihood:
    """For methods that work from a likelihood's formula, which a subclass may have replaced."""
    likelihood = checked_likelihood(likelihood)
    if not any(isinstance(likelihood, k) and type(likelihood).loss is k.loss for k in kinds):
        raise TypeError(
            f"{method} does not know the Hessian of {type(likelihood).__name__}. Use one of "
            f"{', '.join(f'tb.{kind.__name__}' for kind in kinds)}."
        )
    return likelihood


def _warn_if_squashed(output: Tensor, likelihood: str) -> None:
    """From autograd's record, which costs no look at the values."""
    if not torch.compiler.is_compiling() and (last := type(output.grad_fn).__name__) in _SQUASHINGS:
        warn_of_probabilities(likelihood, _SQUASHINGS[last])


def _precise(output: Tensor) -> Tensor:
    return output if output.dtype == torch.float64 else output.float()


def _gaussian_loss(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    squares = (matched(target, mean.shape).to(mean.device) - mean).square()
    return 0.5 * (squares * (-log_variance).exp() + log_variance + _LOG_TWO_PI).sum(-1).mean()


def _one_gaussian(mean: Tensor, variance: Tensor) -> Prediction:
    return GaussianMixture(mean.unsqueeze(0), variance.unsqueeze(0), mean.new_ones(1))
