"""The one result type of every predictor, and its kinds. Each joins and averages its own."""

from .base import Prediction
from .classes import ClassPrediction
from .family_mixture import FamilyMixture
from .gaussian import GaussianPrediction
from .gaussian_mixture import GaussianMixture
from .heads import HeadsPrediction

__all__ = [
    "ClassPrediction",
    "FamilyMixture",
    "GaussianMixture",
    "GaussianPrediction",
    "HeadsPrediction",
    "Prediction",
]
