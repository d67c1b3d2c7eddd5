"""The whole Gauss-Newton matrix as H = BᵀB, for fewer targets than weights.

B has a row for each target. All that is needed of H follows from the small Gram matrix B·D⁻¹·Bᵀ,
by the determinant lemma and Woodbury's identity.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ...checks import all_finite, check_fits
from ..blocks import Block, Jacobian
from .base import COPIES, Account, Quadratic, Structure
from .correlated import Correlated, as_matrices, as_vector, factorise, flat_rows

_ROUNDING = 1e-14  # Of an eigenvalue, as a share of the largest.


class LowRank(Correlated):
    """With I + B·Bᵀ = L·Lᵀ for whitened rows B, R = I − Bᵀ·L⁻ᵀ·(L + I)⁻¹·B."""

    def __init__(self, blocks: Sequence[Block], prior_stds: Tensor, rows: Tensor) -> None:
        super().__init__(blocks, prior_stds)
        self.rows, self.cholesky = rows, factorise(rows @ rows.T)
        self._shifted = self.cholesky.clone()
        self._shifted.diagonal().add_(1)

    def times_root(self, rows: Tensor, transposed: bool) -> Tensor:
        first, second = (
            (self._shifted, self.cholesky) if transposed else (self.cholesky, self._shifted)
        )
        solved = torch.linalg.solve_triangular(first, self.rows @ rows.T, upper=False)
        return rows - torch.linalg.solve_triangular(second.T, solved, upper=True).T @ self.rows


class Gram(Structure):
    name, is_exact, grows_with_data = "gram", True, True

    def __init__(self, blocks: Sequence[Block], tensors: dict[str, Tensor]) -> None:
        super().__init__(blocks, tensors)
        self._pending: list[tuple[Tensor, int]] = []
        self._count = 0

    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        return {"rows": (0, sum(block.size for block in blocks)), "parts": (0, parts)}

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        self._count += jacobians[0].grads.shape[:2].numel()
        self._check_room(self._count)
        self._pending += [(rows.flatten(0, 1), part) for rows in flat_rows(jacobians)]

    def is_finite(self) -> bool:
        return all_finite(rows for rows, _ in self._pending)

    def finish(self) -> None:
        one_hots = torch.eye(self.tensors["parts"].shape[1]).to(self.tensors["parts"])
        parts = (one_hots[part].expand(len(rows), -1) for rows, part in self._pending)
        self.tensors["parts"] = torch.cat([self.tensors["parts"], *parts])
        self.tensors["rows"] = torch.cat([self.tensors["rows"], *(r for r, _ in self._pending)])
        self._pending = []

    def joined(self, other: Self, share: float) -> Self:
        self._check_room(len(self.tensors["rows"]) + len(other.tensors["rows"]))
        both = {name: torch.cat([own, other.tensors[name]]) for name, own in self.tensors.items()}
        return type(self)(self.blocks, both)

    def emptied(self) -> Self:
        return type(self)(self.blocks, {name: own[:0] for name, own in self.tensors.items()})

    def blended(self, other: Self, scale: float) -> Self:
        """Both have their rows in the span of the same Jacobians, so half of them can go."""
        self._check_room(len(self.tensors["rows"]) + len(other.tensors["rows"]))
        rows = torch.cat([self.tensors["rows"], other.tensors["rows"] * scale**0.5]) * 0.5**0.5
        values, vectors = torch.linalg.eigh(rows @ rows.T)
        rows = vectors[:, values > _ROUNDING * values[-1]].T @ rows
        return type(self)(self.blocks, {"rows": rows, "parts": rows.new_ones(len(rows), 1)})

    @classmethod
    def cube(cls, blocks: Sequence[Block], rows: int) -> float:
        return rows**2 * (rows + sum(block.size for block in blocks)) / 8

    def quadratic(self, scales: Tensor, dtype: torch.dtype) -> Quadratic:
        rows = (self.tensors["rows"] * (self.tensors["parts"] @ scales.sqrt())[:, None]).to(dtype)
        return lambda matrices: (rows @ as_vector(matrices, self.blocks)).square().sum()

    def account(self, prior: Sequence[Tensor], scales: Tensor, by_input: bool) -> Account:
        posterior = self.posterior(prior, scales, torch.float64)
        cholesky = posterior.cholesky
        gammas = (
            torch.linalg.solve_triangular(cholesky, posterior.rows, upper=False).square_().sum(0)
        )
        by_row = 1 - torch.cholesky_inverse(cholesky).diagonal()
        log_determinant = 2 * cholesky.diagonal().log().sum()
        part_gammas = by_row @ self.tensors["parts"]
        return Account(log_determinant, as_matrices(gammas, self.blocks), part_gammas)

    def posterior(self, prior: Sequence[Tensor], scales: Tensor, dtype: torch.dtype) -> LowRank:
        stds, factors = as_vector(prior, self.blocks).rsqrt(), self.tensors["parts"] @ scales.sqrt()
        return LowRank(self.blocks, stds, (self.tensors["rows"] * stds).mul_(factors.unsqueeze(1)))

    def solve(self, prior: Sequence[Tensor], scales: Tensor, vector: Tensor) -> Tensor:
        return self.posterior(prior, scales, torch.float64).solve(vector)

    def diagonal(self) -> Tensor:
        return self.tensors["rows"].square().sum(0)

    def _check_room(self, count: int) -> None:
        size, device = self.tensors["rows"].shape[1], self.tensors["rows"].device
        what, fix = f'structure="gram" for {count:,} targets', 'Use "kron", or mc_samples=1.'
        check_fits(COPIES * 8 * count * (size + count), what, fix, device)
