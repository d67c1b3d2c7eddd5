"""Samplers that accept or reject each move, and so are exact at any step length."""

from .hmc import HMC, MALA
from .integrator import Integrator
from .nuts import NUTS
from .random_walk import RandomWalk
from .subsampled import SubsampledMetropolis
from .transition import Transition

__all__ = ["HMC", "MALA", "NUTS", "Integrator", "RandomWalk", "SubsampledMetropolis", "Transition"]
