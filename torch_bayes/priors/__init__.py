"""Priors over weights, and the units that Neal built rough functions from."""

from .prior import Prior
from .stable import Stable
from .units import Erf, FractionalStep, FractionalTanh, Step

__all__ = ["Erf", "FractionalStep", "FractionalTanh", "Prior", "Stable", "Step"]
