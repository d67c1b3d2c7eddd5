"""The whole Gauss-Newton matrix of all blocks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...likelihoods.hessians import OutputHessian
from ..blocks import SLICE, Block, Jacobian
from ..covariances import BlockSpread
from .base import Account, Quadratic, Structure, add_gram, mirror, weighted_parts
from .correlated import Correlated, as_matrices, as_vector, factorise, flat_rows


class Dense(Correlated):
    """With I + D^−½·H·D^−½ = L·Lᵀ, the root is R = L⁻ᵀ."""

    def __init__(self, blocks: Sequence[Block], prior_stds: Tensor, cholesky: Tensor) -> None:
        super().__init__(blocks, prior_stds)
        self.cholesky = cholesky

    @functools.cached_property
    def covariance(self) -> Tensor:
        with torch.inference_mode(False):
            inverse = torch.cholesky_inverse(self.cholesky)
            inverse = inverse if inverse.is_contiguous() else inverse.T
            return inverse.mul_(self.prior_stds).mul_(self.prior_stds.unsqueeze(1))

    @property
    def has_head_spread(self) -> bool:
        return True

    def head_spread(self, inputs: Tensor, by_position: bool) -> BlockSpread | None:
        """In a C-th of the work of whitening the head's J."""
        if inputs.shape[1] != 1:
            return None
        [block], parts = self.blocks, []
        for rows in inputs[:, 0].double().split(max(1, SLICE // (block.units * block.size))):
            pulled = self.covariance.view(-1, block.inputs) @ rows.T
            pulled = pulled.view(block.units, block.inputs, block.units, -1)
            parts.append(torch.einsum("ni,cidn->ncd", rows, pulled))
        return BlockSpread(torch.cat(parts).to(inputs.dtype))

    def times_root(self, rows: Tensor, transposed: bool) -> Tensor:
        factor = self.cholesky.T if transposed else self.cholesky
        return torch.linalg.solve_triangular(factor, rows.T, upper=transposed).T


class Full(Structure):
    name, aliases, is_exact, serves_head = "full", ("dense",), True, True

    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        size = sum(block.size for block in blocks)
        return {"matrix": (parts, size, size)}

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        for rows in flat_rows(jacobians):
            add_gram(self.tensors["matrix"][part], rows.flatten(0, 1))

    def add_head(self, inputs: Tensor, hessian: OutputHessian, part: int) -> None:
        """Σ Λ ⊗ a·aᵀ, in a C-th of the work that Λ's C columns would take."""
        [block], total = self.blocks, self.tensors["matrix"][part]
        inputs, diagonal = inputs.flatten(0, 1).double(), hessian.diagonal.flatten(0, 1)
        for unit in range(block.units):
            own = slice(unit * block.inputs, (unit + 1) * block.inputs)
            add_gram(total[own, own], diagonal[:, unit, None].sqrt() * inputs)
        if hessian.rank_one is not None:
            step = max(1, 2 * SLICE // block.size)
            for probs, rows in zip(
                hessian.rank_one.flatten(0, 1).split(step), inputs.split(step), strict=True
            ):
                add_gram(total, (probs.unsqueeze(2) * rows.unsqueeze(1)).flatten(1), sign=-1)

    def finish(self) -> None:
        mirror(self.tensors["matrix"])

    @classmethod
    def cube(cls, blocks: Sequence[Block], rows: int) -> float:
        return sum(block.size for block in blocks) ** 3 / 8  # Cholesky's is that much quicker.

    def quadratic(self, scales: Tensor, dtype: torch.dtype) -> Quadratic:
        matrix = weighted_parts(self.tensors["matrix"], scales)  # Rounded, it could be indefinite.

        def value(matrices: Sequence[Tensor]) -> Tensor:
            vector = as_vector(matrices, self.blocks).double()
            return (vector @ matrix @ vector).to(dtype)

        return value

    def account(self, prior: Sequence[Tensor], scales: Tensor, by_input: bool) -> Account:
        posterior = self.posterior(prior, scales, torch.float64)
        covariance = posterior.covariance
        gammas = (1 - covariance.diagonal() / posterior.prior_stds.square()).clamp(min=0)
        part_gammas = gammas.sum().unsqueeze(0)
        if len(parts := self.tensors["matrix"]) > 1:
            part_gammas = scales * (parts.flatten(1) @ covariance.flatten())
        log_determinant = 2 * posterior.cholesky.diagonal().log().sum()
        return Account(log_determinant, as_matrices(gammas, self.blocks), part_gammas)

    def posterior(self, prior: Sequence[Tensor], scales: Tensor, dtype: torch.dtype) -> Dense:
        stds = as_vector(prior, self.blocks).rsqrt()
        whitened = weighted_parts(self.tensors["matrix"], scales).mul_(stds).mul_(stds.unsqueeze(1))
        return Dense(self.blocks, stds, factorise(whitened))

    def solve(self, prior: Sequence[Tensor], scales: Tensor, vector: Tensor) -> Tensor:
        return self.posterior(prior, scales, torch.float64).solve(vector)

    def diagonal(self) -> Tensor:
        return self.tensors["matrix"].diagonal(dim1=1, dim2=2).sum(0)
