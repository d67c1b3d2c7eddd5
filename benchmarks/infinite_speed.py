"""The infinite network on 10,000 images, beside neural-tangents and the bare linear algebra.

The kernel is that of three ReLU layers, in float64 for all contenders. neural-tangents needs an old
JAX, so it runs in an environment of its own: pass that one's Python as --peer. Linux only.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from store_memory import peak_megabytes
from torch import Tensor, nn

import torch_bayes as tb
from torch_bayes.recipes.mnist.data import read_folder

WEIGHT_STD, BIAS_STD, NOISE = 2**0.5, 0.1, 0.01
PEER = f"""
import sys, time
import jax, numpy as np
jax.config.update("jax_enable_x64", True)
import neural_tangents as nt
from neural_tangents import stax

x = np.load(sys.argv[1] + "/x.npy").astype("float64")
layers = [stax.Dense(512, {WEIGHT_STD}, {BIAS_STD}), stax.Relu()] * 4
kernel = stax.serial(*layers[:-1])[2]
whole = jax.jit(lambda x: kernel(x, None, "nngp")).lower(x).compile()
batched = nt.batch(kernel, batch_size=len(x) // 10, device_count=0)
batched(x[: len(x) // 10], x[: len(x) // 10], "nngp")
for work in (whole, lambda x: batched(x, None, "nngp")):
    start = time.perf_counter()
    corner = np.array(work(x).block_until_ready()[:100, :100])
    print(time.perf_counter() - start)
np.save(sys.argv[1] + "/corner.npy", corner)
"""


def timed(label: str, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(f"{label:<52}{(seconds := time.perf_counter() - start):>8.2f} s", flush=True)
    return seconds


def network(*widths: int, unit: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), unit())]
    return nn.Sequential(*layers[:-1])


def process(device: str, unit: type[nn.Module] = nn.ReLU) -> tb.InfiniteNetwork:
    model = network(784, 512, 512, 512, 10, unit=unit).to(device)
    prior = tb.Prior.width_scaled(model, weight_std=WEIGHT_STD, bias_std=BIAS_STD)
    return tb.InfiniteNetwork(prior)


def digits(folder: Path | None, count: int, device: str) -> list[tuple[Tensor, Tensor]]:
    """Training and test images. Without a folder they are noise, which takes as long."""
    if folder is None:
        sets = [(torch.rand(count, 784), torch.randint(10, (count,))) for _ in range(2)]
    else:
        sets = [(x[:count] / 255, y[:count]) for x, y in read_folder(folder)]
    return [(x.to(device), y.to(device)) for x, y in sets]


def beside_the_bare_algebra(x: Tensor, fit: float) -> None:
    def bare() -> None:
        gram = (wide := x.double()) @ wide.T
        gram.diagonal().add_(1)
        torch.linalg.cholesky(gram.T)

    print(f"    fit takes {fit / timed('A bare matrix product and Cholesky', bare):.2f} times that")


def beside_the_peer(python: str, gp: tb.InfiniteNetwork, x: Tensor, ours: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", x.cpu().numpy())
        done = subprocess.run([python, "-c", PEER, folder], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"neural-tangents did not run:\n{done.stderr}")
        gap = (gp.kernel(x[:100]).cpu() - torch.from_numpy(np.load(f"{folder}/corner.npy"))).abs()
    for label, seconds in zip(
        ("compiled", "batched"), map(float, done.stdout.split()), strict=True
    ):
        print(f"neural-tangents, {label:<35}{seconds:>8.2f} s, {seconds / ours:.1f} times ours")
    print(f"    the kernels differ by at most {gap.max():.1e}")


def smaller_jobs(x: Tensor, device: str) -> None:
    for unit in (nn.ReLU, nn.Tanh, nn.GELU):
        gp = process(device, unit)
        timed(f"The {unit.__name__} kernel of {len(x):,} images", lambda gp=gp: gp.kernel(x))
    grid = torch.linspace(-1, 1, 200, device=device).unsqueeze(1)
    for width, n in ((10, 10_000), (10_000, 200)):
        prior = tb.Prior.width_scaled(network(1, width, 1, unit=nn.Tanh).to(device))
        label = f"{n:,} functions of {width:,} units at {len(grid)} points"
        ours = timed(label, lambda prior=prior, n=n: prior.functions(grid, n))
        stored = timed("    by sample(n).outputs", lambda p=prior, n=n: p.sample(n).outputs(grid))
        print(f"    that is {stored / ours:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds MNIST/raw")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--peer", help="a Python that has neural-tangents")
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = digits(flags.data, flags.images, flags.device)
    gp, found = process(flags.device), []
    print(f"{len(x):,} training and {len(test_x):,} test images, {torch.get_num_threads()} threads")

    targets = nn.functional.one_hot(y, 10) - 0.1
    fit = timed("fit", lambda: gp.fit((x, targets), tb.Gaussian(NOISE)))
    test = timed("predict, with variances", lambda: found.append(gp.predict(test_x)))
    error = 100 * (found[0].mean.argmax(1) != test_y).double().mean()
    print(f"    {fit + test:.1f} s, a peak of {peak_megabytes():.0f} MB, test error {error:.2f}%")

    gp = process(flags.device)  # Frees the fit.
    beside_the_bare_algebra(x, fit)
    ours = timed("The kernel alone", lambda: gp.kernel(x))
    if flags.peer:
        beside_the_peer(flags.peer, gp, x, ours)
    smaller_jobs(x[:1000], flags.device)


if __name__ == "__main__":
    main()
