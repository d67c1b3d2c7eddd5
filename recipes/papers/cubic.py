"""Error bars on y = x³ + noise from 20 points: HMC, Laplace, SGLD, and a student of SGLD.

Korattikara, Rathod, Murphy and Welling (2015), "Bayesian dark knowledge".
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import torch_bayes as tb

from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder
from ..common.plots import BLUE, GREEN, GREY, ORANGE, new_figure, png
from ..common.scores import regression_scores
from .gold import hmc_samples

POINTS, NOISE = 20, 3.0
X_UNIT, Y_UNIT = 2.0, 25.0  # The networks see x / X_UNIT and y / Y_UNIT, which are about 1.
DATA_EDGE, PLOT_EDGE = 4.0, 6.0
PLOT = "error_bars.png"
_CHAINS = 20
_TITLES = {"hmc": "HMC", "laplace": "Laplace", "sgld": "SGLD", "student": "Student of SGLD"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "cubic")
    text = f"of each of {_CHAINS} SGLD chains (default: 300000)"
    parser.add_argument("--steps", type=number(int, 200), default=300_000, help=text)


def run(flags: dict[str, Any]) -> None:
    out = OutputFolder(flags["out"], [PLOT])
    out.prepare(resuming=False)
    torch.manual_seed(flags["seed"])
    train, test = cubic(POINTS), cubic(5000)
    predictors, prior_precision = fit(train, flags["steps"])

    grid = torch.linspace(-PLOT_EDGE, PLOT_EDGE, 241).unsqueeze(1) / X_UNIT
    curves = {name: predictor.predict(grid) for name, predictor in predictors.items()}
    results: dict[str, Any] = {}
    print(
        f"\n{'':16}{'RMSE':>7}{'log-likelihood':>16}{'95% coverage':>14}{'sd at 0':>9}{'at ±6':>7}"
    )
    for name, predictor in predictors.items():
        stds = Y_UNIT * curves[name].variance.sqrt().flatten()
        results[name] = regression_scores(predictor.predict(test[0]), test[1], Y_UNIT) | {
            "std_at_centre": stds[len(stds) // 2].item(),
            "std_at_edges": stds[[0, -1]].mean().item(),
        }
        print(
            "{:16}{:7.2f}{:16.3f}{:14.3f}{:9.1f}{:7.1f}".format(
                _TITLES[name], *results[name].values()
            )
        )

    out.write(PLOT, png(_error_bars(grid, curves, train)))
    out.finish(results | {"prior_precision": prior_precision}, flags)


def cubic(points: int) -> tuple[Tensor, Tensor]:
    x = torch.empty(points, 1).uniform_(-DATA_EDGE, DATA_EDGE)
    return x / X_UNIT, (x**3 + NOISE * torch.randn(points, 1)) / Y_UNIT


def fit(train: tuple[Tensor, Tensor], steps: int) -> tuple[dict[str, Any], float]:
    """The predictors, and the prior that the evidence chose for all of them."""
    likelihood = tb.Gaussian(NOISE / Y_UNIT)
    model = nn.Sequential(nn.Linear(1, 10), nn.ReLU(), nn.Linear(10, 1))
    laplace = tb.train_with_evidence(model, likelihood, train, groups="all", noise=False)

    def sgld(params: Any) -> tb.SGLD:
        return tb.SGLD(params, 3e-4, num_data=POINTS, prior_precision=laplace.prior_precision)

    samples = tb.sample(
        model,
        likelihood,
        train,
        sampler=sgld,
        steps=steps,
        chains=_CHAINS,
        burn_in=steps // 2,
        every=steps // 100,
    )

    # SGLD needs far more steps than the others: the data's stiffest direction limits its lr.
    lessons, draws = min(steps // 4, 2500), min(steps // 10, 4000)
    leapfrog = max(50, min(steps // 1000, 400))
    student = nn.Sequential(nn.Linear(1, 100), nn.ReLU(), nn.Linear(100, 2))
    optimizer = torch.optim.Adam(student.parameters(), 0.01)
    distiller = tb.Distiller.from_posterior(
        samples,
        student,
        optimizer,
        student_inputs=tb.UniformBox(-PLOT_EDGE / X_UNIT, PLOT_EDGE / X_UNIT),
        student_scheduler=CosineAnnealingLR(optimizer, lessons),
    ).fit(train[0].repeat(10, 1), steps=lessons)
    hmc = hmc_samples(model, likelihood, train, laplace.prior_precision, draws, leapfrog, 0.98)
    return {
        "hmc": hmc,
        "laplace": laplace,
        "sgld": samples,
        "student": distiller,
    }, laplace.prior_precision


def _error_bars(
    grid: Tensor, curves: dict[str, tb.Prediction], train: tuple[Tensor, Tensor]
) -> Any:
    figure, x = new_figure(14, 4.2), X_UNIT * grid.flatten()
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (name, curve), colour in zip(
        panels, curves.items(), (GREY, GREEN, BLUE, ORANGE), strict=True
    ):
        lower, upper = (Y_UNIT * edge.flatten() for edge in curve.interval(0.95))
        axes.fill_between(x, lower, upper, color=colour, alpha=0.25, label="95% interval")
        axes.plot(x, Y_UNIT * curve.mean.flatten(), color=colour, label="mean")
        axes.plot(x, x**3, "k--", linewidth=0.8, label="x³")
        axes.scatter(X_UNIT * train[0], Y_UNIT * train[1], s=12, color="k", zorder=3)
        axes.set(title=_TITLES[name], xlabel="x", ylim=(-170, 170))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("y")
    panels[0].legend(loc="upper left")
    return figure
