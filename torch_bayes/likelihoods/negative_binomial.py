"""Counts that vary more than Poisson's."""

from typing import Any

from torch import Tensor, distributions

from ..data.targets import Target, observed
from ..devices import require_float64
from .base import Likelihood, RowTerms
from .heteroscedastic import halves

_LEAST_LOG_DISPERSION = -20.0  # Below it the gamma functions cancel to nothing but rounding.


class NegativeBinomial(Likelihood):
    """Counts whose spread the network predicts: D log means f, and then D log dispersions s.

        mean = exp(f),   variance = mean + exp(s)·mean²

    Args:
        ignore_nan: Whether a target of NaN is missing.

    Examples:
        >>> tb.NegativeBinomial().predictive(torch.tensor([[4.0, 0.5]]).log()).variance.round()
        tensor([[12.]], dtype=torch.float64)

    Lawless (1987), "Negative binomial and mixed Poisson regression".
    """

    is_discrete, outputs_per_target = True, 2

    def stored_settings(self) -> dict[str, Any]:
        return {}

    def row_terms(self, output: Tensor, target: Target) -> RowTerms:
        own = observed(target, self.ignore_nan).shaped(output[:, ::2].shape, output.device)
        return RowTerms.of("negative_binomial", own)

    def distribution(self, output: Tensor) -> distributions.Distribution:
        require_float64(output.device, "tb.NegativeBinomial")
        log_mean, log_dispersion = halves(output.double(), "D log means and then D log dispersions")
        log_dispersion = log_dispersion.clamp(min=_LEAST_LOG_DISPERSION)
        logits, count = log_mean + log_dispersion, (-log_dispersion).exp()
        return distributions.NegativeBinomial(count, logits=logits, validate_args=False)
