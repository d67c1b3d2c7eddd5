"""What all mixtures over real or counted targets share."""

import torch
from torch import Tensor

from ..checks import as_count, check_fits
from ..randomness import as_generator
from . import information
from .base import ONE_NETWORK, Prediction, picks, weighted
from .components import Components


class Mixture(Prediction):
    """One distribution for each draw. ``joint`` says whether a draw is the same for all rows."""

    weights: Tensor
    joint: bool

    @property
    def mutual_information(self) -> Tensor:
        self._require_draws("mutual_information")
        like = self._like()
        found = information.mutual_information(self._components, self.weights, like.shape[1])
        return found.to(like)

    @property
    def covariance(self) -> Tensor:
        self._require_joint("covariance")
        deviations = (self._draw_means() - self.mean).flatten(1)
        size = deviations.shape[1] ** 2 * deviations.itemsize
        check_fits(size, "The covariance", "Use fewer inputs, or sample_functions.")
        return deviations.T @ (self.weights.unsqueeze(1) * deviations)

    @property
    def is_average(self) -> bool:
        return len(self.weights) > 1

    def sample_functions(
        self, k: int, *, seed: int | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        self._require_joint("functions to sample")
        k, means = as_count("k", k, least=1), self._draw_means()
        check_fits(k * means[0].nbytes, f"{k} functions", "Ask for fewer.")
        return means[picks(self.weights, k, 1, True, as_generator(seed, generator))[:, 0]]

    def _draw_means(self) -> Tensor:
        """(S, n, …, D)."""
        raise NotImplementedError

    def _components(self, rows: Tensor | slice) -> Components:
        """In float64."""
        raise NotImplementedError

    def _like(self) -> Tensor:
        """A tensor (S, n, …) of the results' type."""
        raise NotImplementedError

    def _squares(self, means: Tensor) -> Tensor:
        return (means - weighted(self.weights, means)).square()

    def _require_draws(self, name: str) -> None:
        if len(self.weights) == 1:
            self._lacks(name, ONE_NETWORK)

    def _require_joint(self, name: str) -> None:
        self._require_draws(name)
        if not self.joint:
            self._lacks(name, "it treats each input alone. Pass joint=True to predict")
