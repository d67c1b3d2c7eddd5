"""Lays a dense network and its data out in memory, as the compiled gradient reads them."""

import ctypes
import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import jit
from . import activations, gradient, penalties, terms
from .gradient import LAYER, PENALTY, TILE, WORK
from .lanes import LANES
from .parts import DenseParts, Operand, Penalty
from .products import PANEL, ROW_BLOCK, SIDE

_Evaluate = ctypes.CFUNCTYPE(ctypes.c_double, *3 * [ctypes.c_int64])
_LoadRows = ctypes.CFUNCTYPE(None, *2 * [ctypes.c_int64])


class DenseLoss:
    """What all chains share. ``size`` is the position's, and ``batch_size`` None for all rows."""

    def __init__(self, parts: DenseParts, size: int, batch_size: int | None) -> None:
        self.evaluate = jit.address_of(gradient.evaluate, "float64(int64, int64, int64)")
        self.load_rows = jit.address_of(gradient.load_rows, "void(int64, int64)")
        ones = torch.ones_like(parts.counts[:, None])
        columns = [parts.features, ones, *parts.known, parts.counts[:, None]]
        padding = [column[:1] for column in columns]
        padding[2], padding[-1] = 0 * padding[2], 0 * padding[-1]
        self._table = torch.cat(
            [torch.cat([c.float() for c in own], 1) for own in (columns, padding)]
        )

        self.record = record = np.zeros((), WORK)
        self._lay_out(parts)
        record["size"], record["rows"] = size, batch_size or len(parts.counts)
        record["terms"], record["targets"] = terms.address_of(parts.family), parts.known[0].shape[1]
        record["table"], record["table_rows"] = self._table.data_ptr(), len(self._table)
        record["columns"] = self._table.shape[1]
        self._tiles = None
        if batch_size is None:
            self._tiles = self.tiles()
            record["tiles"], rows = self._tiles.data_ptr(), torch.arange(len(parts.counts))
            _LoadRows(self.load_rows)(record.ctypes.data, rows.data_ptr())
            self._table = self._table[:0].clone()

    def tiles(self) -> Tensor:
        """Room for the rows of one gradient: everyone's, if those are all the rows."""
        size = _rounded(int(self.record["rows"]), TILE) * int(self.record["columns"])
        size += ROW_BLOCK * TILE  # Products read whole blocks, past the last input.
        return _zeros(size) if self._tiles is None else self._tiles

    def _lay_out(self, parts: DenseParts) -> None:
        """The memory holds operands, their gradients, the layers' values and their slopes."""
        operands: list[Operand] = []

        def place(operand: Operand) -> int:
            start = sum(len(each.sources) for each in operands)
            operands.append(_padded(Operand(*(part.flatten() for part in operand)), LANES))
            return 4 * start

        def fixed(*values: float) -> Operand:
            return Operand(torch.full((len(values),), -1), torch.tensor(values))

        place(fixed(1.0, 0.0))  # A one to repeat, and room for another such number.
        self._layers = layers = np.zeros(len(parts.layers), LAYER)
        for own, layer in zip(layers, parts.layers, strict=True):
            units, columns = layer.weights.sources.shape
            own["units"], own["inputs"] = units, columns - 1
            if layer is parts.layers[-1] and units <= 2:
                own["stride"] = _rounded(columns, ROW_BLOCK)
                own["weights"] = place(_padded(layer.weights, ROW_BLOCK))
                continue
            own["stride"] = _rounded(columns, SIDE)
            own["weights"] = place(_in_panels(_padded(layer.weights, SIDE)))
            own["setting"] = place(fixed(layer.setting))
            own["forward"] = activations.address_of(layer.activation)
        record = self.record
        record["parameters"] = place(parts.parameters)
        record["parameter_count"] = extra = parts.parameters.sources.numel()

        self._constants = [_constants(each, parts.num_data) for each in parts.penalties]
        self._penalties = np.zeros(len(parts.penalties), PENALTY)
        for own, each, table in zip(self._penalties, parts.penalties, self._constants, strict=True):
            own["stage"], own["constants"] = penalties.address_of(each.family), table.data_ptr()
            own["values"], own["width"] = place(Operand(each.sources, each.centre)), table.shape[1]

        record["scattered"] = sum(int((each.sources >= 0).sum()) for each in operands)
        for own, layer in zip(layers[1:], parts.layers[1:], strict=True):
            own["transposed"] = place(_in_panels(Operand(*(t[:, :-1].T for t in layer.weights))))
        sources, values = (torch.cat(each) for each in zip(*operands, strict=True))
        places = (sources >= 0).nonzero().flatten()
        self._places, self._sources = places.int(), sources[places].int()
        record["places"], record["sources"] = self._places.data_ptr(), self._sources.data_ptr()
        record["gathered"], record["sums"] = len(places), 4 * len(sources)

        # Products read and write whole blocks, past a layer's last line.
        lines = layers["units"] + ROW_BLOCK
        lines[-1] += extra
        *starts, total = itertools.accumulate(4 * TILE * lines, initial=0)
        layers["values"], record["slopes"] = 2 * record["sums"] + np.array(starts), total
        record["layers"], record["depth"] = layers.ctypes.data, len(layers)
        record["penalties"], record["penalty_count"] = (
            self._penalties.ctypes.data,
            len(self._penalties),
        )
        self.start = functional.pad(values.float(), (0, len(values) + total // 2))


class Workspace:
    """One chain's memory. Compiled code calls ``loss.evaluate`` with its ``address``."""

    def __init__(self, loss: DenseLoss) -> None:
        self.loss, self._record = loss, loss.record.copy()
        self._memory, self._tiles = loss.start.clone(), loss.tiles()
        self._record["memory"] = self._memory.data_ptr()
        self._record["tiles"] = self._tiles.data_ptr()
        self.address = self._record.ctypes.data

    def evaluate(self, position: Tensor, rows: Tensor | None = None) -> tuple[float, Tensor]:
        """The loss and its gradient. ``rows`` are a minibatch's."""
        assert position.dtype == torch.float32
        assert len(position) == int(self._record["size"])
        if rows is not None:
            rows = rows.contiguous()
            _LoadRows(self.loss.load_rows)(self.address, rows.data_ptr())
        grad = torch.empty_like(position := position.contiguous())
        evaluate = _Evaluate(self.loss.evaluate)
        return evaluate(self.address, position.data_ptr(), grad.data_ptr()), grad

    def set_parameters(self, logs: Tensor) -> None:
        """The likelihood's, as a Gibbs step has drawn them."""
        start, count = self._record["parameters"] // 4, self._record["parameter_count"]
        self._memory[start : start + count] = logs

    def stop(self) -> None:
        """From any thread. Every later loss is NaN, which soon ends whatever is running."""
        self._record["stopped"] = 1


def _zeros(size: int) -> Tensor:
    return torch.zeros(size, dtype=torch.float32, device="cpu")


def _rounded(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _padded(operand: Operand, multiple: int) -> Operand:
    """With fixed zeros at the end of its last axis."""
    more = (0, -operand.sources.shape[-1] % multiple)
    return Operand(
        functional.pad(operand.sources, more, value=-1), functional.pad(operand.values, more)
    )


def _in_panels(matrix: Operand) -> Operand:
    """From (output, input) to (panel, input, output)."""
    by_input = _padded(Operand(*(part.T for part in matrix)), PANEL)
    return Operand(*(part.unflatten(1, (-1, PANEL)).transpose(0, 1) for part in by_input))


def _constants(penalty: Penalty, num_data: int) -> Tensor:
    """Each element's weight, centre, 1/scale and shape. The padding weighs nothing."""
    lines = [torch.ones_like(penalty.centre) / num_data, penalty.centre, 1 / penalty.scale]
    table = functional.pad(
        torch.stack([*lines, penalty.shape]).float(), (0, -len(lines[0]) % LANES)
    )
    table[3, len(lines[0]) :] = 1
    return table
