"""How costs grow: each job at one size and at ten times that size. Linear growth gives about 10.

Also a digest's time for a gigabyte, the guards' share of a step, and the memory of intervals.
"""

import argparse
import gc
import resource
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import torch
from torch import nn

import torch_bayes as tb
from torch_bayes.storage.digests import digest

X, Y = torch.randn(16, 2), torch.randn(16, 2)
NOISE = tb.Gaussian(1.0)


class Wide(nn.Module):
    """Many tensors, and no depth to make gradients vanish."""

    def __init__(self, tensors):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(tensors // 2))

    def forward(self, x):
        return torch.stack([layer(x) for layer in self.layers]).mean(0)


def sgld(params):
    return tb.SGLD(params, 1e-3, num_data=len(X), prior_precision=1.0)


def hmc(params):
    return tb.HMC(params, 1e-3, num_data=len(X), prior_precision=1.0, num_leapfrog=2, warmup=0)


def added(count, **options):
    samples = tb.Samples(nn.Linear(2, 2), NOISE, **options)
    for _ in range(count):
        samples.add()
    return samples


def bounded(count, folder):
    yield "max_samples at half the draws, in memory", lambda: added(count, max_samples=count // 2)
    yield "The same on disk", lambda: added(count, max_samples=count // 2, directory=folder)


def on_disk(count, folder):
    yield "Draws on disk: adding", lambda: added(count, directory=folder / "draws")
    yield "Opening them", lambda: tb.Samples.load(folder / "draws", nn.Linear(2, 2))
    samples = tb.Samples.load(folder / "draws", nn.Linear(2, 2))
    yield "Predicting", lambda: samples.predict(X)
    yield "Iterating", lambda: list(samples)
    yield "Saving as one file", lambda: samples.save(folder / "file")


def chains(count, folder):
    def run(sampler, **options):
        options |= {"sampler": sampler, "chains": count, "steps": 20, "every": 5, "seed": 0}
        return lambda: tb.sample(nn.Linear(2, 2), NOISE, (X, Y), **options)

    yield "Chains: tb.sample with SGLD", run(sgld)
    yield "With HMC and Gibbs steps", run(hmc, gibbs=True)
    yield "With SGLD, on disk", run(sgld, directory=folder)
    yield "Resuming that", run(sgld, directory=folder)


def tensors(count, folder):
    model, options = Wide(count), {"chains": 2, "steps": 4, "every": 2, "seed": 0}
    samples = tb.sample(model, NOISE, (X, Y), sampler=sgld, **options)
    for name, more in {
        "Tensors: tb.sample with SGLD, on disk": {"sampler": sgld, "directory": folder},
        "With HMC and Gibbs steps": {"sampler": hmc, "gibbs": True},
    }.items():
        yield name, lambda more=more: tb.sample(model, NOISE, (X, Y), **more, **options)
    yield "Predicting from the draws", lambda: samples.predict(X)
    laplace = tb.Laplace(model, NOISE)
    yield "Laplace: fitting", lambda: laplace.fit((X, Y))
    yield "The evidence", laplace.log_evidence
    yield "Tuning, three iterations", lambda: tune(laplace)
    yield "Predicting", lambda: laplace.predict(X)
    yield (
        "Saving and loading",
        lambda: (laplace.save(path := folder / "fit"), laplace.load(path, model)),
    )


def tune(laplace):
    laplace.optimize_hyperparameters(max_iterations=3)


JOBS = {"bounded": (bounded, 1000), "disk": (on_disk, 1000), "chains": (chains, 100)}
JOBS["tensors"] = (tensors, 500)


def seconds(job):
    """Of this process's CPU, which leaves out the wait for a disk."""
    gc.collect()  # And never meanwhile: only the larger jobs would meet a full collection.
    started = time.process_time()
    job()
    return time.process_time() - started


def timings(jobs, size):
    with tempfile.TemporaryDirectory() as folder:
        return [(name, seconds(job)) for name, job in jobs(size, Path(folder))]


def interval_memory():
    means = torch.randn(600, 100_000, 1)
    prediction = tb.prediction.GaussianMixture(means, means.exp(), torch.full((600,), 1 / 600))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    prediction.interval()
    more = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
    print(f"interval() on {means.nbytes / 1e6:.0f} MB of outputs: {more:.0f} MB more")


def digest_time():
    data = torch.rand(250_000_000)
    best = min(seconds(lambda: digest(data)) for _ in range(3))
    print(f"A digest of {data.nbytes / 1e9:.0f} GB: {best:.3f} s")


def guards_time():
    """All that the guards do at each step, beside that step."""
    layers = [nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)]
    model, x, y = nn.Sequential(*layers), torch.randn(100, 784), torch.randint(10, (100,))
    sampler, likelihood, output = sgld(model.parameters()), tb.Categorical(), model(x)

    def step():
        sampler.zero_grad()
        likelihood.loss(model(x), y).backward()
        sampler.step()

    def guards():
        tb.likelihoods._warn_if_squashed(output, "Categorical")
        sampler._look(sampler._gradients)

    whole, own = (min(timeit.repeat(job, number=200, repeat=5)) / 200 for job in (step, guards))
    print(f"Guards: {own * 1e6:.1f} µs of a step of {whole * 1e6:.0f} µs, {own / whole:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(JOBS)} (default: all)")
    chosen = parser.parse_args().jobs
    torch.set_num_threads(1)
    gc.disable()
    warnings.filterwarnings("ignore", "The hyperparameters have not converged")
    if not chosen:
        interval_memory()
        digest_time()
        guards_time()
    print("| Job | Size | Seconds | At ten times | Ratio |\n|---|---|---|---|---|")
    for jobs, size in map(JOBS.get, chosen or JOBS):
        timings(jobs, size // 10)  # Imports and compiles what the jobs need.
        for (name, small), (_, large) in zip(
            timings(jobs, size), timings(jobs, 10 * size), strict=True
        ):
            print(
                f"| {name} | {size:,} | {small:.2f} | {large:.2f} | {large / small:.1f} |",
                flush=True,
            )
