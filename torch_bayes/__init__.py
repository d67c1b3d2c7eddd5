"""Bayesian neural networks for people who already train with PyTorch."""

from . import former_names as former_names
from .checks import DivergenceError
from .comparison import Comparison, ModelScore, compare_models
from .diagnostics import (
    Calibration,
    Convergence,
    Finding,
    Monitor,
    Verdict,
    auroc,
    calibration,
    convergence,
    diagnose,
    plot_bands,
    plot_reliability,
    plot_temperatures,
    plot_traces,
    sampling_threshold,
    score,
    suggest_lr,
)
from .distillation import Distiller, MixedPairs, NoisyInputs, UniformBox, UnlabelledInputs
from .infinite import InfiniteNetwork, ScaleTuning
from .laplace import Evidence, Laplace, Tuning, train_with_evidence
from .likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian, Likelihood
from .predicting.network import predict
from .prediction.base import Prediction
from .priors import Erf, FractionalStep, FractionalTanh, Prior, Stable, Step
from .running import sample
from .samplers import (
    HMC,
    MALA,
    NUTS,
    PSGLD,
    SGFS,
    SGHMC,
    SGLD,
    SGNHT,
    CyclicalSteps,
    Gibbs,
    PolynomialDecay,
    RandomWalk,
    Sampler,
    SubsampledMetropolis,
    Transition,
    per_example_closure,
)
from .samples import RunningAverage, Samples
from .storage.checkpoints import load_checkpoint, save_checkpoint

__version__ = "0.1.0"

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "PSGLD",
    "SGFS",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "Bernoulli",
    "Calibration",
    "Categorical",
    "Comparison",
    "Convergence",
    "CyclicalSteps",
    "Distiller",
    "DivergenceError",
    "Erf",
    "Evidence",
    "Finding",
    "FractionalStep",
    "FractionalTanh",
    "Gaussian",
    "Gibbs",
    "HeteroscedasticGaussian",
    "InfiniteNetwork",
    "Laplace",
    "Likelihood",
    "MixedPairs",
    "ModelScore",
    "Monitor",
    "NoisyInputs",
    "PolynomialDecay",
    "Prediction",
    "Prior",
    "RandomWalk",
    "RunningAverage",
    "Sampler",
    "Samples",
    "ScaleTuning",
    "Stable",
    "Step",
    "SubsampledMetropolis",
    "Transition",
    "Tuning",
    "UniformBox",
    "UnlabelledInputs",
    "Verdict",
    "auroc",
    "calibration",
    "compare_models",
    "convergence",
    "diagnose",
    "load_checkpoint",
    "per_example_closure",
    "plot_bands",
    "plot_reliability",
    "plot_temperatures",
    "plot_traces",
    "predict",
    "sample",
    "sampling_threshold",
    "save_checkpoint",
    "score",
    "suggest_lr",
    "train_with_evidence",
]
