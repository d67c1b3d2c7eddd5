"""Distilling a posterior into one network."""

from .distiller import Distiller
from .inputs import MixedPairs, NoisyInputs, UniformBox, UnlabelledInputs
from .student import Student

__all__ = ["Distiller", "MixedPairs", "NoisyInputs", "Student", "UniformBox", "UnlabelledInputs"]
