"""Bayesian neural networks for people who already train with PyTorch."""

from .checkpoints import load_checkpoint, save_checkpoint
from .checks import DivergenceError
from .comparison import Comparison, compare_models
from .diagnostics import (
    Calibration,
    Convergence,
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
    "FractionalStep",
    "FractionalTanh",
    "Gaussian",
    "Gibbs",
    "HeteroscedasticGaussian",
    "InfiniteNetwork",
    "Laplace",
    "Likelihood",
    "MixedPairs",
    "Monitor",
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
