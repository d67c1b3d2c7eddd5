"""What every structure of the curvature offers."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ...checks import all_finite
from ..blocks import Block, Jacobian
from ..outputs import OutputHessian

COPIES = 3
"""Of a curvature, in memory at once: the sums, their factorisation, and an inverse or workspace."""

_STRIP = 256


class Account(NamedTuple):
    """What the evidence needs of the posterior precision A = H + diag(α).

    Attributes:
        log_determinant: log|A| − Σ log α.
        gammas: For each block, the diagonal of A⁻¹H, or its sums over the units.
        part_gammas: tr(A⁻¹Hₚ) for each part of H.
    """

    log_determinant: Tensor
    gammas: list[Tensor]
    part_gammas: Tensor


class BlockPosterior(Protocol):
    """A Gaussian over some blocks, whose coordinates are independent in a basis of its own."""

    @property
    def variances(self) -> Tensor:
        """The variances of those coordinates, (units, inputs)."""

    def rotated(self, jacobians: Sequence[Jacobian]) -> Jacobian:
        """The blocks' Jacobian with respect to those coordinates."""

    def draw(self, generator: torch.Generator) -> list[Tensor]:
        """A deviation from the mean, as a matrix for each block."""


class Structure:
    """The Gauss-Newton matrix H = Σₚ scaleₚ·Hₚ of some blocks, summed over the data in float64.

    H has one part, or one for each Gaussian output, so that each noise level can change later.
    ``prior`` is each block's α, as ``Block.join`` gives it.
    """

    serves_head: ClassVar[bool] = True

    def __init__(self, blocks: Sequence[Block], tensors: dict[str, Tensor]) -> None:
        self.blocks, self.tensors = list(blocks), tensors

    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        """The shapes of ``tensors``, which start as zeros."""
        raise NotImplementedError

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        """Add JᵀJ, for Jacobians along columns of Λ's square root."""
        raise NotImplementedError

    def add_head(self, inputs: Tensor, hessian: OutputHessian, part: int) -> None:
        """Add JᵀΛJ in closed form for a layer that gives the outputs, if ``serves_head``."""
        raise NotImplementedError

    def add_inputs(self, inputs: Tensor) -> None:
        """Note a factored block's inputs, (rows, inputs), once for all directions."""

    def is_finite(self) -> bool:
        return all_finite(self.tensors.values())

    def finish(self) -> None:
        """Called when all the data are in."""

    def account(self, prior: Sequence[Tensor], scales: Tensor, by_input: bool) -> Account:
        """Without ``by_input``, only each parameter's total of ``gammas`` need be right."""
        raise NotImplementedError

    def posterior(
        self, prior: Sequence[Tensor], scales: Tensor, dtype: torch.dtype
    ) -> BlockPosterior:
        raise NotImplementedError


def weighted_parts(parts: Tensor, scales: Tensor) -> Tensor:
    """Σₚ scaleₚ·partₚ, as a new tensor."""
    return parts[0] * scales[0] if len(parts) == 1 else torch.tensordot(scales, parts, 1)


def add_gram(total: Tensor, rows: Tensor, sign: int = 1) -> None:
    """Add ±rowsᵀ·rows to the lower triangle of ``total``, which is nearly half the work.

    In float32 the rounding of a large eigenvalue can exceed the prior precision, and would then
    pass for knowledge of directions that the data leave open. So the product is in float64.
    """
    rows, width = rows.double(), len(total)
    strips = max(1, round(width / (_STRIP // 2 if width < 4 * _STRIP else _STRIP)))
    step = -(-width // strips) if rows.is_cpu else width
    for start in range(0, width, step):
        strip, upto = slice(start, start + step), slice(start + step)
        total[strip, upto].addmm_(rows[:, strip].T, rows[:, upto], alpha=sign)


def mirror(matrices: Tensor) -> None:
    """Copy lower triangles into the upper ones, a strip at a time so as to need no second copy."""
    for start in range(0, matrices.shape[-1], _STRIP):
        strip = slice(start, start + _STRIP)
        matrices[..., :start, strip] = matrices[..., strip, :start].mT
        corner = matrices[..., strip, strip]
        corner.copy_(corner.tril() + corner.tril(-1).mT)


def normal(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)
