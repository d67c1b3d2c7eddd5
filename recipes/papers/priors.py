"""What priors over weights mean: a gallery of random functions, from 1 to 10,000 hidden units.

Neal (1996), "Bayesian learning for neural networks", chapter 2.
"""

import argparse
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Cauchy, Normal
from tqdm.auto import tqdm

import torch_bayes as tb

from ..common.flags import add_out_and_seed, number
from ..common.output import OutputFolder
from ..common.plots import BLUE, GREEN, ORANGE, new_figure, png

WIDTHS = (1, 10, 100, 1000, 10_000)
ROUGHNESS = 1.4
TITLES = {
    "smooth": "Smooth\ntanh units",
    "brownian": "Brownian\nstep units",
    "fractional": f"Fractional Brownian\nη = {ROUGHNESS}",
    "cauchy": "Cauchy weights\nstep units",
}
PLOTS = ("functions_1d.png", "functions_2d.png", "tanh_to_brownian.png", "joint_law.png")
LINE = torch.linspace(-1, 1, 1001).unsqueeze(1)
_SIDE = 100


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "priors")
    kind, text = number(int, 10, below=WIDTHS[-1] + 1), f"(default: {WIDTHS[-1]})"
    parser.add_argument("--max-width", type=kind, default=WIDTHS[-1], help=text)
    kind, text = number(int, 100, below=10**7), "networks for each joint law (default: 10000)"
    parser.add_argument("--draws", type=kind, default=10_000, help=text)


def run(flags: dict[str, Any]) -> None:
    out = OutputFolder(flags["out"], PLOTS)
    out.prepare(resuming=False)
    torch.manual_seed(flags["seed"])
    widths = [width for width in WIDTHS if width <= flags["max_width"]]

    exponents = {kind: roughness(prior_of(kind, widths[-1])) for kind in list(TITLES)[:3]}
    print(f"\nRoughness η at {widths[-1]:,} units")
    for (kind, measured), theory in zip(exponents.items(), (2, 1, ROUGHNESS), strict=True):
        print(f"  {kind:12}{measured:5.2f}, in theory {theory}")
    sharpening, sharpening_figure = tanh_to_brownian(widths[-1])
    print(f"\n{'tanh units: input weight sd':>29}{'η':>7}{'gap to the step kernel':>24}")
    for row in sharpening:
        print("{:29}{:7.2f}{:24.3f}".format(*row.values()))
    law, law_figure = joint_law(widths, flags["draws"])
    print(f"\n{'Two outputs: units':>20}{'excess kurtosis':>17}{'correlation':>13}{'limit':>7}")
    for row in law:
        print("{:20}{:17.2f}{:13.2f}{:7.2f}".format(*row.values()))

    figures = (gallery(widths, 1), gallery(widths, 2), sharpening_figure, law_figure)
    for name, figure in zip(PLOTS, figures, strict=True):
        out.write(name, png(figure))
    results = {"roughness": exponents, "tanh_to_brownian": sharpening, "joint_law": law}
    out.finish(results, flags)


def prior_of(kind: str, width: int, inputs: int = 1, input_std: float = 5.0) -> tb.Prior:
    units = {"smooth": nn.Tanh(), "fractional": tb.FractionalStep(ROUGHNESS)}
    model = nn.Sequential(nn.Linear(inputs, width), units.get(kind, tb.Step()), nn.Linear(width, 1))
    return tb.Prior.width_scaled(
        model,
        weight_std={"0": input_std},
        bias_std={"0": input_std, "2": 0.1},
        family={"2": Cauchy(0, 1) if kind == "cauchy" else Normal(0, 1)},
    )


def roughness(prior: tb.Prior) -> float:
    """η in E[(f(x) − f(x′))²] ∝ |x − x′|^η, from gaps of 0.002 and 0.016."""
    f = prior.functions(LINE, 10)
    near, far = ((f[:, gap:] - f[:, :-gap]).square().mean() for gap in (1, 8))
    return math.log(far / near, 8)


