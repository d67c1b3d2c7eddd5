"""A wider Bayesian network does not overfit: HMC and the evidence, from one unit to the limit.

Neal (1996), "Bayesian learning for neural networks", chapter 2.
"""

import argparse
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal, Normal
from tqdm.auto import trange

import torch_bayes as tb

from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder
from ..common.plots import BLUE, GREEN, GREY, ORANGE, new_figure, png
from .gold import hmc_samples

Data = tuple[Tensor, Tensor]

POINTS, NOISE, INPUT_STD = 20, 0.25, 3.0
WIDTHS = [1, 3, 10, 100, 1000]
PLOTS = ("predictions.png", "against_width.png")
GRID = torch.linspace(-1.5, 1.5, 151).unsqueeze(1)


class Network(nn.Module):
    """The scales are in the forward pass, so that every weight is N(0, 1), which suits HMC."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.hidden, self.output = width, nn.Linear(1, width), nn.Linear(width, 1)

    def prior(self) -> tb.Prior:
        return tb.Prior(self, {"*": Normal(0, 1)})

    def features(self, x: Tensor) -> Tensor:
        return torch.tanh(INPUT_STD * self.hidden(x)) / math.sqrt(self.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.features(x))


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "gp-vs-network")
    kind, text = number(int, 1, below=10**5), f"(default: {' '.join(map(str, WIDTHS))})"
    parser.add_argument("--widths", type=kind, nargs="+", default=WIDTHS, help=text)
    text = "of HMC at each width; the evidence's draws grow with it (default: 1000)"
    parser.add_argument("--draws", type=number(int, 20), default=1000, help=text)


def run(flags: dict[str, Any]) -> None:
    out = OutputFolder(flags["out"], PLOTS)
    out.prepare(resuming=False)
    torch.manual_seed(flags["seed"])
    train, test, likelihood, draws = wave(POINTS), wave(2000), tb.Gaussian(NOISE), flags["draws"]
    gp = tb.InfiniteNetwork(Network(1).prior()).fit(train, likelihood)
    limit = score(gp.predict(test[0]), test[1]) | {"log_evidence": gp.log_evidence()}
    process, curves, rows = gp.predict(GRID), {}, []

    print(f"\n{'units':>8}{'test RMSE':>11}{'log-lik.':>10}{'log evidence':>14}{'±':>6}", end="")
    print(f"{'gap to limit':>14}{'RMSE, no prior':>16}")
    for width in sorted(set(flags["widths"])):
        samples = hmc_samples(Network(width), likelihood, train, 1.0, draws, 30)
        fitted, curve = least_squares(Network(width), train), samples.predict(GRID)
        plain = score(tb.predict(fitted, test[0], likelihood), test[1])
        networks = draws * max(5, 500 // width)
        evidence, error = finite_log_evidence(Network(width), train, NOISE, networks)
        rows.append(
            {"width": width, **score(samples.predict(test[0]), test[1])}
            | {"log_evidence": evidence, "log_evidence_error": error}
            | {"gap_to_process": _rms(curve.mean - process.mean)}
            | {"least_squares_test_rmse": plain["test_rmse"]}
        )
        curves[f"HMC, width {width:,}"] = curve, tb.predict(fitted, GRID, likelihood).mean
        print("{:8}{:11.3f}{:10.3f}{:14.2f}{:6.2f}{:14.3f}{:16.3f}".format(*rows[-1].values()))
    print("{:>8}{:11.3f}{:10.3f}{:14.2f}".format("∞", *limit.values()))

    out.write(PLOTS[0], png(_predictions(curves, process, train)))
    out.write(PLOTS[1], png(_against_width(rows, limit)))
    out.finish({"networks": rows, "process": limit}, flags)


def wave(points: int) -> Data:
    x = torch.empty(points, 1).uniform_(-1, 1)
    return x, (4 * x).sin() + NOISE * torch.randn(points, 1)


def least_squares(model: Network, data: Data) -> Network:
    """The same network trained without its prior, from one of that prior's draws."""
    model.load_state_dict(model.prior().sample(1)[0])
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in trange(5000, desc="Adam", disable=None, leave=False):
        optimizer.zero_grad()
        (model(data[0]) - data[1]).square().mean().backward()
        optimizer.step()
    return model


def finite_log_evidence(model: Network, data: Data, noise: float, n: int) -> tuple[float, float]:
    """log p(data) and its standard error, with no Laplace approximation.

    Given the hidden units, the targets are Gaussian. That density is averaged over ``n`` draws of
    the hidden layer from the prior.
    """
    (x, y), prior, parts = data, model.prior(), []
    step = max(1, min(10_000, 200_000 // model.width))
    for done in trange(0, n, step, desc="evidence", disable=None, leave=False):
        count = min(step, n - done)
        features = prior.functions(x, count, forward=Network.features).double()  # type: ignore[arg-type]
        covariance = features @ features.mT + 1 + noise**2 * torch.eye(len(x))
        given_units = MultivariateNormal(y[:, 0].double(), covariance, validate_args=False)
        parts.append(given_units.log_prob(covariance.new_zeros(len(x))))
    logs = torch.cat(parts)
    return logs.logsumexp(0).item() - math.log(n), logs.softmax(0).std().item() * math.sqrt(n)


def score(prediction: tb.Prediction, y: Tensor) -> dict[str, float]:
    found = tb.score(prediction, y)
    return {f"test_{name}": found[name] for name in ("rmse", "log_likelihood")}


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def _predictions(
    curves: dict[str, tuple[tb.Prediction, Tensor]], process: tb.Prediction, train: Data
) -> Any:
    figure, x = new_figure(3 * len(curves) + 1, 3.8), GRID.flatten()
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (title, (curve, plain)) in zip(panels, curves.items(), strict=True):
        lower, upper = (edge.flatten() for edge in curve.interval(0.95))
        axes.fill_between(x, lower, upper, color=BLUE, alpha=0.2, label="HMC's 95% interval")
        axes.plot(x, curve.mean, color=BLUE, label="HMC's mean")
        axes.plot(x, process.mean, "--", color=ORANGE, label="the infinite network")
        axes.plot(x, torch.cat(process.interval(0.95), 1), ":", color=ORANGE)
        axes.plot(x, plain, color=GREY, linewidth=0.8, label="trained without a prior")
        axes.scatter(*train, s=12, color="k", zorder=3)
        axes.set(title=title, xlabel="x", ylim=(-2.5, 2.5))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _against_width(rows: list[dict[str, Any]], limit: dict[str, float]) -> Any:
    figure, columns = new_figure(12, 3.8), {name: [row[name] for row in rows] for name in rows[0]}
    errors, evidence, gaps = figure.subplots(1, 3)
    widths = columns["width"]
    errors.plot(widths, columns["test_rmse"], "o-", color=BLUE, label="HMC")
    errors.plot(widths, columns["least_squares_test_rmse"], "o-", color=GREY, label="no prior")
    errors.axhline(limit["test_rmse"], color=ORANGE, linestyle="--", label="infinite network")
    evidence.errorbar(widths, columns["log_evidence"], columns["log_evidence_error"], fmt="o-")
    evidence.axhline(limit["log_evidence"], color=ORANGE, linestyle="--")
    gaps.semilogy(widths, columns["gap_to_process"], "o-", color=GREEN)
    titles = ("Test RMSE", "Log evidence", "RMS gap from HMC's mean to the limit's")
    for axes, title in zip((errors, evidence, gaps), titles, strict=True):
        axes.set(title=title, xlabel="hidden units", xscale="log")
        axes.grid(alpha=0.3)
    errors.legend()
    return figure
