"""Bayesian optimisation of the Branin function: our posteriors beside BoTorch's Gaussian process.

Each starts from the same six points, and picks the rest by LogExpectedImprovement.
"""

import argparse
import statistics
import time
import warnings

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor, nn

import torch_bayes as tb
from torch_bayes.integrations.botorch import PosteriorModel

BRANIN, FIRST_POINTS = Branin(negate=True), 6
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()


def gaussian_process(x: Tensor, y: Tensor) -> SingleTaskGP:
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def infinite_network(x: Tensor, y: Tensor) -> PosteriorModel:
    network = nn.Sequential(nn.Linear(2, 8), tb.Erf(), nn.Linear(8, 1)).double()
    process = tb.InfiniteNetwork(tb.Prior.width_scaled(network)).fit((x, y), tb.Gaussian(0.1))
    process.optimize_hyperparameters(relevance=True)
    return PosteriorModel(process)


def sampled_network(x: Tensor, y: Tensor) -> PosteriorModel:
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    options = {"effort": 0.03, "verdict": False, "verbose": False}
    samples = tb.fit_posterior(network, tb.Gaussian(1.0), (x.float(), y.float()), **options)
    return PosteriorModel(samples.subset(64), dtype=torch.float32)


MODELS = {
    "BoTorch's Gaussian process": gaussian_process,
    "tb.InfiniteNetwork": infinite_network,
    "tb.fit_posterior": sampled_network,
    "random points": None,
}


def regret(name: str, seed: int, points: int) -> float:
    """How far the best value found is from the optimum."""
    torch.manual_seed(seed)
    fit, bounds = MODELS[name], BOUNDS if MODELS[name] is gaussian_process else 4 * BOUNDS - 2

    def values(x: Tensor) -> Tensor:
        return BRANIN(torch.lerp(*BRANIN.bounds, (x - bounds[0]) / bounds.diff(dim=0)))[:, None]

    x = torch.lerp(*bounds, torch.rand(FIRST_POINTS if fit else points, 2).double())
    while fit and len(x) < points:
        y = ((y := values(x)) - y.mean()) / y.std()
        improvement = LogExpectedImprovement(fit(x, y), y.max())
        x = torch.cat([x, optimize_acqf(improvement, bounds, 1, 4, 256)[0]])
    return BRANIN.optimal_value - values(x).max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--points", type=int, default=30)
    flags = parser.parse_args()
    for name in MODELS:
        started = time.process_time()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = [regret(name, seed, flags.points) for seed in range(flags.seeds)]
        seconds = (time.process_time() - started) / flags.seeds / (flags.points - FIRST_POINTS)
        unconverged = sum("not converged" in str(warning.message) for warning in caught)
        print(
            f"{name:28}median regret {statistics.median(found):.3f} (worst {max(found):.3f}), "
            f"{seconds:.1f} CPU s a point, {unconverged} fits not converged",
            flush=True,
        )


if __name__ == "__main__":
    main()
