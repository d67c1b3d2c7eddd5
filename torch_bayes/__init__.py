"""Bayesian neural networks for people who already train with PyTorch."""

from .checkpoints import load_checkpoint, save_checkpoint
from .checks import DivergenceError
from .diagnostics import Calibration, calibration
from .distillation import Distiller, MixedPairs, NoisyInputs, UniformBox, UnlabelledInputs
from .laplace import Comparison, Evidence, Laplace, Tuning, compare_models, train_with_evidence
from .likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian, Likelihood
from .predicting import predict
from .prediction import Prediction
from .running import sample
from .samplers import SGHMC, SGLD, PolynomialDecay, Sampler
from .samples import RunningAverage, Samples

__version__ = "0.1.0"

__all__ = [
    "SGHMC",
    "SGLD",
    "Bernoulli",
    "Calibration",
    "Categorical",
    "Comparison",
    "Distiller",
    "DivergenceError",
    "Evidence",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Laplace",
    "Likelihood",
    "MixedPairs",
    "NoisyInputs",
    "PolynomialDecay",
    "Prediction",
    "RunningAverage",
    "Sampler",
    "Samples",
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
