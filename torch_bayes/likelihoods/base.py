"""Likelihoods: what a network's outputs mean."""

import torch
from torch import Tensor, nn

from ..data.targets import (
    warn_of_probabilities,
)
from ..prediction import Prediction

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


def checked_likelihood(likelihood: object) -> Likelihood:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be an instance such as tb.Categorical() or tb.Gaussian(std), but is "
            f"{likelihood!r}."
        )
    return likelihood


def one_of(kinds: tuple[type[Likelihood], ...], likelihood: object, method: str) -> Likelihood:
    """For methods that work from a likelihood's formula, which a subclass may have replaced."""
    likelihood = checked_likelihood(likelihood)
    if not any(isinstance(likelihood, k) and type(likelihood).loss is k.loss for k in kinds):
        raise TypeError(
            f"{method} does not know the Hessian of {type(likelihood).__name__}. Use one of "
            f"{', '.join(f'tb.{kind.__name__}' for kind in kinds)}."
        )
    return likelihood


def warn_if_squashed(output: Tensor, likelihood: str) -> None:
    """From autograd's record, which costs no look at the values."""
    if not torch.compiler.is_compiling() and (last := type(output.grad_fn).__name__) in _SQUASHINGS:
        warn_of_probabilities(likelihood, _SQUASHINGS[last])


def precise(output: Tensor) -> Tensor:
    return output if output.dtype == torch.float64 else output.float()
