"""Λ, the Hessian of a negative log-likelihood in the outputs, in forms that give a square root."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor


@dataclasses.dataclass
class OutputHessian:
    """Λ = diag(diagonal) − r·rᵀ at each position, in float64.

    Attributes:
        diagonal: (n, positions, K).
        counted: The positions that have a target, (n, positions).
        rank_one: r, which only the softmax has. It is diagonal/√Σ diagonal.
        axis: The one on which the outputs themselves have their K.
    """

    diagonal: Tensor
    counted: Tensor
    rank_one: Tensor | None = None
    axis: int = -1

    @property
    def is_plain(self) -> bool:
        """Whether ``diagonal`` and ``rank_one`` say all, in the outputs' own order."""
        return type(self) is OutputHessian and self.axis == -1

    def whole_diagonal(self) -> Tensor:
        if self.rank_one is None:
            return self.diagonal
        return (self.diagonal - self.rank_one.square()).clamp(min=0)

    def mean_blocks(self, count: int) -> Tensor:
        """The mean Λ, (n, positions, K, K), of ``count`` draws that lie one after the other."""
        if type(self) is not OutputHessian:
            units = torch.eye(self.diagonal.shape[-1]).to(self.diagonal)[:, None, None]
            roots = self.root_times(units.expand(-1, *self.diagonal.shape))
            return _summed_squares(roots.unflatten(1, (count, -1)).flatten(0, 1)) / count
        blocks = self.diagonal.unflatten(0, (count, -1)).mean(0).diag_embed()
        if self.rank_one is None:
            return blocks
        return blocks - _summed_squares(self.rank_one.unflatten(0, (count, -1))) / count

    def scaled(self, factor: float) -> "OutputHessian":
        if type(self) is not OutputHessian:
            return DenseHessian(factor * self.mean_blocks(1), self.counted, self.axis)
        rank_one = None if self.rank_one is None else factor**0.5 * self.rank_one
        return OutputHessian(factor * self.diagonal, self.counted, rank_one, self.axis)

    def root_times(self, vectors: Tensor) -> Tensor:
        """S·v for a root S·Sᵀ = Λ, with vectors (c, n, positions, K).

        Unit vectors give S's columns, and random signs give an unbiased estimate of Λ.
        """
        scaled = self.diagonal.sqrt() * vectors
        if self.rank_one is None:
            return scaled
        probs = self.diagonal / self.diagonal.sum(-1, keepdim=True).clamp(min=1e-300)
        return scaled - probs * scaled.sum(-1, keepdim=True)

    def like(self, output: Tensor, columns: Tensor) -> Tensor:
        """What ``root_times`` gave, in the output's type and layout."""
        laid_out = columns.reshape(-1, *output.movedim(self.axis, -1).shape)
        return laid_out.movedim(-1, self.axis % output.ndim + 1).to(output.dtype)

    def of_output(self, output: int) -> Self:
        """One Gaussian output's share."""
        own = torch.arange(self.diagonal.shape[-1], device=self.diagonal.device) == output
        return dataclasses.replace(self, diagonal=self.diagonal * own)


class DenseHessian(OutputHessian):
    """From ``blocks`` (n, positions, K, K). A negative eigenvalue counts as zero."""

    def __init__(self, blocks: Tensor, counted: Tensor, axis: int = -1) -> None:
        super().__init__(blocks.diagonal(dim1=-2, dim2=-1), counted, axis=axis)
        values, vectors = torch.linalg.eigh(blocks)
        # The symmetric root, whose column for an output that counts for nothing is zero.
        self._root = vectors * values.clamp(min=0).sqrt().unsqueeze(-2) @ vectors.mT

    def root_times(self, vectors: Tensor) -> Tensor:
        return torch.einsum("npjk,cnpk->cnpj", self._root, vectors.to(self._root))


class JoinedHessian(OutputHessian):
    """Block-diagonal, for heads that lie side by side."""

    def __init__(self, parts: Sequence[OutputHessian]) -> None:
        diagonal = torch.cat([part.diagonal for part in parts], -1)
        super().__init__(diagonal, torch.ones_like(parts[0].counted))
        self._parts = parts

    def root_times(self, vectors: Tensor) -> Tensor:
        each = vectors.split([part.diagonal.shape[-1] for part in self._parts], -1)
        return torch.cat([p.root_times(v) for p, v in zip(self._parts, each, strict=True)], -1)


def _summed_squares(vectors: Tensor) -> Tensor:
    return torch.einsum("cnpj,cnpk->npjk", vectors, vectors)


def by_position(values: Tensor) -> Tensor:
    """(n, …, K) as (n, positions, K)."""
    return values.reshape(len(values), values.shape[1:-1].numel(), values.shape[-1])


def diagonal_hessian(diagonal: Tensor, mask: Tensor | None) -> OutputHessian:
    """``mask`` is that of the D targets, of which ``diagonal`` has one or more blocks."""
    flat = by_position(diagonal)
    if mask is None:
        return OutputHessian(flat, torch.ones_like(flat[..., 0], dtype=torch.bool))
    mask = mask.reshape(*flat.shape[:2], -1)
    return OutputHessian(flat.where(mask.tile(flat.shape[-1] // mask.shape[-1]), 0), mask.any(-1))
