"""What HMC and NUTS add to the peak memory, on a Gaussian in a million dimensions (4 MB a vector).

Each job runs in a fresh process, because a process's peak never falls. Linux only.
"""

import multiprocessing
import os
import tempfile

import torch
from store_memory import peak_megabytes
from torch import nn

import torch_bayes as tb

COMMON = {"num_data": 1, "prior_precision": 1.0, "warmup": 0, "seed": 0}


def measure(depth: int | None, draws: int) -> tuple[float, int]:
    """Megabytes, and the last transition's gradients. With no ``depth``, it runs MALA."""
    model = nn.Linear(1000, 1000, bias=False)

    def closure() -> torch.Tensor:
        (loss := 0 * model.weight.sum()).backward()
        return loss

    small = nn.Parameter(torch.zeros(1))
    tb.RandomWalk([small], 1.0, **COMMON).step(small.sum)  # Loads the kernel.
    if depth is None:
        sampler = tb.MALA(model.parameters(), 1e-4, **COMMON)
    else:  # So short a step never turns back, and so reaches the limit.
        sampler = tb.NUTS(model.parameters(), 1e-4, max_depth=depth, **COMMON)
    before = peak_megabytes()
    with tempfile.TemporaryDirectory() as path, tb.Samples(model, directory=path).collect(sampler):
        for _ in range(draws):
            sampler.step(closure)
    return peak_megabytes() - before, sampler.last_transition.evaluations


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "1000000"  # Or the peak would count freed vectors too.
    jobs = [(None, 30), (None, 300), (3, 2), (6, 2), (9, 2)]
    print(f"{'':<16}{'draws on disk':>14}{'gradients a draw':>18}{'MB':>6}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for depth, draws in jobs:
            megabytes, gradients = pool.apply(measure, (depth, draws))
            name = "MALA" if depth is None else f"NUTS, depth {depth}"
            print(f"{name:<16}{draws:>14}{gradients:>18}{megabytes:>6.0f}", flush=True)


if __name__ == "__main__":
    main()
