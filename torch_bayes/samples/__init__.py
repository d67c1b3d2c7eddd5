"""Collecting, storing and averaging posterior draws."""

from .generating import Generation
from .running_average import RunningAverage
from .samples import Samples

__all__ = ["Generation", "RunningAverage", "Samples"]
