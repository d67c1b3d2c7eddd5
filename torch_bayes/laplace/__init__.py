"""The Laplace approximation and MacKay's evidence framework."""

from .adjustment import Adjustment
from .evidence import Evidence, Tuning
from .laplace import Laplace
from .training import train_with_evidence

__all__ = ["Adjustment", "Evidence", "Laplace", "Tuning", "train_with_evidence"]
