"""Samplers on all the data. All but plain MCLMC accept or reject each move, and so are exact."""

from .hmc import HMC, MALA
from .integrator import Integrator
from .mclmc import MCLMC
from .nuts import NUTS
from .random_walk import RandomWalk
from .subsampled import SubsampledMetropolis
from .transition import Transition

__all__ = [
    "HMC",
    "MALA",
    "MCLMC",
    "NUTS",
    "Integrator",
    "RandomWalk",
    "SubsampledMetropolis",
    "Transition",
]
