"""The Gaussian process that a network's prior tends to as its hidden layers widen."""

from .process import InfiniteNetwork
from .tuning import ScaleTuning

__all__ = ["InfiniteNetwork", "ScaleTuning"]
