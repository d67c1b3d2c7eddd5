"""Times what ``tb.Monitor`` adds to a run at its default interval, in alternating rounds."""

import contextlib
import inspect
import itertools
import statistics
import time

import torch
from torch import nn

import torch_bayes as tb

EVERY = inspect.signature(tb.Monitor.watch).parameters["every"].default
NETWORKS = {"784-400-400-10": ((784, 400, 400, 10), 9), "13-50-2": ((13, 50, 2), 41)}


def overhead(widths: tuple[int, ...], rounds: int) -> list[float]:
    layers = [nn.Linear(*widths[:2])]
    for pair in itertools.pairwise(widths[1:]):
        layers += nn.ReLU(), nn.Linear(*pair)
    model, likelihood = nn.Sequential(*layers), tb.Categorical()
    x, y = torch.rand(10_000, widths[0]), torch.randint(widths[-1], (10_000,))
    sampler = tb.SGHMC(model.parameters(), 1e-3, num_data=len(x), prior_precision=1.0)
    monitor = tb.Monitor(model, likelihood, (x, y))

    def seconds(watched: bool) -> float:
        with monitor.watch(sampler) if watched else contextlib.nullcontext():
            start = time.perf_counter()
            for rows in torch.randint(len(x), (EVERY, 100)):
                sampler.zero_grad()
                likelihood.loss(model(x[rows]), y[rows]).backward()
                sampler.step()
            return time.perf_counter() - start

    seconds(True)
    return [
        2 * seconds(True) / (before + seconds(False)) for before in map(seconds, [False] * rounds)
    ]


if __name__ == "__main__":
    print(f"SGHMC at batch 100, a reading every {EVERY} steps: watched time / unwatched time")
    for name, (widths, rounds) in NETWORKS.items():
        low, ratio, high = statistics.quantiles(overhead(widths, rounds))
        print(f"{name:<16}{ratio:.3f}  quartiles {low:.3f} to {high:.3f}")
