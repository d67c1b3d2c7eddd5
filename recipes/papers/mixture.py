"""SGLD on a two-mode posterior, beside the exact one: what it finds, and why it needs no test.

Welling and Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics".
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import trange

import torch_bayes as tb

from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder
from ..common.plots import BLUE, GREY, ORANGE, new_figure, png

POINTS, VARIANCE, CHAINS = 100, 2.0, 200
PRECISIONS = torch.tensor([1 / 10, 1.0])
FIRST_STEP, LAST_STEP = 1e-2, 1e-4  # The paper's ε, which is 2·lr/N.
EDGES = torch.linspace(-1.5, 2.5, 81), torch.linspace(-3.0, 3.0, 81)
PLOTS = "posterior.png", "steps.png"
_CELL = 5  # Grid points along a cell's side, where the two distributions are compared.


class Mixture(nn.Module):
    """x ~ ½·N(θ₁, 2) + ½·N(θ₁ + θ₂, 2). Each row of θ is a chain of its own."""

    def __init__(self, theta: Tensor) -> None:
        super().__init__()
        self.theta = nn.Parameter(theta)

    def forward(self, x: Tensor) -> Tensor:
        """−log p(x | θ), up to a constant, for points shaped (chain, point) or (point,)."""
        first, second = self.theta.cumsum(1).unsqueeze(2).unbind(1)
        return -torch.logaddexp(
            *(-(x - mean).square() / (2 * VARIANCE) for mean in (first, second))
        )


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "mixture")
    text = f"of each of {CHAINS} chains, on one point at a time (default: 50000)"
    parser.add_argument("--steps", type=number(int, 1000), default=50_000, help=text)


def run(flags: dict[str, Any]) -> None:
    out = OutputFolder(flags["out"], PLOTS)
    out.prepare(resuming=False)
    torch.manual_seed(flags["seed"])
    x = two_mode_data()

    samples, noise = run_sgld(x, flags["steps"])
    draws = samples.stack()["theta"][0]
    weights = samples.weights.float().repeat_interleave(CHAINS)
    found = torch.histogramdd(draws.flatten(0, 1), EDGES, weight=weights / weights.sum()).hist
    exact = exact_posterior(x)
    rejection = {
        step: rejection_rate(x, draws[-1, :1], step, flags["steps"] // 100)
        for step in torch.logspace(-1, -6, 6, dtype=torch.float64).tolist()
    }

    cells = nn.functional.avg_pool2d((found - exact)[None], _CELL, divisor_override=1)
    results: dict[str, Any] = {
        "sgld": summary(found),
        "exact": summary(exact),
        # What falls off the grid counts as a miss.
        "total_variation": (cells.abs().sum() + 1 - found.sum()).item() / 2,
        "noise": noise,
        "mala": {"step": list(rejection), "rejection_rate": list(rejection.values())},
    }
    print(
        f"\n{'':6}{'mean of θ₁':>12}{'of θ₂':>8}{'sd of θ₁':>10}{'of θ₂':>8}{'mass at θ₂ > 0':>16}"
    )
    for name, title in (("exact", "Exact"), ("sgld", "SGLD")):
        own = results[name]
        row = *own["mean"], *own["std"], own["upper_mass"]
        print("{:6}{:12.3f}{:8.3f}{:10.3f}{:8.3f}{:16.3f}".format(title, *row))
    print(f"Total variation distance: {results['total_variation']:.3f}")

    out.write(PLOTS[0], png(_posteriors(exact, found)))
    out.write(PLOTS[1], png(_steps(noise, rejection)))
    out.finish(results, flags)


def two_mode_data() -> Tensor:
    """Points from θ = (0, 1). Most such sets give one long ridge, so those are drawn again."""
    while True:
        x = torch.randint(2, (POINTS,)) + VARIANCE**0.5 * torch.randn(POINTS)
        along = exact_posterior(x).sum(0)
        if 0.2 < along[len(along) // 2] / along.max() < 0.4:
            return x


def run_sgld(x: Tensor, steps: int) -> tuple[tb.Samples, dict[str, list[float]]]:
    """The draws, and the variance that the gradient and the injection add at some of the steps."""
    model = Mixture(torch.randn(CHAINS, 2) * PRECISIONS.rsqrt())
    lr = FIRST_STEP * POINTS / 2
    sampler = tb.SGLD(model.parameters(), lr, num_data=POINTS, prior_precision=PRECISIONS)
    decay = tb.PolynomialDecay.between(sampler, final_ratio=LAST_STEP / FIRST_STEP, steps=steps)
    watched = set(torch.logspace(0, 1, 50, base=steps).long().tolist())
    noise: dict[str, list[float]] = {"step": [], "gradient": [], "injected": []}
    with (samples := tb.Samples(model)).collect(sampler, burn_in=steps // 5, every=steps // 1000):
        for step in trange(1, steps + 1, desc="sampling", disable=None):
            if step in watched:
                lr = sampler.param_groups[0]["lr"]
                noise["step"].append(step)
                noise["gradient"].append(lr**2 * gradient_variance(model.theta, x))
                noise["injected"].append(2 * lr / POINTS)
            sampler.zero_grad()
            model(x[torch.randint(POINTS, (CHAINS, 1))]).sum().backward()
            sampler.step()
            decay.step()
    return samples, noise


def gradient_variance(theta: Tensor, x: Tensor) -> float:
    """Over the points, of θ₁'s gradient, as a mean over the chains."""
    copies = Mixture(theta.detach().repeat_interleave(POINTS, 0))
    [grads] = torch.autograd.grad(copies(x.repeat(len(theta)).unsqueeze(1)).sum(), copies.theta)
    return grads[:, 0].view(-1, POINTS).var(1).mean().item()


