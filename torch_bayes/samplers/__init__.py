"""Samplers that are ``torch.optim.Optimizer``s."""

from .adam_sghmc import AdamSGHMC
from .base import Sampler
from .gibbs import Gibbs
from .metropolis import (
    HMC,
    MALA,
    MCLMC,
    NUTS,
    Integrator,
    RandomWalk,
    SubsampledMetropolis,
    Transition,
)
from .minibatch import MinibatchSampler, Move
from .psgld import PSGLD
from .schedules import CyclicalSteps, PolynomialDecay
from .scores import per_example_closure
from .sgfs import SGFS
from .sghmc import SGHMC
from .sgld import SGLD
from .sgnht import SGNHT

__all__ = [
    "HMC",
    "MALA",
    "MCLMC",
    "NUTS",
    "PSGLD",
    "SGFS",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "AdamSGHMC",
    "CyclicalSteps",
    "Gibbs",
    "Integrator",
    "MinibatchSampler",
    "Move",
    "PolynomialDecay",
    "RandomWalk",
    "Sampler",
    "SubsampledMetropolis",
    "Transition",
    "per_example_closure",
]
