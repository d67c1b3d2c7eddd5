"""The one adapter between users' data and their models.

A tensor, an ``(x, y)`` tuple or a mapping is one batch. Any other iterable yields batches, which
may be ``[x, y]`` lists. A mapping goes into the model as keyword arguments, less its ``"labels"``.
"""

import contextlib
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from ..checks import as_count
from ..devices import placed

NO_INPUTS = "There are no inputs: x is empty, or an iterator that has been used up."
ONE_GRAPH = (
    "A whole graph is one example: pass (x[None], y[None]), with forward=lambda model, graphs: "
    "torch.stack([model(x, edges) for x in graphs])."
)

Forward = Callable[[nn.Module, Any], Any]
"""``forward(model, x)`` gives the output, for models that the default call does not suit."""


class Batch(NamedTuple):
    """A model's inputs (a tensor, a mapping, or whatever ``forward`` takes) and their targets."""

    inputs: Any
    targets: Any

    def size(self) -> int:
        sizes = {len(tensor) for tensor in tensors_in(self) if tensor.ndim}
        if len(sizes) != 1:
            raise ValueError(
                "The tensors of a batch must hold one example a row, so that they can be split, "
                f"but their shapes are {[tuple(tensor.shape) for tensor in tensors_in(self)]}. "
                f"{ONE_GRAPH if len([*tensors_in(self.inputs)]) > 1 else ''}".strip()
            )
        return sizes.pop()

    @property
    def has_targets(self) -> bool:
        return next(tensors_in(self.targets), None) is not None

    def rows(self, index: slice | Tensor) -> "Batch":
        size = self.size()
        return Batch(_rows(self.inputs, index, size), _rows(self.targets, index, size))

    def to(self, device: torch.device | None) -> "Batch":
        return self.mapped(lambda tensor: placed(tensor, device))

    def mapped(self, function: Callable[[Any], Any], kind: type = Tensor) -> "Batch":
        """With ``function`` applied to each part of that kind, however deeply it is nested."""
        return Batch(*(_mapped(part, function, kind) for part in self))


def is_one_batch(data: Any) -> bool:
    return isinstance(data, Tensor | tuple | Mapping)


def as_batch(batch: Any) -> Batch:
    """Tell one batch's inputs from its targets."""
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, Mapping):
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        return Batch(inputs, batch.get("labels"))
    if isinstance(batch, tuple | list):
        if len(batch) == 1:
            return as_batch(batch[0])
        if len(batch) != 2:
            raise ValueError(
                f"A batch must be x or (x, y), but this one has {len(batch)} parts. Pass several "
                "inputs as a mapping, or as ((x1, x2), y) with forward=lambda model, x: model(*x)."
            )
        inputs, targets = batch
        return Batch(as_batch(inputs).inputs if isinstance(inputs, Mapping) else inputs, targets)
    return Batch(batch, None)


def batches(data: Any, batch_size: int | None = None) -> Iterator[Batch]:
    """The batches of ``data`` in order, cut to at most ``batch_size`` rows if that is given."""
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size, least=1)
    for batch in map(as_batch, [data] if is_one_batch(data) else _iterable(data)):
        _refuse_arrays(*batch)
        if batch_size is None:
            yield batch
        else:
            for start in range(0, batch.size(), batch_size):
                yield batch.rows(slice(start, start + batch_size))


def call_model(model: nn.Module, inputs: Any, forward: Forward | None = None) -> Tensor:
    """The model's output tensor. An output object gives its ``logits``."""
    try:
        return _output_of(model, inputs, forward)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        if torch.is_grad_enabled():
            error.add_note(
                "To differentiate in the forward pass, call x.requires_grad_() there, before the "
                "network runs, and give autograd.grad create_graph=True."
            )
            raise
    # The forward pass calls autograd.grad. Other models never pay for a graph.
    with torch.inference_mode(False), torch.enable_grad():
        return call_model(model, inputs, forward).detach()


