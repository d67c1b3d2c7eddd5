"""Laplace's time and peak memory on wide heads, and on ten times the data.

Each job runs in a fresh process, because a process's peak never falls. Linux only.
"""

import itertools
import multiprocessing
import time
from collections.abc import Iterator

import torch
from store_memory import peak_megabytes
from torch import Tensor, nn

import torch_bayes as tb

MNIST = (784, 400, 400, 10)
# Widths, structure, subset, examples to fit, and inputs to predict.
JOBS = {
    "1,000 classes, last layer, kron": ((512, 512, 1000), "kron", "last_layer", 10_000, 1000),
    "1,000 classes, last layer, diag": ((512, 512, 1000), "diag", "last_layer", 10_000, 1000),
    "MNIST network, kron, 10,000": (MNIST, "kron", "all", 10_000, 0),
    "MNIST network, kron, 100,000": (MNIST, "kron", "all", 100_000, 0),
    "MNIST network, diag, 10,000": (MNIST, "diag", "all", 10_000, 0),
    "MNIST network, diag, 100,000": (MNIST, "diag", "all", 100_000, 0),
}


def stream(count: int, widths: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(count // 500):
        yield torch.randn(500, widths[0]), torch.randint(widths[-1], (500,))


def measure(job: str) -> tuple[float, float, float]:
    """Seconds to fit and to predict, and megabytes added to the peak by both."""
    widths, structure, subset, examples, inputs = JOBS[job]
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    laplace = tb.Laplace(
        nn.Sequential(*layers[:-1]), tb.Categorical(), structure=structure, subset=subset
    )
    tb.Laplace(nn.Linear(1, 1), tb.Gaussian(1)).fit((torch.ones(2, 1), torch.ones(2)))  # Imports.
    before, start = peak_megabytes(), time.perf_counter()
    laplace.fit(stream(examples, widths), progress=False)
    fitted = time.perf_counter()
    if inputs:
        laplace.predict(torch.randn(inputs, widths[0]))
    return fitted - start, time.perf_counter() - fitted, peak_megabytes() - before


def main() -> None:
    print(f"{'':<34}{'fit, s':>8}{'predict, s':>12}{'MB':>7}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job in JOBS:
            print(
                "{:<34}{:>8.2f}{:>12.2f}{:>7.0f}".format(job, *pool.apply(measure, (job,))),
                flush=True,
            )


if __name__ == "__main__":
    main()
