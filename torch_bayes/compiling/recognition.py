"""Reads a chain of Linear layers and activations from a traced model, however it was written."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from ..kernels.dense.parts import DenseLayer, Operand
from .tracing import Function, graph_of

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "select", "slice", "clone", "alias"}
_SOFTPLUS_IS_LINEAR = 16  # From here on it is its input to within rounding, whatever its threshold.


class DenseChain(NamedTuple):
    layers: list[DenseLayer]
    #: From a batch's tensors to what the first layer reads, which depends on no sampled weight.
    features: Callable[..., Tensor]


class _OtherModelError(Exception):
    pass


def dense_chain(output: Function, position: Tensor, batch: Sequence[Tensor]) -> DenseChain | None:
    """``output(position, *batch)`` runs the model, with weights that are views of the position."""
    try:
        graph = graph_of(output, [position, *batch])
    except Exception:  # A model can fail to trace in any way. What runs it instead says how.
        return None
    try:
        return _Reading(graph, position, batch).chain()
    except _OtherModelError:
        return None


class _Reading:
    """Goes back from the output, until it comes to something that no sampled weight affects."""

    def __init__(self, graph: fx.GraphModule, position: Tensor, batch: Sequence[Tensor]) -> None:
        self.graph, self.position, self.nodes = graph, position, list(graph.graph.nodes)
        _require(not any(torch.Tag.nondeterministic_seeded in _tags(n) for n in self.nodes))
        interpreter = fx.Interpreter(graph, garbage_collect_values=False)
        [output] = interpreter.run(position, *batch)
        _require(output.ndim in (1, 2))
        self.values: dict[fx.Node, Tensor] = cast(Any, interpreter.env)
        self.rows, self.sampled, self.read = len(output), {self.nodes[0]}, set[fx.Node]()
        self.varying = set(graph.graph.find_nodes(op="placeholder")[1:])
        for node in self.nodes:
            for found in (self.sampled, self.varying):
                if not found.isdisjoint(node.all_input_nodes):
                    found.add(node)

    def chain(self) -> DenseChain:
        layers, [node] = list[DenseLayer](), self.nodes[-1].all_input_nodes
        while (node := self._unshaped(node)) in self.sampled:
            name, setting = _activation(node)
            if name != "identity":
                node = self._unshaped(self._argument(node))
            weights, node = self._linear(node)
            layers.insert(0, DenseLayer(weights, name, setting))
        # What writes in place off the chain may have changed a value on it.
        _require(bool(layers) and not any(map(_writes, self.sampled - self.read)))
        if layers[-1].activation != "identity":  # The last layer has none of its own.
            size = len(layers[-1].weights.values)
            layers.append(DenseLayer(self._fixed(torch.eye(size, size + 1))))
        return DenseChain(layers, self._computing(node))

    def _linear(self, node: fx.Node) -> tuple[Operand, fx.Node]:
        """Its weights, with the bias as their last column, and its input."""
        bias = None
        if _name(node) == "add" and not node.kwargs and len(node.all_input_nodes) == 2:
            self.read.add(node)
            bias, product = sorted(node.all_input_nodes, key=self.varying.__contains__)
            node = self._unshaped(product)
        operands = cast(list[fx.Node], list(node.args))
        if _name(node) in ("addmm", "addmv") and bias is None:
            bias = operands.pop(0)
        _require(_name(node) in ("addmm", "addmv", "mm", "mv") and not node.kwargs)
        _require(len(operands) == 2 and len(self.values[operands[0]]) == self.rows)
        depth = self.values[operands[0]].shape[1]
        matrix = [part.reshape(depth, -1).T for part in self._operand(operands[1])]
        column = self._fixed(torch.zeros(())) if bias is None else self._operand(bias)
        _require(column.values.numel() in (1, units := len(matrix[0])))
        columns = (part.reshape(-1, 1).expand(units, 1) for part in column)
        joined = (torch.cat(pair, 1) for pair in zip(matrix, columns, strict=True))
        return Operand(*joined), operands[0]

    def _operand(self, node: fx.Node) -> Operand:
        value = self.values[node]
        _require(node not in self.varying and value.dtype == torch.float32)
        if node not in self.sampled:
            return self._fixed(value)
        # Whatever transposes or slices it has been through show in its strides.
        own, whole = value.untyped_storage(), self.position.untyped_storage()
        _require(own.data_ptr() == whole.data_ptr())
        places = torch.arange(len(self.position))
        return Operand(
            places.as_strided(value.shape, value.stride(), value.storage_offset()), value
        )

    def _fixed(self, values: Tensor) -> Operand:
        return Operand(torch.full(values.shape, -1), values.float())

    def _unshaped(self, node: fx.Node) -> fx.Node:
        while node in self.sampled and _name(node) in _RESHAPES:
            before, after = (self.values[each] for each in (self._argument(node), node))
            _require(before.numel() == after.numel() and before.shape[:1] == (self.rows,))
            node = self._argument(node)
        return node

    def _argument(self, node: fx.Node) -> fx.Node:
        self.read.add(node)
        return node.all_input_nodes[0]

    def _computing(self, wanted: fx.Node) -> Callable[..., Tensor]:
        self.nodes[-1].args = (wanted,)
        for node in reversed(self.nodes[1:-1]):
            if node in self.sampled:
                self.graph.graph.erase_node(node)
        self.graph.graph.eliminate_dead_code()
        self.graph.recompile()
        forward, position = self.graph.forward, self.position
        return lambda *batch: forward(position, *batch)


def _activation(node: fx.Node) -> tuple[str, float]:
    """Its name in ``kernels.dense.activations``, and its setting. Anything else is "identity"."""
    settings: list[Any] = [*node.args[1:], *node.kwargs.values()]
    match _name(node), settings:
        case "relu", []:
            return "leaky_relu", 0.0
        case "leaky_relu", [] | [_]:
            return "leaky_relu", float(settings[0]) if settings else 0.01
        case "tanh" | "sigmoid" | "silu" | "gelu" as name, [] | ["none"]:
            return name, 0.0
        case "gelu", ["tanh"]:
            return "gelu_tanh", 0.0
        case "elu" | "softplus" as name, [] | [_]:
            return name, float(settings[0]) if settings else 1.0
        case "softplus", [beta, threshold] if threshold >= _SOFTPLUS_IS_LINEAR:
            return "softplus", float(beta)
    return "identity", 0.0


def _name(node: fx.Node) -> str:
    """Of its operation, without the mark of one that works in place."""
    return _operation(node).removesuffix("_")


def _writes(node: fx.Node) -> bool:
    return _operation(node).endswith("_")


def _operation(node: fx.Node) -> str:
    return str(node.target).split(".")[1] if str(node.target).startswith("aten.") else ""


def _tags(node: fx.Node) -> Sequence[torch.Tag]:
    return getattr(node.target, "tags", ())


def _require(holds: bool) -> None:
    if not holds:
        raise _OtherModelError
