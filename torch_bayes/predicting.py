"""Runs a predictor over batches, and predicts with a plain network."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from .batches import NO_INPUTS, Forward, batches, call_model, device_of
from .checks import check_fits
from .likelihoods import Likelihood, checked_likelihood
from .prediction import ClassPrediction, GaussianMixture, Prediction
from .slips import check_outputs
from .stage import Stage


def predict(
    model: nn.Module,
    x: Any,
    likelihood: Likelihood,
    *,
    differentiable: bool = False,
    joint: bool = False,
    batch_size: int | None = None,
    forward: Forward | None = None,
) -> Prediction:
    """A plain network's prediction p(y | x, θ), in eval mode: the baseline for an average.

    One network has no ``mutual_information``, ``epistemic_variance`` or ``covariance``.

    Args:
        model: The network. It is only read, and keeps its modes.
        x: One batch, or an iterable of batches. Targets in it are ignored.
        likelihood: What the outputs mean.
        differentiable: Whether gradients pass to ``x``.
        joint: Accepted as by every ``predict``; one network has no covariance to add.
        batch_size: The most rows to run at once. None takes batches as they come.
        forward: ``forward(model, x)``, in place of the default call.

    Example:
        >>> tb.predict(nn.Linear(3, 1), torch.randn(5, 3), tb.Gaussian(0.1)).mean.shape
        torch.Size([5, 1])
    """
    parts = predictions_of(model, x, likelihood, forward, batch_size, differentiable, checked=True)
    return join(parts, joint=joint)


def predictions_of(
    model: nn.Module,
    x: Any,
    likelihood: Likelihood,
    forward: Forward | None,
    batch_size: int | None = None,
    differentiable: bool = False,
    *,
    checked: bool = False,
) -> list[Prediction]:
    """One for each batch. A loop has only its first ``checked``, since looking stalls a GPU."""
    likelihood = checked_likelihood(likelihood)
    outputs = outputs_of(model, x, forward, batch_size, differentiable, checked and likelihood)
    parts = []
    for output in outputs:
        with torch.set_grad_enabled(differentiable):
            parts.append(likelihood.predictive(output))
    return parts


def outputs_of(
    model: nn.Module,
    x: Any,
    forward: Forward | None,
    batch_size: int | None,
    differentiable: bool,
    meant_for: Likelihood | Literal[False],
) -> Iterator[Tensor]:
    """Each batch's, in eval mode. The first is looked over for slips, given a likelihood."""
    stage = Stage(model, differentiable=differentiable)

    def output_on(inputs: Any) -> Tensor:
        return stage.run(lambda own: call_model(own, inputs, forward))

    for index, inputs in enumerate(inputs_of(x, model, batch_size, differentiable)):
        output = output_on(inputs)
        if meant_for is not False and index == 0:
            check_outputs(meant_for, output, stage.module, functools.partial(output_on, inputs))
        yield output


def inputs_of(
    x: Any, model: nn.Module, batch_size: int | None, differentiable: bool
) -> Iterator[Any]:
    """Each batch's, on the model's device."""
    device, batch = device_of(model), None
    for batch in batches(x, batch_size):
        yield (batch if differentiable else batch.mapped(Tensor.detach)).to(device).inputs
    if batch is None:
        raise ValueError(NO_INPUTS)


def join(parts: Sequence[Prediction], *, joint: bool = False) -> Prediction:
    """The predictions of successive batches, from the same draws, as one."""
    first = parts[0]
    if isinstance(first, GaussianMixture):
        mixtures = cast(Sequence[GaussianMixture], parts)
        means = concatenate([part.means for part in mixtures], 1)
        variances = concatenate([part.noise_variances for part in mixtures], 1)
        return GaussianMixture(means, variances, first.weights, joint)
    if joint:
        raise ValueError("joint=True is for regression: classes have no covariance over inputs.")

    classes = cast(Sequence[ClassPrediction], parts)
    entropies = [part.mean_entropy for part in classes if part.mean_entropy is not None]
    draws = [part.draws for part in classes if part.draws is not None]
    return ClassPrediction(
        concatenate([part.log_probs for part in classes], 0),
        concatenate(entropies, 0) if entropies else None,
        (concatenate([each for each, _ in draws], 1), draws[0][1]) if draws else None,
    )


def concatenate(parts: Sequence[Tensor], example_axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if len(shapes := {tuple(part.shape[example_axis + 1 :]) for part in parts}) > 1:
        raise ValueError(
            f"The batches give outputs of different shapes, {sorted(shapes)} for each example. Pad "
            "them to one length, or predict one batch at a time."
        )
    check_fits(sum(part.nbytes for part in parts), "The result", "Pass fewer inputs at a time.")
    return torch.cat(list(parts), example_axis)
