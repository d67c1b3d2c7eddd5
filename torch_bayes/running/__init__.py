"""The whole sampling loop: chains in one batch, compiled, and replayed as CUDA graphs."""

from .sampling import sample

__all__ = ["sample"]
