"""The whole Gauss-Newton matrix of all blocks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..blocks import SLICE, Block, Jacobian, flat_rows
from ..outputs import OutputHessian
from .base import Account, Curvature, add_gram, mirror, normal, weighted_parts


class Correlated:
    """The posterior with precision D^½·L·Lᵀ·D^½, for D = diag(α). It stays in float64."""

    def __init__(self, blocks: Sequence[Block], cholesky: Tensor, prior_stds: Tensor) -> None:
        self.blocks, self.cholesky, self.prior_stds = blocks, cholesky, prior_stds
        self.variances = torch.ones_like(prior_stds).unsqueeze(1)

    @functools.cached_property
    def covariance(self) -> Tensor:
        inverse = torch.cholesky_inverse(self.cholesky)
        return inverse.mul_(self.prior_stds).mul_(self.prior_stds.unsqueeze(1)).contiguous()

    def rotated(self, jacobians: Sequence[Jacobian]) -> Jacobian:
        rows = flat_rows(list(jacobians)) * self.prior_stds
        whitened = torch.linalg.solve_triangular(self.cholesky, rows.flatten(0, 1).T, upper=False)
        return Jacobian.of_column(whitened.T.reshape(rows.shape).transpose(0, 1))

    def draw(self, generator: torch.Generator) -> list[Tensor]:
        noise = normal(self.variances, generator)
        whitened = torch.linalg.solve_triangular(self.cholesky.T, noise, upper=True)
        return as_matrices(whitened[:, 0] * self.prior_stds, self.blocks)

    def solve(self, vector: Tensor) -> Tensor:
        """The covariance times a vector."""
        whitened = (vector * self.prior_stds).unsqueeze(1)
        return torch.cholesky_solve(whitened, self.cholesky)[:, 0] * self.prior_stds


class Full(Curvature):
    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        size = sum(block.size for block in blocks)
        return {"matrix": (parts, size, size)}

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        total, (directions, examples) = self.tensors["matrix"][part], jacobians[0].grads.shape[:2]
        step = max(1, 2 * SLICE // (directions * len(total)))
        for start in range(0, examples, step):
            rows = slice(start, start + step)
            some = [Jacobian(each.inputs[rows], each.grads[:, rows]) for each in jacobians]
            add_gram(total, flat_rows(some).flatten(0, 1))

    def add_head(self, inputs: Tensor, hessian: OutputHessian, part: int) -> None:
        """Σ Λ ⊗ a·aᵀ, in a C-th of the work that Λ's C columns would take."""
        [block], total = self.blocks, self.tensors["matrix"][part]
        inputs, diagonal = inputs.flatten(0, 1).double(), hessian.diagonal.flatten(0, 1)
        for unit in range(block.units):
            own = slice(unit * block.inputs, (unit + 1) * block.inputs)
            add_gram(total[own, own], diagonal[:, unit, None].sqrt() * inputs)
        if hessian.probs is not None:
            step = max(1, 2 * SLICE // block.size)
            for probs, rows in zip(diagonal.split(step), inputs.split(step), strict=True):
                add_gram(total, (probs.unsqueeze(2) * rows.unsqueeze(1)).flatten(1), sign=-1)

    def finish(self) -> None:
        mirror(self.tensors["matrix"])

    def account(self, prior: Sequence[Tensor], scales: Tensor, by_input: bool) -> Account:
        posterior = self.posterior(prior, scales, torch.float64)
        covariance = posterior.covariance
        gammas = (1 - covariance.diagonal() / posterior.prior_stds.square()).clamp(min=0)
        part_gammas = gammas.sum().unsqueeze(0)
        if len(parts := self.tensors["matrix"]) > 1:
            part_gammas = scales * (parts.flatten(1) @ covariance.flatten())
        log_determinant = 2 * posterior.cholesky.diagonal().log().sum()
        return Account(log_determinant, as_matrices(gammas, self.blocks), part_gammas)

    def posterior(self, prior: Sequence[Tensor], scales: Tensor, dtype: torch.dtype) -> Correlated:
        stds = as_vector(prior, self.blocks).rsqrt()
        whitened = weighted_parts(self.tensors["matrix"], scales).mul_(stds).mul_(stds.unsqueeze(1))
        whitened.diagonal().add_(1)
        cholesky, failed = torch.linalg.cholesky_ex(whitened)
        if failed:
            raise FloatingPointError(
                "The curvature exceeds the prior precision by more than float64 can resolve. "
                "Raise prior_precision, or standardise the inputs and targets."
            )
        return Correlated(self.blocks, cholesky, stds)


def as_vector(matrices: Sequence[Tensor], blocks: Sequence[Block]) -> Tensor:
    pairs = zip(matrices, blocks, strict=True)
    return torch.cat([each.expand(block.units, block.inputs).flatten() for each, block in pairs])


def as_matrices(vector: Tensor, blocks: Sequence[Block]) -> list[Tensor]:
    pairs = zip(vector.split([block.size for block in blocks]), blocks, strict=True)
    return [part.reshape(block.units, block.inputs) for part, block in pairs]
