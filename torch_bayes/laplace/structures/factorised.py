"""The posterior of one block, under the diagonal or the Kronecker structure."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..blocks import Jacobian
from ..covariances import HeadSpread
from .base import Normals


class Factorised(NamedTuple):
    """The block's matrix is its mean plus unit_basis·Z·input_basisᵀ, with Z ~ N(0, variances).

    A basis of None is the identity.
    """

    variances: Tensor
    unit_basis: Tensor | None = None
    input_basis: Tensor | None = None

    @property
    def writes_jacobians_out(self) -> bool:
        return False

    @property
    def has_head_spread(self) -> bool:
        return True

    def head_spread(self, inputs: Tensor, by_position: bool) -> HeadSpread | None:
        if inputs.shape[1] != 1 and not by_position:
            return None
        spectra = times(inputs, self.input_basis).square() @ self.variances.T
        return HeadSpread(spectra, self.unit_basis)

    def rotated(self, jacobians: Sequence[Jacobian]) -> Jacobian:
        [(inputs, grads)] = jacobians
        return Jacobian(times(inputs, self.input_basis), times(grads, self.unit_basis))

    def draw(self, normal: Normals) -> list[Tensor]:
        matrix = normal(self.variances) * self.variances.sqrt()
        if self.unit_basis is not None:
            matrix = self.unit_basis @ matrix
        return [matrix if self.input_basis is None else matrix @ self.input_basis.T]


def times(rows: Tensor, basis: Tensor | None) -> Tensor:
    return rows if basis is None else rows @ basis
