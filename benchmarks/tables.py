"""The estimators on public tables, beside published results and tuned baselines.

    python benchmarks/tables.py DATA airfoil bikesharing --runs 3

DATA holds the folders uci and tables. Run i has seed i, and the i-th split where there are several.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from sklearn.model_selection import StratifiedKFold, train_test_split

import torch_bayes as tb
from torch_bayes.integrations.sklearn import BayesianClassifier, BayesianRegressor
from torch_bayes.recipes.tables.baselines import BASELINES, tuned

STANDARDISED = ("airfoil", "bikesharing")
UCI = ("bostonHousing", "concrete", "energy", "power-plant", "yacht")
CLASSES = ("glass_proc", "ionosphere", "sonar_proc", "wine_white_proc")

Scores = dict[str, float]


def regression(name: str, run: int, flags: argparse.Namespace) -> Scores:
    folder = flags.data / ("uci" if name in UCI else "tables") / name
    table = np.loadtxt(folder / "data.csv", delimiter=",", skiprows=1)
    splits = np.loadtxt(folder / "test_indices.csv", int, delimiter=",", ndmin=2)
    test = splits[0 if flags.validation else run % len(splits)]
    train = np.setdiff1d(np.arange(len(table)), test)
    if flags.validation:
        test = np.array_split(np.random.default_rng(0).permutation(train), 6)[run % 6]
        train = np.setdiff1d(train, test)
    x, y, started = table[:, :-1], table[:, -1], time.perf_counter()
    model = BayesianRegressor(random_state=run, **flags.settings).fit(x[train], y[train])
    seconds = time.perf_counter() - started

    targets = torch.from_numpy((y[test] - model.centre_) / model.unit_)[:, None]
    found = tb.score(prediction := model.predictive(x[test]), targets)
    unit = 1.0 if name in STANDARDISED else float(model.unit_)
    gaussian = stats.norm.logpdf(targets, prediction.mean, prediction.variance.sqrt()).mean()
    return {
        "rmse": unit * found["rmse"],
        "log_likelihood": found["log_likelihood"] - np.log(unit),
        "gaussian_nll": np.log(unit) - gaussian,
        "coverage": found["coverage"],
        "seconds": seconds,
    }


def classification(name: str, run: int, flags: argparse.Namespace) -> Scores:
    """The small tables go by five folds. White wine has one test set, of a fifth of its rows."""
    table = np.loadtxt(flags.data / "tables" / "classification" / f"{name}.data.gz")
    x, y = table[:, :-1], np.unique(table[:, -1], return_inverse=True)[1]
    train, test = np.arange(len(y)), None
    if name != "wine_white_proc":
        train, test = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))[run % 5]
    for _ in range((test is None) + flags.validation):
        train, test = train_test_split(train, test_size=0.2, stratify=y[train], random_state=0)
    started = time.perf_counter()
    models = {
        "ours": BayesianClassifier(random_state=run, **flags.settings).fit(x[train], y[train])
    }
    seconds = time.perf_counter() - started
    models |= {method: tuned(method, x[train], y[train], 1.0, run) for method in BASELINES}
    return {
        method: -np.log(own.predict_proba(x[test])[np.arange(len(y[test])), y[test]]).mean()
        for method, own in models.items()
    } | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="+", choices=[*STANDARDISED, *UCI, *CLASSES])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="score training rows, held out")
    parser.add_argument("--settings", type=json.loads, default={}, help='as {"effort": 2}')
    flags = parser.parse_args()
    for name in flags.tables:
        runs = []
        for run in range(flags.runs):
            runs.append((classification if name in CLASSES else regression)(name, run, flags))
            print(name, run, *(f"{key} {value:.4f}" for key, value in runs[-1].items()), flush=True)
        for key in runs[0]:
            values = [own[key] for own in runs]
            error = f" ± {stats.sem(values):.4f}" if values[1:] else ""
            print(f"    {name} {key}: {np.mean(values):.4f}{error}", flush=True)


if __name__ == "__main__":
    main()
