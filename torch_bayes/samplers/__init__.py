"""Samplers that are ``torch.optim.Optimizer``s."""

from .base import Sampler
from .gibbs import Gibbs
from .metropolis import HMC, MALA, NUTS, RandomWalk, SubsampledMetropolis, Transition
from .schedules import PolynomialDecay
from .sghmc import SGHMC
from .sgld import SGLD

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "SGHMC",
    "SGLD",
    "Gibbs",
    "PolynomialDecay",
    "RandomWalk",
    "Sampler",
    "SubsampledMetropolis",
    "Transition",
]
