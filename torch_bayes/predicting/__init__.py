"""From a network's outputs on batches to a prediction."""

from .network import predict
from .posterior import Posterior

__all__ = ["Posterior", "predict"]
