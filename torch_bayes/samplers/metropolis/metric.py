"""The mass matrix M, held as a root S with S·Sᵀ = M⁻¹.

Momenta are kept as u = Sᵀ·p. They are then N(0, T·I) under every mass, with kinetic energy ‖u‖²/2.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Metric(NamedTuple):
    """``root`` is a vector for a diagonal mass, and a matrix for a dense one."""

    root: Tensor

    @classmethod
    def of(cls, inverse_mass: Tensor, ratios: Tensor) -> "Metric":
        """``ratios`` lengthens each element's steps, as its group's lr asks."""
        if inverse_mass.ndim == 1:
            return cls(ratios * inverse_mass.sqrt())
        return cls(ratios.unsqueeze(1) * torch.linalg.cholesky(inverse_mass).to(ratios))

    def restricted(self, moving: Tensor) -> "Metric":
        """One that neither drifts nor kicks the elements where ``moving`` is 0."""
        root = self.root * moving
        return Metric(root if root.ndim == 1 else root * moving.unsqueeze(1))

    def drift(self, position: Tensor, momentum: Tensor, step: float) -> Tensor:
        """θ + step·S·u."""
        if self.root.ndim == 1:
            return position.addcmul(self.root, momentum, value=step)
        return position.addmv(self.root, momentum, alpha=step)

    def kick(self, momentum: Tensor, slope: Tensor, step: float) -> Tensor:
        """u − step·Sᵀ·∇U."""
        if self.root.ndim == 1:
            return momentum.addcmul(self.root, slope, value=-step)
        return momentum.addmv(self.root.T, slope, alpha=-step)
