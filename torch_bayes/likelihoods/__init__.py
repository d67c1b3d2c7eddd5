"""Likelihoods: what a network's outputs mean."""

from .base import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian, Likelihood

__all__ = ["Bernoulli", "Categorical", "Gaussian", "HeteroscedasticGaussian", "Likelihood"]