def gallery(widths: list[int], inputs: int) -> Any:
    figure, axis = new_figure(2.7 * len(widths) + 0.6, 9.6), torch.linspace(-1, 1, _SIDE)
    panels = figure.subplots(len(TITLES), len(widths), sharex=True)
    kinds = tqdm(TITLES.items(), "gallery", disable=None, leave=False)
    for row, (kind, title) in zip(panels, kinds, strict=True):
        for axes, width in zip(row, widths, strict=True):
            prior = prior_of(kind, width, inputs)
            if inputs == 1:
                _plot_functions(axes, prior)
            else:
                f = prior.functions(torch.cartesian_prod(axis, axis), 1)
                axes.imshow(f.view(_SIDE, _SIDE), extent=(-1, 1, -1, 1), cmap="cividis")
                axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(title)
    for axes, width in zip(panels[0], widths, strict=True):
        axes.set_title(_units(width))
    return figure


def tanh_to_brownian(width: int) -> tuple[list[dict[str, float]], Any]:
    """The same networks, with their first layer scaled up until the units are steps."""
    figure, rows, stds = new_figure(14, 3.4), [], (1, 5, 20, 100, 1000)
    seed, points = int(torch.randint(2**31, ())), LINE[::20]
    brownian = tb.InfiniteNetwork(prior_of("brownian", 1)).kernel(points)
    for axes, std in zip(figure.subplots(1, len(stds), sharey=True), stds, strict=True):
        prior = prior_of("smooth", width, input_std=std)
        gap = (tb.InfiniteNetwork(prior).kernel(points) - brownian).abs().max().item()
        rows.append({"input_std": std, "roughness": roughness(prior), "gap_to_step_kernel": gap})
        _plot_functions(axes, prior, seed)
        axes.set(title=f"tanh, input weights of sd {std}", xlabel="x")
    return rows, figure


def joint_law(widths: list[int], draws: int) -> tuple[list[dict[str, float]], Any]:
    """f(−0.2) against f(0.4), over the contours of the Gaussian limit."""
    figure, rows, x = new_figure(2.8 * len(widths), 3.2), [], torch.tensor([[-0.2], [0.4]])
    limit = tb.InfiniteNetwork(prior_of("smooth", 1)).kernel(x)
    angles = torch.linspace(0, 2 * math.pi, 100, dtype=torch.float64)
    ellipse = torch.linalg.cholesky(limit) @ torch.stack([angles.cos(), angles.sin()])
    panels = figure.subplots(1, len(widths), sharey=True)
    for axes, width in zip(
        panels, tqdm(widths, "joint law", disable=None, leave=False), strict=True
    ):
        f = prior_of("smooth", width).functions(x, draws)[..., 0]
        rows.append(
            {
                "width": width,
                "excess_kurtosis": _excess_kurtosis(f[:, 0] - f[:, 1]),
                "correlation": f.T.corrcoef()[0, 1].item(),
                "limit_correlation": (limit[0, 1] / limit.diagonal().prod().sqrt()).item(),
            }
        )
        axes.scatter(*f[:3000].T, s=3, color=BLUE, alpha=0.4, linewidths=0)
        for radius in (1, 2):
            axes.plot(*(radius * ellipse), color=ORANGE, linewidth=1)
        axes.set(title=_units(width), xlabel="f(−0.2)", xlim=(-3, 3), ylim=(-3, 3), aspect=1)
    panels[0].set_ylabel("f(0.4)")
    return rows, figure


def _excess_kurtosis(values: Tensor) -> float:
    return (values.pow(4).mean() / values.square().mean().square()).item() - 3


def _plot_functions(axes: Any, prior: tb.Prior, seed: int | None = None) -> None:
    for f, colour in zip(prior.functions(LINE, 3, seed=seed), (BLUE, ORANGE, GREEN), strict=True):
        axes.plot(LINE, f, color=colour, linewidth=0.9)


def _units(width: int) -> str:
    return f"{width:,} unit{'s' * (width > 1)}"
