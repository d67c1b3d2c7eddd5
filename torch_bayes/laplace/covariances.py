"""The covariance J·Σ·Jᵀ of the outputs, from Jacobians that stay in factors.

In a posterior's own basis the weights are independent with variances v. For a layer with one
position, J = g ⊗ a, and so it adds Σₖ g_ck·g_dk·(Σᵢ aᵢ²·vₖᵢ) to the covariance of outputs c and d.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import check_fits
from ..prediction.gaussian import square_root
from .blocks import SLICE, Jacobian

_FEW_POSITIONS = 16


class Spread:
    """The variances of some examples' K outputs each, (n, K), and nothing more."""

    #: Whether the covariances among an example's outputs are known too.
    whole = False

    def __init__(self, variances: Tensor) -> None:
        self.variances = variances

    def blocks(self) -> Iterator[Tensor]:
        """Those covariances, as successive tensors (rows, K, K)."""
        raise NotImplementedError

    def deviations(self, rows: slice, normals: Tensor) -> Tensor:
        """Draws (S, rows, K) about the mean, from standard normals (S, K) or (S, rows, K)."""
        raise NotImplementedError

    def independent(self, output: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Draws (count, *output.shape), for which each example has normals of its own."""
        normals = torch.randn(count, *output.flatten(1).shape, generator=generator, device="cpu")
        return self.deviations(slice(None), normals.to(output)).reshape(count, *output.shape)


class BlockSpread(Spread):
    whole = True

    def __init__(self, covariances: Tensor) -> None:
        super().__init__(covariances.diagonal(dim1=1, dim2=2).clamp(min=0))
        self.covariances = covariances

    def blocks(self) -> Iterator[Tensor]:
        yield self.covariances

    def deviations(self, rows: slice, normals: Tensor) -> Tensor:
        given = "sk" if normals.ndim == 2 else "snk"
        return torch.einsum(f"{given},nck->snc", normals, self._root[rows])

    @functools.cached_property
    def _root(self) -> Tensor:
        return square_root(self.covariances)


class HeadSpread(Spread):
    """At each position alone, the covariance is basis·diag(spectrum)·basisᵀ.

    That takes C numbers a position in place of C².
    """

    def __init__(self, spectra: Tensor, basis: Tensor | None) -> None:
        self.spectra, self.basis, self.whole = spectra, basis, spectra.shape[1] == 1
        variances = self.spectra
        if self.basis is not None:
            strips = self.basis.split(max(1, SLICE // len(self.basis)))
            variances = torch.cat([self.spectra @ strip.square().T for strip in strips], -1)
        super().__init__(variances.flatten(1))

    def blocks(self) -> Iterator[Tensor]:
        for spectra in self.spectra.split(max(1, SLICE // self.spectra.shape[-1] ** 2)):
            if self.basis is None:
                yield spectra[:, 0].diag_embed()
            else:
                yield (self.basis * spectra) @ self.basis.T

    def deviations(self, rows: slice, normals: Tensor) -> Tensor:
        stds = self.spectra[rows].clamp(min=torch.finfo(normals.dtype).tiny).sqrt()
        scaled = stds * normals.view(len(normals), -1, *stds.shape[1:])
        return (scaled if self.basis is None else scaled @ self.basis.T).flatten(2)


class DrawnSpread(Spread):
    """Known only by some draws, (S, n, K), which stand in for those from any normals."""

    def __init__(self, draws: Tensor) -> None:
        self.draws = draws

    @property
    def variances(self) -> Tensor:  # type: ignore[override]
        return self.draws.square().mean(0)

    def deviations(self, rows: slice, normals: Tensor) -> Tensor:
        return self.draws[:, rows]

    def independent(self, output: Tensor, count: int, generator: torch.Generator) -> Tensor:
        return self.draws.reshape(-1, *output.shape)


class Rotated(NamedTuple):
    """A Jacobian in its posterior's basis, with that posterior's variances."""

    jacobian: Jacobian
    variances: Tensor

    def covariances(self, diagonal: bool) -> Tensor:
        """Among each example's directions, (n, c, c); or their variances alone, (n, c)."""
        (inputs, grads), positions = self.jacobian, self.jacobian.positions
        if 0 < positions <= min(len(grads), _FEW_POSITIONS):
            # Contracting pairs of positions first is cheaper than writing out each direction's J.
            grads, pulled = grads.transpose(0, 1), []
            for position in inputs.split(1, 1):
                kernel = (position * inputs) @ self.variances.T
                weighted = grads * kernel.unsqueeze(1)
                pulled.append(weighted if positions == 1 else weighted.sum(2, keepdim=True))
            left = pulled[0] if positions == 1 else torch.cat(pulled, 2)
            return _products(left.flatten(2), grads.flatten(2), diagonal)
        parts = []
        for rows, count in self.jacobian.row_slices():
            slices = (self.whitened(rows, units) for units in self.jacobian.unit_slices(count))
            parts.append(functools.reduce(torch.add, (_products(j, j, diagonal) for j in slices)))
        return torch.cat(parts)

    def whitened(self, rows: slice, units: slice) -> Tensor:
        """Part of J·Σ^½, as (examples, directions, elements)."""
        return self.jacobian.written_out(rows, units).mul_(self.variances[units].sqrt()).flatten(2)


def joint_covariance(chunks: Sequence[Sequence[Rotated]]) -> Tensor:
    """Over all examples and directions, from each chunk's Jacobians of each piece."""
    size = sum(pieces[0].jacobian.grads.shape[:2].numel() for pieces in chunks)
    total = chunks[0][0].variances.new_zeros(size, size)
    for piece in zip(*chunks, strict=True):
        examples = sum(len(each.jacobian.inputs) for each in piece)
        for units in piece[0].jacobian.unit_slices(examples):
            rows = torch.cat([each.whitened(slice(None), units).flatten(0, 1) for each in piece])
            total = total.addmm_(rows, rows.T)
    return total


def check_joint_size(chunks: Sequence[Sequence[Rotated]]) -> None:
    jacobians = [each.jacobian for pieces in chunks for each in pieces]
    size = sum(pieces[0].jacobian.grads.shape[:2].numel() for pieces in chunks)
    held = sum(tensor.nbytes for jacobian in jacobians for tensor in jacobian)
    grads, fix = jacobians[0].grads, "Use fewer inputs, or leave joint=True out."
    check_fits(held + size**2 * grads.itemsize, "The joint covariance", fix, grads.device)


def _products(left: Tensor, right: Tensor, diagonal: bool) -> Tensor:
    return torch.linalg.vecdot(left, right) if diagonal else left @ right.mT
