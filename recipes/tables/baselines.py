"""What a classifier for tables has to beat, each tuned for log loss by cross-validation."""

import itertools
import math
from typing import Any

import numpy as np

BASELINES = ("logistic", "boosting")
_FOLDS, _MOST_TREES = 5, 300

Array = np.ndarray[Any, Any]
Folds = list[tuple[Array, Array]]


def tuned(method: str, x: Array, y: Array, effort: float, seed: int) -> Any:
    """``y`` holds the indices of classes, each twice or more. ``x`` may hold NaN."""
    # Dealt out in turn, so that every fold trains on every class, however rare.
    order = np.lexsort([np.random.default_rng(seed).random(len(y)), y])
    held = [order[start::_FOLDS] for start in range(_FOLDS)]
    folds = [(np.setdiff1d(order, own), own) for own in held]
    if method == "logistic":
        return _logistic(x, y, folds).fit(x, y)
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    # Trees take NaN, but not a column of nothing else.
    is_empty = np.any([np.isnan(x[train]).all(0) for train, _ in folds], 0)
    filled = FunctionTransformer(lambda rows: np.where(is_empty, 0.0, rows))
    trees = _boosting(filled.transform(x), y, folds, effort, seed)
    return make_pipeline(filled, trees).fit(x, y)


def _logistic(x: Array, y: Array, folds: Folds) -> Any:
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def with_penalty(c: float) -> Any:
        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        return make_pipeline(imputer, StandardScaler(), LogisticRegression(C=c, max_iter=5000))

    return min(
        map(with_penalty, np.logspace(-3, 3, 13)),
        key=lambda own: _loss(cross_val_predict(own, x, y, cv=folds, method="predict_proba"), y),
    )


def _boosting(x: Array, y: Array, folds: Folds, effort: float, seed: int) -> Any:
    """Eight shapes of tree, each scored after every tree."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    trees, found = math.ceil(effort * _MOST_TREES), []
    for leaves, least, features in itertools.product((4, 31), (5, 20), (0.3, 1.0)):
        own = HistGradientBoostingClassifier(
            learning_rate=0.05,
            max_iter=trees,
            max_leaf_nodes=leaves,
            min_samples_leaf=least,
            max_features=features,
            l2_regularization=1.0,
            early_stopping=False,
            random_state=seed,
        )
        losses = np.zeros(trees)
        for train, held in folds:
            stages = own.fit(x[train], y[train]).staged_predict_proba(x[held])
            losses += [_loss(stage, y[held]) for stage in stages]
        found.append((losses.min(), own.set_params(max_iter=int(losses.argmin()) + 1)))
    return min(found, key=lambda pair: pair[0])[1]


def _loss(probabilities: Array, y: Array) -> float:
    return -np.log(probabilities[np.arange(len(y)), y].clip(1e-15)).sum()
