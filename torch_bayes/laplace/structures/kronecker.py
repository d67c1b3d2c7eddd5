"""One layer's Gauss-Newton matrix as G ⊗ A, with weight and bias in one block.

A is the mean of a·aᵀ over examples and positions, and G the sum of g·gᵀ, for the layer's inputs a
and its outputs' gradients g. The prior is added exactly, in the factors' eigenbases.

Martens and Grosse (2015), "Optimizing neural networks with Kronecker-factored approximate
curvature"; Grosse and Martens (2016), "A Kronecker-factored approximate Fisher matrix for
convolution layers".
"""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ...likelihoods.hessians import OutputHessian
from ..blocks import SLICE, Block, Jacobian
from .base import Account, Quadratic, Structure, add_gram, mirror, weighted_parts
from .diagonal import Diagonal
from .factorised import Factorised
from .stand_ins import warn_of_diagonals


class Kronecker(Structure):
    """``tensors["inputs"]`` sums a·aᵀ, until ``finish`` puts A's eigenvectors there."""

    name, serves_head = "kron", True

    def __init__(self, blocks: Sequence[Block], tensors: dict[str, Tensor]) -> None:
        super().__init__(blocks, tensors)
        self._rows, self._keeps_inputs = 0, False
        self._units: tuple[Tensor, Tensor, Tensor | None] | None = None

    @classmethod
    def pieces(cls, blocks: Sequence[Block]) -> list[tuple[type[Structure], list[Block]]]:
        return [(cls if _has_factors(block) else Diagonal, [block]) for block in blocks]

    @classmethod
    def check_prior(cls, blocks: Sequence[Block], precisions: Mapping[str, Tensor]) -> None:
        for block in filter(_has_factors, blocks):
            if ((alphas := block.join(precisions)) != alphas[0]).any():
                raise ValueError(
                    f"The prior precision of layer {block.layer!r} differs between its output "
                    f'units, which structure="{cls.name}" cannot hold. Use "diag" or "full".'
                )

    @classmethod
    def warn_of_losses(cls, blocks: Sequence[Block], model: nn.Module) -> None:
        diagonal = [block for block in blocks if not _has_factors(block)]
        warn_of_diagonals(diagonal, sum(block.size for block in blocks), model)

    @staticmethod
    def layout(blocks: Sequence[Block], parts: int) -> dict[str, tuple[int, ...]]:
        units, inputs = blocks[0].units, blocks[0].inputs
        return {"units": (parts, units, units), "inputs": (inputs, inputs), "spectrum": (inputs,)}

    def add(self, jacobians: Sequence[Jacobian], part: int) -> None:
        for grads in jacobians[0].grads.flatten(0, 2).split(2048):  # So float64 stays in cache.
            add_gram(self.tensors["units"][part], grads)

    def add_head(self, inputs: Tensor, hessian: OutputHessian, part: int) -> None:
        total = self.tensors["units"][part]
        total.diagonal().add_(hessian.diagonal.sum((0, 1)))
        if hessian.rank_one is not None:
            add_gram(total, hessian.rank_one.flatten(0, 1), sign=-1)

    def wanted_inputs(self, jacobians: Sequence[Jacobian], counted: Tensor) -> Tensor | None:
        """Padding, and other tokens that no output depends on, must not dilute A's mean."""
        if self._keeps_inputs:
            return None
        [jacobian], shapes = jacobians, self.blocks[0].shapes.values()
        is_convolution = any(len(shape) > 2 for shape in shapes)
        if jacobian.positions <= 1 or is_convolution:
            return counted.any(1, keepdim=True).expand(-1, jacobian.positions)
        return jacobian.grads.any(3).any(0)

    def add_inputs(self, inputs: Tensor) -> None:
        for rows in () if self._keeps_inputs else inputs.split(4096):
            add_gram(self.tensors["inputs"], rows)
        self._rows += len(inputs)

    def finish(self) -> None:
        self._finish_units()
        if not self._keeps_inputs:
            mirror(factor := self.tensors["inputs"].div_(max(self._rows, 1)))
            self.tensors |= _decomposed(factor)

    def joined(self, other: Self, share: float) -> Self:
        inputs = _decomposed(self._input_factor().lerp_(other._input_factor(), share))
        units = self.tensors["units"] + other.tensors["units"]
        return type(self)(self.blocks, inputs | {"units": units})

    def emptied(self) -> Self:
        other = self._with_units(torch.zeros_like(self.tensors["units"]))
        other._keeps_inputs = True
        return other

    def blended(self, other: Self, scale: float) -> Self:
        return self._with_units(self.tensors["units"].add(other.tensors["units"], alpha=scale) / 2)

    @classmethod
    def cube(cls, blocks: Sequence[Block], rows: int) -> float:
        layouts = (cls.layout([block], 1) for block in blocks if _has_factors(block))
        return sum(own["inputs"][0] ** 3 + sum(own["units"][2:]) ** 3 for own in layouts)

    def quadratic(self, scales: Tensor, dtype: torch.dtype) -> Quadratic:
        spectrum, basis = self._unit_eigen(scales)
        stds = spectrum.sqrt().unsqueeze(1).to(dtype)
        left = None if basis is None else basis.T.to(dtype)
        right = (self.tensors["inputs"] * self.tensors["spectrum"].sqrt()).to(dtype)

        def value(matrices: Sequence[Tensor]) -> Tensor:
            half = matrices[0] @ right
            return (stds * (half if left is None else left @ half)).square().sum()

        return value

    def account(self, prior: Sequence[Tensor], scales: Tensor, by_input: bool) -> Account:
        alphas = prior[0][0]
        unit_spectrum, unit_basis = self._unit_eigen(scales)
        strips = unit_spectrum.split(max(1, SLICE // 8 // len(alphas)))  # These stay in cache.
        basis = None
        if self.blocks[0].has_bias and _all_equal(alphas[:-1]) and not by_input:
            each = [self._with_own_bias_prior(alphas, strip) for strip in strips]
        else:
            spectrum, basis = self._whitened_input_eigen(alphas)
            each = [_in_eigenbases(strip, spectrum) for strip in strips]
        log_determinants, gammas_by_strip, traces = zip(*each, strict=True)
        gammas = torch.stack(gammas_by_strip).sum(0)
        if basis is not None and (by_input or self.blocks[0].has_bias):
            gammas = basis.square() @ gammas
        # γ of a part is Σₖ (its Rayleigh quotient in unit direction k)·tracesₖ.
        quotients = unit_spectrum.unsqueeze(0)
        if len(self.tensors["units"]) > 1:
            quotients = scales.unsqueeze(1) * self._unit_diagonals(unit_basis)
        total = torch.stack(log_determinants).sum()
        return Account(total, [gammas.unsqueeze(0)], quotients @ torch.cat(traces))

    def posterior(self, prior: Sequence[Tensor], scales: Tensor, dtype: torch.dtype) -> Factorised:
        alphas = prior[0][0]
        unit_spectrum, unit_basis = self._unit_eigen(scales)
        spectrum, basis = self._whitened_input_eigen(alphas)
        if basis is not None and not _all_equal(alphas):
            basis, alphas = basis * alphas.rsqrt().unsqueeze(1), torch.ones_like(alphas)
        variances = spectrum.new_empty(len(unit_spectrum), len(spectrum), dtype=dtype)
        step = max(1, SLICE // len(spectrum))
        for rows, strip in zip(variances.split(step), unit_spectrum.split(step), strict=True):
            rows.copy_(torch.outer(strip, spectrum).add_(1).reciprocal_().div_(alphas))
        bases = (None if each is None else each.to(dtype) for each in (unit_basis, basis))
        return Factorised(variances, *bases)

    def _finish_units(self) -> None:
        mirror(self.tensors["units"])

    def _with_units(self, units: Tensor) -> Self:
        return type(self)(self.blocks, self.tensors | {"units": units})

    def _input_factor(self) -> Tensor:
        return self.tensors["inputs"] * self.tensors["spectrum"] @ self.tensors["inputs"].T

    def _unit_diagonals(self, basis: Tensor | None) -> Tensor:
        """Of each part of G, in that basis."""
        parts = self.tensors["units"]
        return (parts if basis is None else basis.T @ parts @ basis).diagonal(dim1=1, dim2=2)

    def _unit_eigen(self, scales: Tensor) -> tuple[Tensor, Tensor | None]:
        """G's eigenvalues and eigenvectors. A common change of the scales keeps the latter."""
        ratios = scales / scales[0]
        if self._units is None or not torch.equal(self._units[0], ratios):
            parts = self.tensors["units"]
            factor = parts[0] if len(parts) == 1 else weighted_parts(parts, ratios)
            self._units = (ratios, *_eigen(factor))
        return self._units[1] * scales[0], self._units[2]

    def _whitened_input_eigen(self, alphas: Tensor) -> tuple[Tensor, Tensor | None]:
        """The eigenvalues and eigenvectors of D^−½·A·D^−½, for D = diag(α)."""
        spectrum, basis = self.tensors["spectrum"], self.tensors["inputs"]
        if _all_equal(alphas):
            return spectrum / alphas[0], basis
        root = basis * spectrum.sqrt() * alphas.rsqrt().unsqueeze(1)
        return _eigen(root @ root.T)

    def _with_own_bias_prior(
        self, alphas: Tensor, unit_spectrum: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A bias with its own α changes each unit's precision by rank one.

        Sherman and Morrison's formula then saves the eigendecomposition at each step of tuning.
        """
        weight, bias = alphas[0], alphas[-1]
        spectrum, shares = self.tensors["spectrum"], self.tensors["inputs"][-1].square()
        ratios = torch.outer(unit_spectrum, spectrum / weight).add_(1)
        log_determinant, shrinkage = ratios.log().sum(), ratios.reciprocal_()
        # With α = weight throughout, the bias in unit direction k is this much data and prior:
        from_data = unit_spectrum * (shrinkage @ (shares * spectrum)) / weight
        from_prior = shrinkage @ shares
        change = from_data + from_prior * bias / weight
        log_determinant += (change * weight / bias).log().sum()
        traces = shrinkage @ spectrum / weight
        overlap = shrinkage.square_() @ (shares * spectrum) / weight**2
        traces -= (bias - weight) * overlap / change
        of_bias = (from_data / change).sum()
        gammas = ((unit_spectrum @ traces - of_bias) / max(len(alphas) - 1, 1)).repeat(len(alphas))
        gammas[-1] = of_bias
        return log_determinant, gammas, traces


def _in_eigenbases(unit_spectrum: Tensor, spectrum: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    products = torch.outer(unit_spectrum, spectrum)
    log_determinant, shrunk = products.log1p().sum(), spectrum / (products + 1)
    return log_determinant, unit_spectrum @ shrunk, shrunk.sum(1)


def _decomposed(factor: Tensor) -> dict[str, Tensor]:
    spectrum, basis = _eigen(factor)
    basis = factor.zero_().fill_diagonal_(1) if basis is None else basis
    return {"inputs": basis, "spectrum": spectrum}


def _has_factors(block: Block) -> bool:
    # Factors would ignore that a shared layer's calls add up before they are squared.
    return block.factored and not block.shared


def _all_equal(values: Tensor) -> bool:
    return bool((values == values[:1]).all())


def _eigen(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Eigenvalues and eigenvectors (None for the identity) of a positive semi-definite matrix.

    Rows with nothing off the diagonal are left out of the work: dead units, a kernel's taps that
    meet only padding, Gaussian outputs.
    """
    spectrum = factor.diagonal().clone()
    counts = torch.cat([strip.count_nonzero(1) for strip in factor.split(256)])
    [coupled] = (counts > (spectrum != 0)).nonzero(as_tuple=True)
    if len(coupled) == 0:
        return spectrum.clamp_(min=0), None
    if len(coupled) == len(factor):
        spectrum, basis = torch.linalg.eigh(factor)
    else:
        rows, basis = coupled.unsqueeze(1), torch.zeros_like(factor).fill_diagonal_(1)
        spectrum[coupled], basis[rows, coupled] = torch.linalg.eigh(factor[rows, coupled])
    return spectrum.clamp_(min=0), basis