def default_call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def _output_of(model: nn.Module, inputs: Any, forward: Forward | None) -> Tensor:
    inputs = _copied(inputs)  # Draws share inputs, and a model may change its own in place.
    try:
        output = (default_call if forward is None else forward)(model, inputs)
    except (RuntimeError, ValueError, IndexError) as error:
        _note_split_graph(error, inputs)
        _name_wrong_type(error, model, inputs)
        raise
    if not isinstance(output, Tensor):
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if not isinstance(logits := getattr(output, "logits", logits), Tensor):
            raise TypeError(
                f"The model returned a {type(output).__name__}, which is no tensor and has no "
                "logits. Pick the output with forward=lambda model, x: model(x)[0] or the like, "
                "or give each its likelihood with tb.Heads."
            )
        return logits
    return output


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(child)


def device_of(model: nn.Module) -> torch.device | None:
    """Where the model's inputs belong; None, which moves nothing, if it has no tensors."""
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), None)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each submodule is back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Parents come first, and train() lets a module undo what its own eval() did.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Runs compiled modules eagerly, so that they notice new hooks and swapped layers."""
    # Setting the stance imports the compiler, which takes seconds. Without it nothing is compiled.
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def _note_split_graph(error: Exception, inputs: Any) -> None:
    """Edges, or a square matrix, reach past the rows that the model was given."""
    for rows in (len(t) for t in tensors_in(inputs) if t.ndim and t.is_floating_point()):
        signs = (
            rf"dimension 0 with size {rows}\b|index out of range in self|edge_index"
            rf"|\((\d+)x\1 and {rows}x|Expected dim 0 size \d+, got {rows}\b"
        )
        if re.search(signs, str(error)):
            error.add_note(f"If these {rows:,} rows are some of a graph's nodes: {ONE_GRAPH}")
            return


def _name_wrong_type(error: Exception, model: nn.Module, inputs: Any) -> None:
    if "type" not in str(error).lower():
        return
    own = [param.dtype for param in model.parameters() if param.is_floating_point()]
    given = [tensor.dtype for tensor in tensors_in(inputs) if tensor.is_floating_point()]
    if own and (wrong := [dtype for dtype in given if dtype not in own]):
        raise type(error)(
            f"The inputs are {wrong[0]}, but the model's weights are {own[0]}. Convert them with "
            f"x.to({own[0]}), or the model with model.to({wrong[0]})."
        ) from error


def _iterable(data: Any) -> Iterable[Any]:
    _refuse_arrays(data)
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError("A Dataset gives single examples, not batches: wrap it in a DataLoader.")
    if not isinstance(data, Iterable):
        raise TypeError(
            "Data must be a tensor, an (x, y) tuple, a mapping or an iterable of batches, "
            f"not {type(data).__name__}."
        )
    return data


def _refuse_arrays(*values: Any) -> None:
    for value in values:
        if hasattr(value, "__array__") and not isinstance(value, Tensor):
            raise TypeError(
                f"Data must be in tensors, not a {type(value).__name__}: convert it with "
                "torch.as_tensor."
            )


# These are not nested functions: one that calls itself is a cycle, and keeps tensors alive.
def _rows(value: Any, index: slice | Tensor, size: int) -> Any:
    if isinstance(value, Tensor):
        return value[index] if value.ndim else value
    if isinstance(value, list) and len(value) == size and not [*tensors_in(value)]:
        # Strings and the like, one for each example.
        return [value[row] for row in torch.arange(size)[index].tolist()]
    return _map_children(lambda child: _rows(child, index, size), value)


def _mapped(value: Any, function: Callable[[Any], Any], kind: type) -> Any:
    if isinstance(value, kind):
        return function(value)
    return _map_children(lambda child: _mapped(child, function, kind), value)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else _map_children(_copied, value)


def _map_children(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: function(child) for key, child in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(function, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(function, value))
    return value
