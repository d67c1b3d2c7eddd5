"""From a network's outputs on batches to a prediction."""

from .network import predict

__all__ = ["predict"]
