"""Calls that make every decision for the user, from the library's public parts."""

from .laplace import fit_laplace
from .posterior import fit_posterior

__all__ = ["fit_laplace", "fit_posterior"]
