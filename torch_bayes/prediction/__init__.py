"""The one result type of every predictor, and its kinds."""

from .base import ClassPrediction, GaussianMixture, Prediction
from .gaussian import GaussianPrediction

__all__ = ["ClassPrediction", "GaussianMixture", "GaussianPrediction", "Prediction"]