def rejection_rate(x: Tensor, start: Tensor, step: float, transitions: int) -> float:
    """MALA proposes what SGLD would do with all the data. Its lr is a length, √ε."""
    model, x, chances = Mixture(start.double()), x.double(), []
    settings: dict[str, Any] = {"num_data": POINTS, "prior_precision": PRECISIONS, "warmup": 0}
    sampler = tb.MALA(model.parameters(), step**0.5, **settings)

    def closure() -> Tensor:
        sampler.zero_grad()
        (loss := model(x).mean()).backward()
        return loss

    for _ in range(transitions):
        sampler.step(closure, unchanged=True)
        chances.append(1 - sampler.statistics["acceptance"])
    return sum(chances) / transitions


@torch.no_grad()
def exact_posterior(x: Tensor) -> Tensor:
    """The mass of each point of the grid."""
    theta = _grid()
    energy = Mixture(theta)(x).sum(1) + (PRECISIONS * theta.square()).sum(1) / 2
    return (-energy).softmax(0).view(len(EDGES[0]) - 1, -1)


def summary(mass: Tensor) -> dict[str, Any]:
    theta, shares = _grid(), mass.flatten() / mass.sum()
    mean, upper = shares @ theta, shares[theta[:, 1] > 0].sum().item()
    std = (shares @ (theta - mean).square()).sqrt()
    return {"mean": mean.tolist(), "std": std.tolist(), "upper_mass": upper}


def _grid() -> Tensor:
    return torch.cartesian_prod(*((edges[1:] + edges[:-1]) / 2 for edges in EDGES))


def _posteriors(exact: Tensor, found: Tensor) -> Any:
    figure, levels = new_figure(8.5, 4.2), exact.max() * torch.tensor([0.1, 0.4, 0.7])
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, mass in zip(panels, ("Exact", "SGLD"), (exact, found), strict=True):
        edges = (each.numpy() for each in EDGES)
        axes.pcolormesh(*edges, mass.T.numpy(), cmap="Blues", vmin=0, vmax=exact.max())
        axes.contour(
            *_grid().T.unflatten(1, exact.shape).numpy(),
            exact.numpy(),
            levels,
            colors="k",
            linewidths=0.5,
        )
        axes.set(title=title, xlabel="θ₁")
    panels[0].set_ylabel("θ₂")
    return figure


def _steps(noise: dict[str, list[float]], rejection: dict[float, float]) -> Any:
    figure = new_figure(9.5, 4)
    left, right = figure.subplots(1, 2)
    left.loglog(noise["step"], noise["gradient"], color=ORANGE, label="from the gradient")
    left.loglog(noise["step"], noise["injected"], color=BLUE, label="injected")
    left.set(title="Sampling begins where the injection wins", xlabel="step")
    left.set_ylabel("variance of a step in θ₁")
    right.loglog(list(rejection), list(rejection.values()), "o-", color=BLUE)
    right.axvspan(LAST_STEP, FIRST_STEP, color=GREY, alpha=0.2, label="SGLD's steps")
    right.set(title="Small steps need no test", xlabel="ε", ylabel="MALA's rejection rate")
    for axes in (left, right):
        axes.legend()
        axes.grid(alpha=0.3)
    return figure
