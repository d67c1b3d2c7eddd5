"""Warns of outputs and targets that a likelihood accepts, though they do not mean what it takes.

Each check starts from a sign that is cheap to see. Where right models can show that sign too, one
more forward pass decides.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .batches import Batch, tensors_in
from .likelihoods import Bernoulli, Categorical, HeteroscedasticGaussian, Likelihood
from .targets import AXIS_FIX, IGNORED, SHIFT_FIX, is_readable, warn_of_probabilities

_CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in "123"}


def check_outputs(
    likelihood: Likelihood, output: Tensor, model: nn.Module, again: Callable[[], Tensor]
) -> None:
    """``again`` repeats the pass that gave ``output``."""
    if not output.numel() or output.is_meta or not is_readable(output):
        return
    output = output.detach()
    if _is(likelihood, Categorical) and _sums_to_one(output):
        warn_of_probabilities("Categorical", "softmax")
    elif _is(likelihood, Bernoulli) and _lies_in_unit_interval(output):
        last = _Last.of(again).sigmoid
        if last is not None and torch.equal(last.flatten(), output.flatten()):
            warn_of_probabilities("Bernoulli", "sigmoid")
    elif (
        (_is(likelihood, Categorical) or _is(likelihood, HeteroscedasticGaussian))
        and output.ndim > 2
        and output.shape[1] in _widths(model)
        and _Last.of(again).gives_axis_one_of(output)
    ):
        warnings.warn(
            f"The model's last layer puts its {output.shape[1]} outputs on axis 1 of "
            f"{tuple(output.shape)}, but tb.{type(likelihood).__name__} reads the last axis. "
            f"{AXIS_FIX}",
            stacklevel=2,
        )


def check_batch(
    likelihood: Likelihood, batch: Batch, model: nn.Module, run: Callable[[Any], Tensor]
) -> None:
    """For the first batch of a fit. ``run(inputs)`` gives the model's outputs in eval mode."""
    output = run(batch.inputs)
    check_outputs(likelihood, output, model, lambda: run(batch.inputs))
    labels = batch.targets
    if not (_is(likelihood, Categorical) and isinstance(labels, Tensor) and labels.ndim == 2):
        return
    counted = labels != IGNORED
    for tokens in tensors_in(batch.inputs):
        is_alike = (
            tokens.shape == labels.shape == output.shape[:-1] and tokens.dtype == labels.dtype
        )
        if (
            is_alike
            and (tokens == labels)[counted].all()
            and _is_causal(run, batch, tokens, output)
        ):
            warnings.warn(
                "The labels are the input tokens themselves, but each of this model's outputs is "
                f"about the next token, and tb.Categorical does not shift labels. {SHIFT_FIX}",
                stacklevel=2,
            )


class _Last(TorchFunctionMode):
    """Notes the last sigmoid, and the last layer with weights, of a pass in this thread."""

    sigmoid: Tensor | None = None
    layer: tuple[str, Tensor] | None = None

    @classmethod
    def of(cls, function: Callable[[], Tensor]) -> "_Last":
        with cls() as last:
            function()
        return last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("sigmoid", "sigmoid_", "special_expit"):
            self.sigmoid = result.detach().clone()
        elif name in ("linear", "matmul", "einsum", *_CONVOLUTIONS):
            self.layer = name, result.detach()
        return result

    def gives_axis_one_of(self, output: Tensor) -> bool:
        name, own = self.layer or ("", output)
        if own.ndim != output.ndim or name not in ("linear", *_CONVOLUTIONS):
            return False
        width = own.shape[-1 if name == "linear" else 1]
        if width != output.shape[-1]:
            return width == output.shape[1]
        # With as many positions as classes, only the values tell whether the axes were moved.
        first = own.movedim(-1, 1) if name == "linear" else own
        return torch.equal(first, output) and not torch.equal(first.movedim(1, -1), output)


def _is(likelihood: Likelihood, kind: type[Likelihood]) -> bool:
    """A subclass with its own formulas may want its outputs in another form."""
    return type(likelihood).predictive is kind.predictive


def _lies_in_unit_interval(output: Tensor) -> bool:
    low, high = output.aminmax()
    return low.item() >= 0 and high.item() <= 1 and high.item() > 0


def _sums_to_one(output: Tensor) -> bool:
    if output.ndim < 2 or output.shape[-1] < 2 or not _lies_in_unit_interval(output):
        return False
    tolerance = 4 * torch.finfo(output.dtype).eps if output.itemsize < 4 else 1e-5
    sums = (output.sum(axis, dtype=torch.float32) for axis in {1, output.ndim - 1})
    return any((each - 1).abs().max() <= tolerance for each in sums)


def _widths(model: nn.Module) -> set[int]:
    return {len(param) for param in model.parameters() if param.ndim}


def _is_causal(run: Callable[[Any], Tensor], batch: Batch, tokens: Tensor, output: Tensor) -> bool:
    """Whether each output sees its own token and earlier ones only, unlike an autoencoder's."""
    middle, changed = tokens.shape[1] // 2, tokens.clone()
    least, most = tokens.aminmax()
    changed[:, middle] = most.where(tokens[:, middle] != most, least)
    other = run(batch.mapped(lambda tensor: changed if tensor is tokens else tensor).inputs)
    moved = (other - output).abs().amax((0, 2))
    return bool(middle and moved[:middle].max() < 1e-3 * moved[middle])
