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

from ..data.batches import Batch, tensors_in
from ..data.labels import AXIS_FIX, SHIFT_FIX, Labelling
from ..data.targets import is_readable
from .base import Likelihood, warn_of_probabilities
from .checking import TargetCheck

_MOVE_THEM = "Move them there with forward=lambda model, x: model(x).movedim(1, -1)."
_PRODUCTS = {"linear", "matmul", "einsum", "cdist"}
_CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in "123"}


def check_outputs(
    likelihood: Likelihood, output: Tensor, model: nn.Module, again: Callable[[], Tensor]
) -> None:
    """``again`` repeats the pass that gave ``output``."""
    if not output.numel() or output.is_meta or not is_readable(output):
        return
    output = output.detach()
    squashing = likelihood.squashing if _is_plain(likelihood) else None
    if squashing and _lies_in_unit_interval(output):
        is_softmax = squashing == "softmax" and _sums_to_one(output)
        if (name := "softmax" if is_softmax else _squashing(output, again)) is not None:
            warn_of_probabilities(likelihood, name)
            return
    has_blocks = _is_plain(likelihood) and (likelihood.outputs_per_target or 1) > 1
    if (
        (has_blocks or (squashing == "softmax" and likelihood.labelling.class_dim == -1))
        and output.ndim > 2
        and output.shape[1] in _widths(model)
        and _Pass.of(again).gives_axis_one_of(output)
    ):
        warnings.warn(
            f"The model's last layer puts its {output.shape[1]} outputs on axis 1 of "
            f"{tuple(output.shape)}, but tb.{type(likelihood).__name__} reads the last axis. "
            f"{_MOVE_THEM if has_blocks else AXIS_FIX}",
            stacklevel=2,
        )


def check_batch(
    likelihood: Likelihood, batch: Batch, model: nn.Module, run: Callable[[Any], Tensor]
) -> TargetCheck:
    """For the first batch of a fit. ``run(inputs)`` gives the outputs, the same at each call."""
    output = run(batch.inputs)
    check_outputs(likelihood, output, model, lambda: run(batch.inputs))
    if _is_plain(likelihood) and likelihood.squashing == "softmax":
        _check_shift(likelihood.labelling, batch, run, output)
    return TargetCheck(likelihood, output, batch.targets)


def _check_shift(
    labelling: Labelling, batch: Batch, run: Callable[[Any], Tensor], output: Tensor
) -> None:
    if labelling.shifted or not isinstance(labels := batch.targets, Tensor) or labels.ndim != 2:
        return
    counted = labels != labelling.ignore_index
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


class _Pass(TorchFunctionMode):
    """Notes the last sigmoid or softmax, and the last layer with weights, in this thread."""

    def __init__(self) -> None:
        super().__init__()
        self.squashing: tuple[str, Tensor | None] = "", None
        self.layer: tuple[str, Tensor | None] = "", None
        self.products: set[torch.Size] = set()

    @classmethod
    def of(cls, function: Callable[[], Tensor]) -> "_Pass":
        with cls() as seen:
            function()
        return seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("sigmoid", "sigmoid_", "special_expit", "softmax"):
            self.squashing = "softmax" if name == "softmax" else "sigmoid", result.detach().clone()
        elif name in _PRODUCTS or name in _CONVOLUTIONS:
            self.layer = name, result.detach()
            self.products.update([result.shape] if name in _PRODUCTS else [])
        return result

    def gives_axis_one_of(self, output: Tensor) -> bool:
        name, own = self.layer
        if own is None or own.ndim != output.ndim or name not in ("linear", *_CONVOLUTIONS):
            return False
        first = own.movedim(-1, 1) if name == "linear" else own  # With its units on axis 1.
        if first.shape[1] != output.shape[-1]:
            # A convolution may be followed by resizing. Another head may have given the outputs.
            is_alike = first.shape == output.shape or name != "linear"
            return (
                is_alike and first.shape[1] == output.shape[1] and output.shape not in self.products
            )
        # With as many positions as classes, only the values tell whether the axes were moved.
        forms = (first, first.log_softmax(1)) if first.shape == output.shape else ()
        return any(
            torch.equal(form, output) and not torch.equal(form.movedim(1, -1), output)
            for form in forms
        )


def _is_plain(likelihood: Likelihood) -> bool:
    """A subclass with its own formulas may want its outputs in another form."""
    return likelihood.is_from_library("predictive")


def _lies_in_unit_interval(output: Tensor) -> bool:
    low, high = output.aminmax()
    return low.item() >= 0 and high.item() <= 1 and high.item() > 0


def _sums_to_one(output: Tensor) -> bool:
    if output.ndim < 2 or output.shape[-1] < 2:
        return False
    tolerance = 4 * torch.finfo(output.dtype).eps if output.itemsize < 4 else 1e-5
    sums = (output.sum(axis, dtype=torch.float32) for axis in {1, output.ndim - 1})
    return any((each - 1).abs().max() <= tolerance for each in sums)


def _squashing(output: Tensor, again: Callable[[], Tensor]) -> str | None:
    name, values = _Pass.of(again).squashing
    return name if values is not None and torch.isin(output, values.to(output)).all() else None


def _widths(model: nn.Module) -> set[int]:
    return {size for param in model.parameters() for size in param.shape[: 1 + (param.ndim > 2)]}


def _is_causal(run: Callable[[Any], Tensor], batch: Batch, tokens: Tensor, output: Tensor) -> bool:
    """Whether each output sees its own token and earlier ones only, unlike an autoencoder's."""
    middle, changed = tokens.shape[1] // 2, tokens.clone()
    least, most = tokens.aminmax()
    changed[:, middle] = most.where(tokens[:, middle] != most, least)
    other = run(batch.mapped(lambda tensor: changed if tensor is tokens else tensor).inputs)
    moved = (other - output).abs().amax((0, 2))
    return bool(middle and moved[:middle].max() < 1e-3 * moved[middle])
