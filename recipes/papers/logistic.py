"""Logistic regression with a Laplace prior, ten rows at a time: SGLD converges within one pass.

Welling and Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics".
"""

import argparse
import itertools
from typing import Any

import torch
from torch import nn
from torch.distributions import Laplace
from tqdm.auto import tqdm

import torch_bayes as tb

from ..common.errors import UsageError
from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder, user_path
from ..common.plots import BLUE, GREY, new_figure, png
from . import logistic_data
from .logistic_data import Data

BATCH, DECAY_OFFSET = 10, 150
PLOT = "convergence.png"
_LOOKS_A_PASS = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "logistic")
    text = "a folder with a9a, or a LIBSVM file; NAME.t is its test set (default: a bundled set)"
    parser.add_argument("--data", metavar="PATH", type=user_path, help=text)
    parser.add_argument("--passes", type=number(int, 1), default=10, help="(default: 10)")
    text = f"at the start; it falls as (1 + step/{DECAY_OFFSET})^−0.55 (default: 0.8)"
    parser.add_argument("--lr", type=number(float, 0, above=True), default=0.8, help=text)


def run(flags: dict[str, Any]) -> None:
    torch.manual_seed(flags["seed"])
    train, test = logistic_data.read(flags["data"])
    out = OutputFolder(flags["out"], [PLOT])
    out.prepare(resuming=False)
    model, likelihood = nn.Linear(train[0].shape[1], 1), tb.Bernoulli()
    try:
        history = sample(model, train, test, flags["passes"], flags["lr"])
    except tb.DivergenceError as error:
        raise UsageError(f"{error} Scale the features to about 1, or lower --lr.") from error

    last: dict[str, Any] = {"lr": history[-1]["lr"], "batch_size": BATCH}
    results: dict[str, Any] = {
        "one_pass": next(look for look in history if look["passes"] >= 1),
        "sgld": history[-1],
        "map": most_probable(train, test),
        "threshold": tb.sampling_threshold(model, likelihood, train, **last),
        "history": history,
    }
    print(f"\n{len(train[0]):,} training and {len(test[0]):,} test rows")
    print(f"{'':24}{'accuracy':>9}{'log-likelihood':>16}")
    titles = {
        "one_pass": "SGLD, after one pass",
        "sgld": "SGLD, at the end",
        "map": "Most probable",
    }
    for name, title in titles.items():
        print(f"{title:24}{results[name]['accuracy']:9.2%}{results[name]['log_likelihood']:16.4f}")
    print(
        f"Gradient noise is {results['threshold']:.2g} times the injected noise at worst. The "
        "spread of the draws is right only where that is well below 1."
    )
    out.write(PLOT, png(_convergence(history, results["map"])))
    out.finish(results, flags)


def sample(
    model: nn.Module, train: Data, test: Data, passes: int, lr: float, offset: int = DECAY_OFFSET
) -> list[dict[str, float]]:
    """The scores of the average so far, some times in each pass."""
    (x, y), likelihood, prior = train, tb.Bernoulli(), tb.Prior(model, {"*": Laplace(0, 1)})
    steps_a_pass, history = -(-len(x) // BATCH), []
    sampler = tb.SGLD(model.parameters(), lr, num_data=len(x), weight_decay=0)
    steps, every = passes * steps_a_pass, max(1, steps_a_pass // _LOOKS_A_PASS)
    decay = tb.PolynomialDecay(sampler, offset)
    batches = itertools.chain(*(torch.randperm(len(x)).split(BATCH) for _ in range(passes)))
    average = tb.RunningAverage(model, test[0], likelihood)
    with average.collect(sampler, every=every):
        for step, rows in enumerate(tqdm(batches, "sampling", steps, disable=None), 1):
            sampler.zero_grad()
            (likelihood.loss(model(x[rows]), y[rows]) + prior.penalty(len(x))).backward()
            sampler.step()
            decay.step()
            if step % every == 0 or step % steps_a_pass == 0:
                with torch.no_grad():
                    joint = -(likelihood.loss(model(x), y) + prior.penalty(len(x))).item()
                lr = sampler.param_groups[0]["lr"]
                look = {"passes": step / steps_a_pass, "lr": lr, "log_joint": joint}
                history.append(look | scores(average.predict(), test))
    return history


def most_probable(train: Data, test: Data) -> dict[str, float]:
    """The weights at the mode: under this prior, scikit-learn's lasso at C = 1."""
    import sklearn
    from sklearn.linear_model import LogisticRegression

    is_new = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 8)
    lasso = {"l1_ratio": 1.0} if is_new else {"penalty": "l1"}
    fitted = LogisticRegression(solver="liblinear", random_state=0, **lasso).fit(*train)
    logits = torch.from_numpy(fitted.decision_function(test[0])).unsqueeze(1)
    return scores(tb.Bernoulli().predictive(logits), test)


def scores(prediction: tb.Prediction, test: Data) -> dict[str, float]:
    found = tb.score(prediction, test[1])
    return {"accuracy": 1 - found["error"], "log_likelihood": found["log_likelihood"]}


def _convergence(history: list[dict[str, float]], mode: dict[str, float]) -> Any:
    figure, passes = new_figure(9.5, 4), [look["passes"] for look in history]
    panels = figure.subplots(1, 2)
    titles = {"log_joint": "The draw's log joint density, per example", "accuracy": "Test accuracy"}
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        axes.plot(passes, [look[name] for look in history], color=BLUE, label="SGLD's average")
        axes.set(title=title, xlabel="passes through the data")
        axes.grid(alpha=0.3)
    panels[1].axhline(mode["accuracy"], color=GREY, linestyle="--", label="most probable weights")
    panels[1].legend()
    return figure
