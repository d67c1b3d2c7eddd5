"""The Laplace approximation over the logits at the training inputs.

Their posterior is log-concave, so unlike the one over weights it has a single mode. With W the
Hessian of the negative log-likelihood there, and f = K·a,

    log evidence ≈ log p(y | f) − ½·aᵀ·f − ½·log|I + K·W|

Rasmussen and Williams (2006), "Gaussian processes for machine learning", algorithms 3.1 to 3.4.
"""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from ..data.targets import IGNORED

_MOST_STEPS, _MOST_HALVINGS = 100, 30
_TOLERANCE = 1e-7  # On a logit. Newton's method squares it in the one step that follows.


class Curvature:
    """(K + W⁻¹)⁻¹ in factors, for W = D − π·πᵀ; only the softmax has the second term.

    Attributes:
        parts: E = (K + D⁻¹)⁻¹ for each output.
        coupling: The Cholesky factor of their sum, for the softmax.
    """

    def __init__(self, kernel: Tensor, diagonal: Tensor, softmax: bool) -> None:
        self.parts, self.half_log_determinant = list[Tensor](), kernel.new_zeros(())
        for root in diagonal.clamp(min=1e-100).sqrt().T:
            scaled = root[:, None] * kernel * root
            scaled.diagonal().add_(1)
            factor = self._factor(scaled)
            self.parts.append(root[:, None] * torch.cholesky_inverse(factor) * root)
        self.coupling = self._factor(sum(self.parts[1:], self.parts[0])) if softmax else None

    def times(self, columns: Tensor) -> Tensor:
        """(K + W⁻¹)⁻¹ times a vector that is laid out as (n, C)."""
        own = torch.stack([part @ c for part, c in zip(self.parts, columns.T, strict=True)], 1)
        if self.coupling is None:
            return own
        shared = torch.cholesky_solve(own.sum(1, keepdim=True), self.coupling)
        return own - torch.cat([part @ shared for part in self.parts], 1)

    def _factor(self, matrix: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise FloatingPointError(
                "The logits' posterior is not positive definite: their prior variance is too "
                "large for float64. Standardise the inputs, and lower the prior's scales."
            )
        self.half_log_determinant = self.half_log_determinant + factor.diagonal().log().sum()
        return factor


class Classification:
    """The Gaussian about the mode, which Newton's method finds.

    Args:
        kernel: K, (n, n).
        targets: (n, C): one-hot for the softmax, and otherwise in [0, 1] or ignored.
        softmax: Whether the outputs are classes of one label, or labels of their own.

    Attributes:
        weights: a, so that the logits' posterior mean is k(x, X)·weights.
    """

    jitter = 0.0  # I + K·W has no eigenvalue below 1.

    def __init__(self, kernel: Tensor, targets: Tensor, softmax: bool) -> None:
        self.kernel, self.softmax, self.counted = kernel, softmax, targets != IGNORED
        self.targets = targets * self.counted
        with torch.no_grad():
            mode = self._mode()
        # Newton's step is stationary at the mode, so one more gives the mode's exact gradient in K.
        self.weights = self._newton(kernel.detach() @ mode)
        self.curvature = self._derivatives(kernel @ self.weights)[2]
        self.log_evidence = self._objective(self.weights) - self.curvature.half_log_determinant

    @staticmethod
    def matrices(outputs: int) -> int:
        """How many n × n matrices a fit holds at once."""
        return outputs + 5

    def covariances(self, cross: Tensor, prior: Tensor) -> Tensor:
        """Among each input's logits, (m, C, C), from k(x, X) and k(x, x) of shape (m,)."""
        pulled = torch.stack([cross @ part for part in self.curvature.parts], 1)
        own = (prior[:, None] - (pulled @ cross.unsqueeze(2))[..., 0]).clamp(min=0).diag_embed()
        if (coupling := self.curvature.coupling) is None:
            return own
        white = torch.linalg.solve_triangular(coupling, pulled.flatten(0, 1).T, upper=False)
        white = white.T.reshape(pulled.shape)
        return own + white @ white.mT

    def effective_parameters(self) -> float:
        """tr(K·(K + W⁻¹)⁻¹)."""
        total, coupling = 0.0, self.curvature.coupling
        for part in self.curvature.parts:
            total += float((self.kernel * part).sum())
            if coupling is not None:
                white = torch.linalg.solve_triangular(coupling, part, upper=False)
                total -= float((white @ self.kernel * white).sum())
        return total

    def _mode(self) -> Tensor:
        weights = torch.zeros_like(self.targets)
        for _ in range(_MOST_STEPS):
            logits, reached = self.kernel @ weights, self._objective(weights)
            step = self._newton(logits) - weights
            if (self.kernel @ step).abs().max() < _TOLERANCE * (1 + logits.abs().max()):
                return weights + step
            for _ in range(_MOST_HALVINGS):
                if self._objective(weights + step) >= reached - 1e-12 * reached.abs():
                    break
                step = step / 2
            weights = weights + step
        warnings.warn(
            f"The logits have not reached their mode in {_MOST_STEPS} Newton steps. Standardise "
            "the inputs, and lower the prior's scales.",
            stacklevel=2,
        )
        return weights

    def _newton(self, logits: Tensor) -> Tensor:
        """The weights at the top of the quadratic about these logits."""
        probs, diagonal, curvature = self._derivatives(logits)
        centred = logits - (probs * logits).sum(1, keepdim=True) if self.softmax else logits
        pull = diagonal * centred + self.targets - probs
        return pull - curvature.times(self.kernel @ pull)

    def _derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor, Curvature]:
        if self.softmax:
            diagonal = probs = logits.softmax(1)
        else:
            probs = logits.sigmoid() * self.counted
            diagonal = probs * (-logits).sigmoid()
        return probs, diagonal, Curvature(self.kernel, diagonal, self.softmax)

    def _objective(self, weights: Tensor) -> Tensor:
        logits = self.kernel @ weights
        if self.softmax:
            fit = self.targets * logits.log_softmax(1)
        else:
            fit = self.targets * logits + self.counted * functional.logsigmoid(-logits)
        return fit.sum() - (weights * logits).sum() / 2
