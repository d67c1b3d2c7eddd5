"""The Laplace approximation and MacKay's evidence framework."""

from .comparison import Comparison, ModelScore, compare_models
from .evidence import Evidence, Tuning
from .laplace import Laplace
from .training import train_with_evidence

__all__ = [
    "Comparison",
    "Evidence",
    "Laplace",
    "ModelScore",
    "Tuning",
    "compare_models",
    "train_with_evidence",
]
