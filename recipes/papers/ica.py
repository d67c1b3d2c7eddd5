"""Unmixes known sources with SGLD and MALA, and finds the ones that the data cannot pin down.

Welling and Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics".
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Laplace

import torch_bayes as tb

from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder
from ..common.plots import BLUE, ORANGE, new_figure, png

POINTS, BATCH, LR = 1000, 100, 0.02
HEAVY, GAUSSIAN = 4, 2  # Any rotation of Gaussian sources is as good as they are.
PLOT = "unmixing.png"
_METHODS = {"sgld": ("SGLD", BLUE), "mala": ("MALA", ORANGE)}
_DRAWS = 500


class Unmixing(nn.Module):
    """Recovers the sources as s = W·x, each with the logistic density."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(size))

    def forward(self, x: Tensor) -> Tensor:
        """log p(x | W)."""
        sources = x @ self.weight.T
        log_densities = -sources - 2 * nn.functional.softplus(-sources)
        return log_densities.sum(1) + self.weight.slogdet().logabsdet


class OwnDensity(tb.Likelihood):
    """For a model whose output is its input's log density, and which needs no target."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return -output.mean()


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "ica")
    text = "through the data, for each method (default: 5000)"
    parser.add_argument("--passes", type=number(int, _DRAWS), default=5000, help=text)


def run(flags: dict[str, Any]) -> None:
    out = OutputFolder(flags["out"], [PLOT])
    out.prepare(resuming=False)
    torch.manual_seed(flags["seed"])
    x, mixing = mixed_sources()
    results: dict[str, Any] = {}
    print(f"\n{'':6}{'Amari distance':>16}   instability of each source")
    for name, (title, _) in _METHODS.items():
        own = results[name] = judge(*sample(name, x, flags["passes"]), x, mixing)
        indices = " ".join(f"{index:6.3f}" for index in own["instability"])
        print(f"{title:6}{own['amari_distance']:16.3f}   {indices}")
    print(f"The last {GAUSSIAN} sources are Gaussian.")
    out.write(PLOT, png(_unmixing(results)))
    out.finish(results, flags)


def mixed_sources() -> tuple[Tensor, Tensor]:
    """The mixtures, whitened so that one step size suits every weight, and their mixing matrix."""
    heavy = Laplace(0, 0.5**0.5).sample((POINTS, HEAVY))
    sources = torch.cat([heavy, torch.randn(POINTS, GAUSSIAN)], 1)
    mixing = torch.randn(HEAVY + GAUSSIAN, HEAVY + GAUSSIAN)
    mixing = torch.linalg.solve(torch.linalg.cholesky((mixing @ sources.T).cov()), mixing)
    return sources @ mixing.T, mixing


def sample(method: str, x: Tensor, passes: int) -> tuple[Tensor, Tensor]:
    """Draws of W, and the passes that each had cost."""
    settings: dict[str, Any] = {"num_data": POINTS, "prior_precision": 1.0}

    def sampler(params: Any) -> tb.Sampler:
        if method == "sgld":
            return tb.SGLD(params, LR, **settings)
        return tb.MALA(params, 0.01, warmup=min(200, passes // 10), **settings)

    batch_size = BATCH if method == "sgld" else None
    steps = passes * POINTS // (batch_size or POINTS)
    model, data = Unmixing(x.shape[1]), (x, torch.zeros(POINTS))
    options: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "every": steps // _DRAWS}
    samples = tb.sample(model, OwnDensity(), data, sampler=sampler, **options)
    return samples.stack()["weight"][0], torch.tensor(samples.steps) * passes / steps


def judge(draws: Tensor, passes: Tensor, x: Tensor, mixing: Tensor) -> dict[str, Any]:
    """The instability index of row i is Σⱼ var(Wᵢⱼ)·var(xⱼ), over the second half."""
    from scipy.optimize import linear_sum_assignment

    settled = draws[len(draws) // 2 :]
    # Rows come in any order, so each source gets the one that is most like it.
    _, rows = linear_sum_assignment((settled @ mixing).abs().mean(0).T, maximize=True)
    distances = amari_distance((draws @ mixing)[:, rows[:HEAVY], :HEAVY])
    return {
        "amari_distance": distances[len(draws) // 2 :].mean().item(),
        "instability": (settled.var(0) @ x.var(0))[rows].tolist(),
        "history": {"passes": passes.tolist(), "amari_distance": distances.tolist()},
    }


def amari_distance(products: Tensor) -> Tensor:
    """Of each W·A, from 0 for a scaled permutation up to 1."""
    sizes, count = products.abs(), products.shape[-1]
    excess = sum((sizes.sum(axis) / sizes.amax(axis) - 1).sum(-1) for axis in (-1, -2))
    return torch.as_tensor(excess) / (2 * count * (count - 1))


def _unmixing(results: dict[str, Any]) -> Any:
    figure, places = new_figure(11, 4), torch.arange(HEAVY + GAUSSIAN)
    left, right = figure.subplots(1, 2)
    for shift, (name, (title, colour)) in zip((-0.2, 0.2), _METHODS.items(), strict=True):
        left.loglog(*results[name]["history"].values(), color=colour, linewidth=0.8, label=title)
        right.bar(places + shift, results[name]["instability"], 0.4, color=colour, label=title)
    left.set(title="Amari distance of the heavy-tailed sources", xlabel="passes through the data")
    right.set(title="Instability index", ylabel="Σⱼ var(Wᵢⱼ)·var(xⱼ)")
    right.set_xticks(places, ["heavy"] * HEAVY + ["Gaussian"] * GAUSSIAN)
    left.legend()
    return figure
