"""Reads a chain of Linear layers and activations from a traced model, however it was written."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from ..kernels.dense.parts import DenseLayer, Operand
from .tracing import Function, graph_of

_PRODUCTS = {"mm", "addmm", "mv", "addmv", "bmm"}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "select", "slice", "clone", "alias"}
_RESHAPES |= {"t", "transpose", "permute", "expand"}
_SOFTPLUS_IS_LINEAR = 16  # From here on it is its input to within rounding, whatever its threshold.
_MOST_UNITS = 512  # Of a layer that only scales its inputs, which is held as a whole matrix.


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
    """Follows the data from the first operation that meets a sampled weight, to the output.

    Beside the values goes a tensor of their ``places``, row·units + unit, through every change of
    shape. So each operation shows whether it keeps the rows apart.
    """

    def __init__(self, graph: fx.GraphModule, position: Tensor, batch: Sequence[Tensor]) -> None:
        self.graph, self.position, self.nodes = graph, position, list(graph.graph.nodes)
        _require(not any(torch.Tag.nondeterministic_seeded in _tags(n) for n in self.nodes))
        interpreter = fx.Interpreter(graph, garbage_collect_values=False)
        [output] = interpreter.run(position, *batch)
        _require(output.ndim in (1, 2))
        self.values: dict[fx.Node, Tensor] = cast(Any, interpreter.env)
        self.sampled = {self.nodes[0]}
        self.varying = set(graph.graph.find_nodes(op="placeholder")[1:])
        for node in self.nodes:
            for found in (self.sampled, self.varying):
                if not found.isdisjoint(node.all_input_nodes):
                    found.add(node)
        self.rows, self.layers = len(output), list[DenseLayer]()

    def chain(self) -> DenseChain:
        path = self.nodes[-1].all_input_nodes
        while path[0] in self.sampled:
            path.insert(0, self._data_of(path[0]))
        # What writes in place off the path may have changed a value on it.
        _require(len(path) > 1 and not any(map(_writes, self.sampled.difference(path))))
        is_turned = _name(path[1]) in _PRODUCTS and path[1].args[-1] is path[0]
        shape = self.values[path[0]].shape
        _require(len(shape) > 1 and shape[-1 if is_turned else -2] == self.rows)
        places = self._places(shape.numel() // self.rows, shape, is_turned)
        for data, node in itertools.pairwise(path):
            places = self._through(node, data, places)
        self._require_in_order(places)
        if self.layers[-1].activation != "identity":  # The last layer has none of its own.
            self._add_scaling(_fixed(torch.ones(places.numel() // self.rows)))
        return DenseChain(self.layers, self._computing(path[0], is_turned))

    def _data_of(self, node: fx.Node) -> fx.Node:
        data = [each for each in node.all_input_nodes if each in self.varying]
        if len(data) == 2 and _name(node) == "mul":  # It may be SiLU, written out.
            gate = next((each for each in data if str(each.target) == "aten.sigmoid.default"), None)
            data = [each for each in data if gate and each is gate.args[0]]
        _require(len(data) == 1 and isinstance(self.values[node], Tensor))
        _require(self.values[node].dtype == self.values[data[0]].dtype == torch.float32)
        return data[0]

    def _through(self, node: fx.Node, data: fx.Node, places: Tensor) -> Tensor:
        name, units = _name(node), places.numel() // self.rows
        if name in _PRODUCTS:
            return self._through_product(node, data, places)
        if name in _RESHAPES or name == "sum":
            own = places.clone(memory_format=torch.contiguous_format)
            found = cast(Any, node.target)(own, *node.args[1:], **node.kwargs)
            if name != "sum":
                _require(found.numel() == places.numel())
                return found
            self._require_in_order(places)
            _require(torch.equal(found.flatten(), places.reshape(self.rows, -1).sum(1)))
            self.layers.append(DenseLayer(_with_bias(_fixed(torch.ones(1, units)))))
            return self._places(1, found.shape)
        _require(self.values[node].numel() == places.numel())
        places = places.reshape(self.values[node].shape)
        if (activation := _activation(node, self.varying)) is not None:
            if self.layers[-1].activation != "identity":
                self._add_scaling(_fixed(torch.ones(units)))
            self.layers[-1] = DenseLayer(self.layers[-1].weights, *activation)
            return places
        _require(name in ("add", "sub", "mul", "div") and len(node.args) == 2 and not node.kwargs)
        first, second = node.args
        operand = self._by_unit(second if first is data else first, places)
        if name in ("sub", "div"):
            _require(first is data and second not in self.sampled)
            operand = _fixed(-operand.values if name == "sub" else 1 / operand.values)
        (self._add_bias if name in ("add", "sub") else self._add_scaling)(operand)
        return places

    def _through_product(self, node: fx.Node, data: fx.Node, places: Tensor) -> Tensor:
        *bias, left, right = node.args
        is_turned, shape = right is data, self.values[node].shape
        _require(not node.kwargs and places.ndim > 1 and places.shape[:-2].numel() == 1)
        self._require_in_order(places.mT if is_turned else places, axis=-2)
        weights, depth = self._operand(left if is_turned else right), places.numel() // self.rows
        matrix = (w.reshape(-1, depth) if is_turned else w.reshape(depth, -1).T for w in weights)
        self.layers.append(DenseLayer(_with_bias(Operand(*matrix))))
        places = self._places(shape.numel() // self.rows, shape, is_turned)
        for each in bias:
            self._add_bias(self._by_unit(each, places))
        return places

    def _add_scaling(self, factors: Operand) -> None:
        _require(len(factors.values) <= _MOST_UNITS)
        diagonal = Operand((factors.sources + 1).diag() - 1, factors.values.diag())
        self.layers.append(DenseLayer(_with_bias(diagonal)))

    def _add_bias(self, bias: Operand) -> None:
        last = self.layers[-1] if self.layers else None
        has_bias = last and (
            last.weights.values[:, -1].any() or last.weights.sources[:, -1].max() >= 0
        )
        if last is None or last.activation != "identity" or has_bias:
            self._add_scaling(_fixed(torch.ones(len(bias.values))))
        for whole, column in zip(self.layers[-1].weights, bias, strict=True):
            whole[:, -1] = column

    def _by_unit(self, argument: Any, places: Tensor) -> Operand:
        """An operand that broadcasts to the places, and is the same in every row."""
        order, parts = places.flatten().argsort(), []
        for part in self._operand(argument):
            rows = part.expand(places.shape).flatten()[order].view(self.rows, -1)
            _require(bool((rows == rows[0]).all()))
            parts.append(rows[0].clone())
        return Operand(*parts)

    def _operand(self, argument: Any) -> Operand:
        _require(argument not in self.varying)
        if argument not in self.sampled:
            return _fixed(torch.as_tensor(self.values.get(argument, argument)))
        # Whatever transposes or slices it has been through show in its strides.
        value, whole = self.values[argument], self.position.untyped_storage()
        _require(value.untyped_storage().data_ptr() == whole.data_ptr())
        sources = torch.arange(len(self.position))
        return Operand(
            sources.as_strided(value.shape, value.stride(), value.storage_offset()), value
        )

    def _places(self, units: int, shape: torch.Size, is_turned: bool = False) -> Tensor:
        places = torch.arange(self.rows * units).view(self.rows, units)
        return (places.T if is_turned else places).reshape(shape)

    def _require_in_order(self, places: Tensor, axis: int = 0) -> None:
        _require(places.ndim > 0 and places.shape[axis] == self.rows)
        _require(torch.equal(places.flatten(), torch.arange(places.numel())))

    def _computing(self, wanted: fx.Node, is_turned: bool) -> Callable[..., Tensor]:
        self.nodes[-1].args = (wanted,)
        for node in reversed(self.nodes[1:-1]):
            if node in self.sampled:
                self.graph.graph.erase_node(node)
        self.graph.graph.eliminate_dead_code()
        self.graph.recompile()
        forward, position, rows = self.graph.forward, self.position, self.rows

        def features(*batch: Tensor) -> Tensor:
            found = forward(position, *batch)
            return (found.mT if is_turned else found).reshape(rows, -1)

        return features


def _fixed(values: Tensor) -> Operand:
    return Operand(torch.full(values.shape, -1), values.float())


def _with_bias(matrix: Operand) -> Operand:
    zeros = _fixed(torch.zeros(len(matrix.values), 1))
    return Operand(*(torch.cat(pair, 1) for pair in zip(matrix, zeros, strict=True)))


def _activation(node: fx.Node, varying: set[fx.Node]) -> tuple[str, float] | None:
    """Its name in ``kernels.dense.activations``, and its setting."""
    settings: list[Any] = [*node.args[1:], *node.kwargs.values()]
    match _name(node), settings:
        case ("relu", []) | ("clamp" | "clamp_min", [0]):
            return "leaky_relu", 0.0
        case "leaky_relu", [] | [_]:
            return "leaky_relu", float(settings[0]) if settings else 0.01
        case "tanh" | "sigmoid" | "silu" | "gelu" as name, [] | ["none"]:
            return name, 0.0
        case "mul", [_] if len(varying.intersection(node.all_input_nodes)) == 2:
            return "silu", 0.0
        case "gelu", ["tanh"]:
            return "gelu_tanh", 0.0
        case "elu" | "softplus" as name, [] | [_]:
            return name, float(settings[0]) if settings else 1.0
        case "softplus", [beta, threshold] if threshold >= _SOFTPLUS_IS_LINEAR:
            return "softplus", float(beta)
    return None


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
