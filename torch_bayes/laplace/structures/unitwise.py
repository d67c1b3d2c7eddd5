"""Kronecker factors whose factor for the units is diagonal: diag(G) ⊗ A.

Each unit's weights are then independent of the other units', so time and memory are linear in the
number of units. It is meant for a last layer with thousands of classes.
"""

from collections.abc import Sequence

from torch import Tensor

from ...likelihoods.hessians import OutputHessian
from ..blocks import Block, Jacobian
from .base import weighted_parts
from .kronecker import Kronecker


class Unitwise(Kronecker):
    name = "unitwise"

    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        return Kronecker.layout(blocks, parts) | {"units": (parts, blocks[0].units)}

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        self.tensors["units"][part] += jacobians[0].grads.square().sum((0, 1, 2))

    def add_head(self, inputs: Tensor, hessian: OutputHessian, part: int) -> None:
        self.tensors["units"][part] += hessian.whole_diagonal().sum((0, 1))

    def _finish_units(self) -> None:
        """A diagonal has no triangle to mirror."""

    def _unit_diagonals(self, basis: Tensor | None) -> Tensor:
        return self.tensors["units"]

    def _unit_eigen(self, scales: Tensor) -> tuple[Tensor, None]:
        return weighted_parts(self.tensors["units"], scales), None
