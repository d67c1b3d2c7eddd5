"""The one result type of every predictor, and its kinds."""

from .base import Prediction
from .classes import ClassPrediction
from .gaussian import GaussianPrediction
from .gaussian_mixture import GaussianMixture

__all__ = ["ClassPrediction", "GaussianMixture", "GaussianPrediction", "Prediction"]
