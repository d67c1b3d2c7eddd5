"""The exact posterior under Gaussian noise.

Rasmussen and Williams (2006), "Gaussian processes for machine learning", algorithm 2.1.
"""

import math
import warnings

import torch
from torch import Tensor

_JITTERS = [0.0, *(10.0**power for power in range(-12, -3))]  # Shares of the largest variance.
_NEGLIGIBLE = 1e-3  # As a share of the noise's variance.


class Regression:
    """Outputs are independent. Those with one noise level share a Cholesky factor L of K + σ²·I.

    Args:
        kernel: K, (n, n). It is overwritten, unless it carries gradients.
        targets: (n, D).
        std: The noise: one number, or one for each output.

    Attributes:
        weights: (K + σ²·I)⁻¹·y, so that the posterior mean is k(x, X)·weights.
        jitter: The most that was added to σ² for the factor to exist.
    """

    def __init__(self, kernel: Tensor, targets: Tensor, std: Tensor) -> None:
        self.noise = std.to(kernel).square().flatten()
        self.share = targets.shape[1] // len(self.noise)
        prior_variances = kernel.diagonal().clone()
        factored = [_factor(kernel, prior_variances + noise) for noise in self.noise]
        self.factors, self.jitters = [f for f, _ in factored], [jitter for _, jitter in factored]
        self.jitter = max(self.jitters)
        weights, total = [], kernel.new_tensor(targets.numel() * math.log(2 * math.pi) / 2)
        for factor, own in zip(self.factors, targets.split(self.share, 1), strict=True):
            white = torch.linalg.solve_triangular(factor, own, upper=False)
            weights.append(torch.linalg.solve_triangular(factor.T, white, upper=True))
            total = total + white.square().sum() / 2 + self.share * factor.diagonal().log().sum()
        self.weights, self.log_evidence = torch.cat(weights, 1), -total

    @staticmethod
    def matrices(noise_levels: int) -> int:
        """How many n × n matrices a fit holds at once."""
        return 1 + noise_levels

    def variances(self, cross: Tensor, prior: Tensor) -> Tensor:
        """(m, D), from k(x, X) of shape (m, n) and k(x, x) of shape (m,)."""
        left = [prior - torch.linalg.vector_norm(w, dim=0).square() for w in self._white(cross)]
        return torch.stack(left, 1).clamp(min=0).repeat_interleave(self.share, 1)

    def covariances(self, cross: Tensor, prior: Tensor) -> Tensor:
        """(m, m, D), from the whole of k(x, x)."""
        whites = zip(self._white(cross), self.noise.tolist(), strict=True)
        left = [_definite(prior - w.T @ w, prior.diagonal(), noise) for w, noise in whites]
        return torch.stack(left, 2).repeat_interleave(self.share, 2)

    def effective_parameters(self) -> float:
        """Σ λ/(λ + σ²) over K's eigenvalues and the outputs, which is n − σ²·‖L⁻¹‖² for each."""
        total = 0.0
        for factor, noise, jitter in zip(self.factors, self.noise, self.jitters, strict=True):
            inverse = torch.eye(len(factor), dtype=factor.dtype, device=factor.device).T
            torch.linalg.solve_triangular(factor, inverse, upper=False, out=inverse)
            total += len(factor) - float((noise + jitter) * inverse.norm().square())
        return self.share * total

    def _white(self, cross: Tensor) -> list[Tensor]:
        return [torch.linalg.solve_triangular(f, cross.T, upper=False) for f in self.factors]


def _definite(covariance: Tensor, prior: Tensor, noise: float) -> Tensor:
    """Covers the subtraction's rounding, which is a share of the prior's variances.

    Where the data leave less than that, correlations would pass 1, and no functions could be drawn.
    """
    trial, variances = covariance.detach().clone(), covariance.detach().diagonal()
    for share in (0.0, 1e-14, 1e-13, *_JITTERS[1:]):
        jitter = share * prior.detach().clamp(min=1e-200)
        trial.diagonal().copy_(variances + jitter)
        if not torch.linalg.cholesky_ex(trial).info:
            break
    if (most := float(jitter.max())) > _NEGLIGIBLE * noise:
        warnings.warn(
            f"The predictive covariance is singular at this noise level, so a jitter of up to "
            f"{most:.2g} was added to its diagonal. Raise std.",
            stacklevel=2,
        )
    covariance.diagonal().add_(jitter)
    return covariance


def _factor(matrix: Tensor, diagonal: Tensor) -> tuple[Tensor, float]:
    """The Cholesky factor of ``matrix`` with that diagonal, and the jitter that it needed."""
    scale = float(diagonal.detach().max())
    for share in _JITTERS:
        own = matrix.clone() if diagonal.requires_grad else matrix
        own.diagonal().copy_(diagonal + share * scale)
        factor, failed = torch.linalg.cholesky_ex(own.T)  # LAPACK's order, for a straight copy.
        # A pivot as small as its own rounding error succeeds only by luck.
        if not failed and (factor.diagonal().square() > 1e-13 * diagonal).all():
            return factor, share * scale
        del factor
    raise FloatingPointError(
        "The kernel matrix is not positive definite, even with jitter. Raise the noise's std, and "
        "check any rule that you registered."
    )
