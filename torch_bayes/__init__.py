"""Bayesian neural networks for people who already train with PyTorch."""

from .checkpoints import load_checkpoint, save_checkpoint
from .checks import DivergenceError
from .comparison import Comparison, compare_models
from .diagnostics import Calibration, calibration
from .distillation import Distiller, MixedPairs, NoisyInputs, UniformBox, UnlabelledInputs
from .infinite import InfiniteNetwork
from .laplace import Evidence, Laplace, Tuning, train_with_evidence
from .likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian, Likelihood
from .predicting import predict
from .prediction import Prediction
from .priors import Erf, FractionalStep, FractionalTanh, Prior, Stable, Step
from .running import sample
from .samplers import (
    HMC,
    MALA,
    NUTS,
    SGHMC,
    SGLD,
    Gibbs,
    PolynomialDecay,
    RandomWalk,
    Sampler,
    SubsampledMetropolis,
    Transition,
)
from .samples import RunningAverage, Samples

__version__ = "0.1.0"

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "SGHMC",
    "SGLD",
    "Bernoulli",
    "Calibration",
    "Categorical",
    "Comparison",
    "Distiller",
    "DivergenceError",
    "Erf",
    "Evidence",
    "FractionalStep",
    "FractionalTanh",
    "Gaussian",
    "Gibbs",
    "HeteroscedasticGaussian",
    "InfiniteNetwork",
    "Laplace",
    "Likelihood",
    "MixedPairs",
    "NoisyInputs",
    "PolynomialDecay",
    "Prediction",
    "Prior",
    "RandomWalk",
    "RunningAverage",
    "Sampler",
    "Samples",
    "Stable",
    "Step",
    "SubsampledMetropolis",
    "Transition",
    "Tuning",
    "UniformBox",
    "UnlabelledInputs",
    "calibration",
    "compare_models",
    "load_checkpoint",
    "predict",
    "sample",
    "save_checkpoint",
    "train_with_evidence",
]
