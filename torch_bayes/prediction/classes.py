"""Class probabilities."""

from torch import Tensor

from ..data.targets import IGNORED, class_labels, warn_if_unshifted
from .base import ONE_NETWORK, Prediction, lacks, log_average


class ClassPrediction(Prediction):
    """Class probabilities.

    Args:
        log_probs: The averaged prediction, (n, …, C).
        mean_entropy: The average of the draws' own entropies, if there are several draws.
        draws: Each draw's log-probabilities (S, n, …, C) and the draws' normalised weights. Only
            several labels per example need them, since those are dependent in the average.
    """

    def __init__(
        self,
        log_probs: Tensor,
        mean_entropy: Tensor | None = None,
        draws: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._log_probs, self.mean_entropy, self.draws = log_probs, mean_entropy, draws

    def __repr__(self) -> str:
        return f"Prediction(probs of shape {tuple(self._log_probs.shape)})"

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs

    @property
    def mutual_information(self) -> Tensor:
        if self.mean_entropy is None:
            lacks("mutual_information", ONE_NETWORK)
        return (self.entropy - self.mean_entropy).clamp(min=0)

    def log_prob(self, y: Tensor) -> Tensor:
        labels = class_labels(y, self._log_probs)
        warn_if_unshifted(self._log_probs, labels)
        labels = labels.unsqueeze(-1)
        alone = (self._log_probs.unsqueeze(0), self._log_probs.new_ones(1))
        log_probs, weights = self.draws or alone
        picked = log_probs.take_along_dim(labels.clamp(min=0).unsqueeze(0), -1)
        return log_average(picked.masked_fill(labels == IGNORED, 0), weights)
