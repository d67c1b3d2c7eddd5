"""The exact diagonal of one block's Gauss-Newton matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...likelihoods.hessians import OutputHessian
from ..blocks import Block, Jacobian
from .base import Account, Quadratic, Structure, weighted_parts
from .factorised import Factorised


class Diagonal(Structure):
    name, aliases, serves_head = "diag", ("diagonal",), True

    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        return {"diagonal": (parts, blocks[0].units, blocks[0].inputs)}

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        [jacobian], total = jacobians, self.tensors["diagonal"][part]
        if jacobian.positions == 1:  # The square of an outer product is that of its factors.
            total += jacobian.grads.square().sum((0, 2)).T @ jacobian.inputs[:, 0].square()
            return
        for rows, count in jacobian.row_slices():
            for units in jacobian.unit_slices(count):
                total[units] += jacobian.written_out(rows, units).square_().sum((0, 1))

    def add_head(self, inputs: Tensor, hessian: OutputHessian, part: int) -> None:
        squares = inputs.flatten(0, 1).double().square()
        self.tensors["diagonal"][part].addmm_(hessian.whole_diagonal().flatten(0, 1).T, squares)

    def quadratic(self, scales: Tensor, dtype: torch.dtype) -> Quadratic:
        diagonal = weighted_parts(self.tensors["diagonal"], scales).to(dtype)
        return lambda matrices: (diagonal * matrices[0].square()).sum()

    def account(self, prior: Sequence[Tensor], scales: Tensor, by_input: bool) -> Account:
        parts = self.tensors["diagonal"]
        curvature = weighted_parts(parts, scales)
        variances = (curvature + prior[0]).reciprocal_()
        part_gammas = scales * (parts.flatten(1) @ variances.flatten())
        gammas = variances.mul_(curvature)
        return Account(curvature.div_(prior[0]).log1p_().sum(), [gammas], part_gammas)

    def posterior(self, prior: Sequence[Tensor], scales: Tensor, dtype: torch.dtype) -> Factorised:
        precision = weighted_parts(self.tensors["diagonal"], scales).add_(prior[0])
        return Factorised(precision.reciprocal_().to(dtype))
