"""Parameters as matrices, and their Jacobians as two small factors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SLICE = 1 << 21
"""The most elements of a Jacobian that are written out at once, where it can be cut that small."""


class Block(NamedTuple):
    """Parameters that form one matrix, of shape (units, inputs).

    Attributes:
        shapes: The parameters' names and shapes.
        layer: The module that BackPACK watches, or None where ``torch.func`` stands in.
        factored: Whether the matrix is [weight | bias] of a Linear layer or a convolution.
            Otherwise it is one parameter, as a column.
        shared: Whether the layer runs several times in a forward pass.
    """

    shapes: dict[str, tuple[int, ...]]
    layer: str | None = None
    factored: bool = False
    shared: bool = False

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def units(self) -> int:
        return next(iter(self.shapes.values()))[0] if self.factored else self.size

    @property
    def inputs(self) -> int:
        return self.size // self.units

    @property
    def has_weight(self) -> bool:
        return self.factored and any(len(shape) > 1 for shape in self.shapes.values())

    @property
    def has_bias(self) -> bool:
        return self.factored and any(len(shape) == 1 for shape in self.shapes.values())

    def join(self, values: Mapping[str, Tensor]) -> Tensor:
        """The matrix of values that broadcast to the parameters: one row, if all rows are alike."""
        own = [(values[name], shape) for name, shape in self.shapes.items()]
        if not self.factored:
            [(value, shape)] = own
            return value.expand(shape).reshape(-1, 1)
        varies = any(value.ndim == len(shape) and len(value) > 1 for value, shape in own)
        rows = self.units if varies else 1
        return torch.cat([v.expand(rows, *shape[1:]).reshape(rows, -1) for v, shape in own], 1)

    def split(self, matrix: Tensor) -> dict[str, Tensor]:
        """The reverse of ``join``."""
        if not self.factored:
            return {name: matrix.reshape(shape) for name, shape in self.shapes.items()}
        parts = matrix.split([math.prod(shape[1:]) for shape in self.shapes.values()], 1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(len(matrix), *shape[1:]) for (name, shape), part in pairs}

    def jacobian(self, gradients: Sequence[Tensor]) -> "Jacobian":
        """From each parameter's gradients, (directions, examples, size)."""
        if not self.factored:
            return Jacobian.of_column(gradients[0])
        # Each input is a position of its own.
        grads = torch.cat([each.unflatten(2, (self.units, -1)) for each in gradients], 3).mT
        identity = torch.eye(self.inputs, dtype=grads.dtype, device=grads.device)
        return Jacobian(identity.expand(grads.shape[1], -1, -1), grads)


class Jacobian(NamedTuple):
    """For each direction c in the outputs of each example n, the gradient of a block's matrix:

        J[c, n] = Σ_t grads[c, n, t] ⊗ inputs[n, t]

    Positions t are a convolution's patches, a sequence's tokens, or a shared layer's calls.
    """

    inputs: Tensor
    grads: Tensor

    @classmethod
    def of_column(cls, gradients: Tensor) -> "Jacobian":
        """From gradients that have no factors: (directions, examples, size)."""
        return cls(gradients.new_ones(gradients.shape[1], 1, 1), gradients.unsqueeze(2))

    @property
    def positions(self) -> int:
        return self.inputs.shape[1]

    def written_out(self, rows: slice = slice(None), units: slice = slice(None)) -> Tensor:
        """J for some examples and units: (examples, directions, units, inputs)."""
        grads = self.grads[:, rows, :, units].permute(1, 0, 3, 2)
        return (grads.flatten(1, 2) @ self.inputs[rows]).unflatten(1, grads.shape[1:3])

    def unit_slices(self, examples: int) -> Iterator[slice]:
        """Slices of the units in which J of that many examples is small."""
        directions, _, _, units = self.grads.shape
        step = max(1, SLICE // (examples * directions * self.inputs.shape[2]))
        return (slice(start, start + step) for start in range(0, units, step))

    def row_slices(self) -> Iterator[tuple[slice, int]]:
        """Slices of the examples in which J is small, with their greatest length."""
        directions, examples, _, units = self.grads.shape
        step = max(1, min(examples, SLICE // (directions * units * self.inputs.shape[2])))
        return ((slice(start, start + step), step) for start in range(0, examples, step))
