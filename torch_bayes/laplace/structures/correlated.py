"""What the two exact structures share: one posterior over all blocks, as one vector."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..blocks import SLICE, Block, Jacobian
from .base import BlockPosterior, Normals


class Correlated(BlockPosterior):
    """The covariance is D^−½·R·Rᵀ·D^−½, for D = diag(α) and a root R. It stays in float64."""

    def __init__(self, blocks: Sequence[Block], prior_stds: Tensor) -> None:
        self.blocks, self.prior_stds = blocks, prior_stds

    @property
    def variances(self) -> Tensor:
        return torch.ones_like(self.prior_stds).unsqueeze(1)

    def times_root(self, rows: Tensor, transposed: bool) -> Tensor:
        """rows·R, or rows·Rᵀ."""
        raise NotImplementedError

    def rotated(self, jacobians: Sequence[Jacobian]) -> Jacobian:
        rows = torch.cat(list(flat_rows(jacobians))) * self.prior_stds
        whitened = self.times_root(rows.flatten(0, 1), transposed=False)
        return Jacobian.of_column(whitened.reshape(rows.shape).transpose(0, 1))

    def draw(self, normal: Normals) -> list[Tensor]:
        whitened = self.times_root(normal(self.variances.T), transposed=True)
        return as_matrices(whitened[0] * self.prior_stds, self.blocks)

    def solve(self, vector: Tensor) -> Tensor:
        """The covariance times a vector."""
        half = self.times_root((vector * self.prior_stds).unsqueeze(0), transposed=False)
        return self.times_root(half, transposed=True)[0] * self.prior_stds


def flat_rows(jacobians: Sequence[Jacobian]) -> Iterator[Tensor]:
    """The blocks side by side in float64, a few examples at a time: (rows, directions, size)."""
    directions, examples = jacobians[0].grads.shape[:2]
    size = sum(each.inputs.shape[2] * each.grads.shape[3] for each in jacobians)
    step = max(1, 2 * SLICE // (directions * size))
    for start in range(0, examples, step):
        rows = slice(start, start + step)
        wide = (Jacobian(j.inputs[rows].double(), j.grads[:, rows].double()) for j in jacobians)
        yield torch.cat([each.written_out().flatten(2) for each in wide], 2)


def factorise(whitened: Tensor) -> Tensor:
    """The Cholesky factor of I + ``whitened``, which it overwrites."""
    whitened.diagonal().add_(1)
    cholesky, failed = torch.linalg.cholesky_ex(whitened)
    if failed:
        raise FloatingPointError(
            "The curvature exceeds the prior precision by more than float64 can resolve. Raise "
            "prior_precision, or standardise the inputs and targets."
        )
    return cholesky


def as_vector(matrices: Sequence[Tensor], blocks: Sequence[Block]) -> Tensor:
    pairs = zip(matrices, blocks, strict=True)
    return torch.cat([each.expand(block.units, block.inputs).flatten() for each, block in pairs])


def as_matrices(vector: Tensor, blocks: Sequence[Block]) -> list[Tensor]:
    pairs = zip(vector.split([block.size for block in blocks]), blocks, strict=True)
    return [part.reshape(block.units, block.inputs) for part, block in pairs]
