"""Bayesian networks for tables, as scikit-learn estimators."""

from .classifier import BayesianClassifier
from .regressor import BayesianRegressor

__all__ = ["BayesianClassifier", "BayesianRegressor"]
