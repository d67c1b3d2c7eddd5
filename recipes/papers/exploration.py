"""Why HMC explores faster: beside random walk and Langevin at equal cost; Euler and leapfrog.

Neal (1996), "Bayesian learning for neural networks", chapter 3.
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import trange

import torch_bayes as tb

from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder
from ..common.plots import BLUE, GREEN, GREY, ORANGE, new_figure, png
from .robot_arm import NOISE, TRAINING_CASES, robot_arm

PLOTS = ("network.png", "banana.png", "integrators.png")
_TITLES = {"random_walk": "Random walk", "langevin": "Langevin", "hmc": "HMC"}
_COLOURS = {"random_walk": ORANGE, "langevin": GREEN, "hmc": BLUE}
_WARMUP = 150
_BANANA_CALLS, _BANANA_LEAPFROG, _BANANA_WIDTH = 6000, 1000, 0.002


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "exploration")
    add = parser.add_argument
    add("--rounds", type=number(int, 2), default=25, help="super-transitions (default: 25)")
    add(
        "--steps",
        type=number(int, 10),
        default=2000,
        help="calls of the loss in each (default: 2000)",
    )


def run(flags: dict[str, Any]) -> None:
    out = OutputFolder(flags["out"], PLOTS)
    out.prepare(resuming=False)
    torch.manual_seed(flags["seed"])
    data = robot_arm(TRAINING_CASES)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))
    laplace = tb.train_with_evidence(model, tb.Gaussian(NOISE), data, noise=False, steps=100)

    results: dict[str, Any] = {}
    print(f"\n{'':13}{'step':>9}{'accepted':>10}{'mean move of the output weights':>33}")
    for name, title in _TITLES.items():
        results[name] = own = explore(name, laplace, data, flags["rounds"], flags["steps"])
        print(f"{title:13}{own['step']:9.2g}{own['acceptance_rate']:10.0%}{own['mean_move']:33.4f}")
    paths, orbits = {name: banana_path(name) for name in _TITLES}, oscillator_orbits()
    for name, path in paths.items():
        results[name]["banana_span"] = (path[:, 0].max() - path[:, 0].min()).item()
    results["energy_growth"] = {
        name: orbit[-1].square().sum().item() for name, orbit in orbits.items()
    }

    figures = _network(results, flags["steps"]), _banana(paths), _integrators(orbits)
    for name, figure in zip(PLOTS, figures, strict=True):
        out.write(name, png(figure))
    out.finish(results, flags)


def make_sampler(name: str, params: Any, leapfrog: int, **settings: Any) -> tuple[Any, int]:
    """A sampler that adapts its step alone, and the calls of the loss that a transition takes."""
    settings |= {"warmup": _WARMUP, "mass": "unit"}
    if name == "hmc":
        return tb.HMC(params, 1e-3, num_leapfrog=leapfrog, **settings), leapfrog
    return (tb.MALA if name == "langevin" else tb.RandomWalk)(params, 1e-3, **settings), 1


def explore(
    name: str, laplace: tb.Laplace, data: tuple[Tensor, Tensor], rounds: int, steps: int
) -> dict[str, Any]:
    """Tracks the root mean square of the hidden-to-output weights, from the trained network on."""
    model, priors = copy.deepcopy(laplace.model), laplace.prior_precision
    groups = [{"params": p, "prior_precision": priors[key]} for key, p in model.named_parameters()]
    sampler, calls = make_sampler(name, groups, min(100, steps // 10), num_data=TRAINING_CASES)

    def closure() -> Tensor:
        loss = laplace.likelihood.loss(model(data[0]), data[1])
        if sampler.uses_gradients:
            loss.backward()
        return loss

    while sampler.warming_up:
        sampler.step(closure, unchanged=True)
    weights, trace = model.get_parameter("2.weight"), []
    for _ in trange(rounds, desc=_TITLES[name], disable=None, leave=False):
        for _ in range(steps // calls):
            sampler.step(closure, unchanged=True)
        trace.append(weights.detach().clone())
    stack = torch.stack(trace).flatten(1)
    return {
        "step": sampler.param_groups[0]["lr"],
        "acceptance_rate": sampler.acceptance_rate,
        "mean_move": stack.diff(dim=0).square().mean(1).sqrt().mean().item(),
        "output_weights_rms": stack.square().mean(1).sqrt().tolist(),
    }


def banana(theta: Tensor) -> Tensor:
    """The negative log density of x ~ N(0, 1) and y ~ N(x², 0.002²): a thin, curved ridge."""
    x, y = theta.unbind(-1)
    return (x**2 + ((y - x**2) / _BANANA_WIDTH) ** 2) / 2


def banana_path(name: str) -> Tensor:
    """Every position at which the loss was called."""
    theta, path = torch.tensor([0.5, 0.25], requires_grad=True), list[Tensor]()
    # Short trajectories find the step as well as long ones would.
    sampler, _ = make_sampler(name, [theta], leapfrog=10, num_data=1, weight_decay=0)

    def closure() -> Tensor:
        path.append(theta.detach().clone())
        (loss := banana(theta)).backward()
        return loss

    while sampler.warming_up:
        sampler.step(closure)
    if name == "hmc":
        sampler.param_groups[0]["num_leapfrog"] = _BANANA_LEAPFROG
    nn.init.zeros_(theta)
    path.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The banana's ends do upset a fixed step.
        while len(path) < _BANANA_CALLS:
            sampler.step(closure, unchanged=True)
    points = torch.stack(path[:_BANANA_CALLS])
    return points[banana(points) < 1000]  # Without the flight of a trajectory that diverged.


def oscillator_orbits(step: float = 0.3, count: int = 20) -> dict[str, Tensor]:
    """(θ, p) under H = (θ² + p²)/2 from (0, 1). The true orbit is the unit circle."""

    def euler(theta: float, p: float) -> tuple[float, float]:
        return theta + step * p, p - step * theta

    def leapfrog(theta: float, p: float) -> tuple[float, float]:
        p -= step / 2 * theta
        theta += step * p
        return theta, p - step / 2 * theta

    def orbit(rule: Callable[[float, float], tuple[float, float]]) -> Tensor:
        states = [(0.0, 1.0)]
        for _ in range(count):
            states.append(rule(*states[-1]))
        return torch.tensor(states)

    return {"euler": orbit(euler), "leapfrog": orbit(leapfrog)}


def _network(results: dict[str, Any], steps: int) -> Any:
    axes = (figure := new_figure(8, 4.2)).subplots()
    for name, title in _TITLES.items():
        label = f"{title}, {results[name]['acceptance_rate']:.0%} accepted"
        axes.plot(
            results[name]["output_weights_rms"],
            "o-",
            markersize=3,
            color=_COLOURS[name],
            label=label,
        )
    axes.set(xlabel=f"super-transitions of {steps:,} calls", ylabel="RMS of the output weights")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _banana(paths: dict[str, Tensor]) -> Any:
    figure = new_figure(12, 4.2)
    figure.suptitle(f"Where each made its {_BANANA_CALLS:,} calls, from the origin", fontsize=10)
    x = torch.linspace(-2, 2, 200)
    for axes, (name, path) in zip(figure.subplots(1, 3, sharey=True), paths.items(), strict=True):
        axes.plot(x, x**2, color=GREY, linewidth=0.8, label="the ridge, out to two sd")
        axes.plot(*path.T, ".", markersize=5, color=_COLOURS[name])
        axes.set(title=_TITLES[name])
    figure.axes[0].legend()
    return figure


def _integrators(orbits: dict[str, Tensor]) -> Any:
    figure, angles = new_figure(8, 4.2), torch.linspace(0, 2 * torch.pi, 200)
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (name, orbit), colour in zip(panels, orbits.items(), (ORANGE, BLUE), strict=True):
        axes.plot(angles.sin(), angles.cos(), color=GREY, linewidth=0.8)
        axes.plot(*orbit.T, "o-", markersize=4, color=colour)
        axes.set(title=name.capitalize(), xlabel="position", ylabel="momentum", aspect="equal")
    return figure
