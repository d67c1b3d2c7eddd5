"""Gaussian noise whose level the network predicts."""

from torch import Tensor

from ..prediction import Prediction
from .base import Likelihood, precise
from .gaussian import gaussian_loss, one_gaussian


class HeteroscedasticGaussian(Likelihood):
    """Real targets whose noise the network predicts: D means m, and then D log variances s.

        loss = Σ_d ½·(s_d + exp(−s_d)·(y_d − m_d)² + log 2π)

    Example:
        >>> prediction = tb.HeteroscedasticGaussian().predictive(torch.tensor([[3.0, 0.0]]))
        >>> prediction.mean, prediction.variance
        (tensor([[3.]]), tensor([[1.]]))

    Nix and Weigend (1994), "Estimating the mean and variance of the target probability
    distribution".
    """

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return gaussian_loss(*self.split(output), target)

    def predictive(self, output: Tensor) -> Prediction:
        mean, log_variance = self.split(output)
        return one_gaussian(mean, log_variance.exp())

    @staticmethod
    def split(output: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the log variances."""
        if output.ndim < 2 or output.shape[-1] % 2:
            raise ValueError(
                "The output must hold D means and then D log variances on its last axis, but has "
                f"shape {tuple(output.shape)}. Give the network two outputs for each target."
            )
        mean, log_variance = precise(output).chunk(2, -1)
        return mean, log_variance
