"""Effective draws a second on two small networks, beside NumPyro's NUTS and blackjax's MCLMC.

Every contender runs in a process of its own, with a chain on each core, from the same untrained
starts. Its time begins after its imports, and takes in compiling and the warm-up. The effective
size is the sum of each chain's own, since on a ReLU network the chains stay in different modes. It
is the median over the predictions for 50 held-out rows.
"""

import argparse
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CHAINS, LEAPFROG = os.cpu_count() or 1, 1000
MCLMC_WARMUP, MCLMC_EVERY = 5000, 50


class Task(NamedTuple):
    folder: str
    widths: tuple[int, ...]
    activation: str
    #: NUTS's warm-up and draws, and MCLMC's draws.
    lengths: tuple[int, int, int]


TASKS = {
    "boston": Task("uci/bostonHousing", (13, 50, 1), "tanh", (300, 500, 4000)),
    "airfoil": Task("tables/airfoil", (5, 16, 16, 16, 16, 2), "relu", (100, 100, 1000)),
}


class Problem:
    """Standardised data, and unit Gaussian priors. A position is a list of arrays.

    The noise has a half-normal prior, or else a second output gives its log variance.
    """

    def __init__(self, name: str, data: Path) -> None:
        self.task = task = TASKS[name]
        table = np.loadtxt(data / task.folder / "data.csv", delimiter=",", skiprows=1)
        test = np.loadtxt(data / task.folder / "test_indices.csv", int, delimiter=",", ndmin=2)[0]
        train = np.delete(table, test, 0)
        train, new = (np.float32((t - train.mean(0)) / train.std(0)) for t in (train, table[test]))
        self.x, self.y, self.new = train[:, :-1], train[:, -1], new[:50, :-1]
        self.has_own_noise = task.widths[-1] == 1

    def starts(self) -> list[list[np.ndarray]]:
        random, pairs = np.random.default_rng(0), list(itertools.pairwise(self.task.widths))
        shapes = [(a, shape) for a, b in pairs for shape in ((b, a), (b,))]
        return [
            [np.float32(random.uniform(-1, 1, shape) / a**0.5) for a, shape in shapes]
            for _ in range(CHAINS)
        ]


def ours(problem: Problem, method: str) -> Callable[[], Any]:
    import torch
    from torch import nn

    import torch_bayes as tb

    task, kind = problem.task, {"tanh": nn.Tanh, "relu": nn.ReLU}[problem.task.activation]
    layers = [
        part for pair in itertools.pairwise(task.widths) for part in (nn.Linear(*pair), kind())
    ]
    model, likelihood = nn.Sequential(*layers[:-1]), tb.HeteroscedasticGaussian()
    if task.widths[-1] == 1:
        likelihood = tb.Gaussian(torch.distributions.HalfNormal(1.0))
    starts = [
        dict(zip(model.state_dict(), map(torch.tensor, s), strict=True)) for s in problem.starts()
    ]

    def sample(kind: Any, lr: float, steps: int, every: int, chains: int, **settings: Any) -> Any:
        return tb.sample(
            model,
            likelihood,
            (torch.tensor(problem.x), torch.tensor(problem.y)),
            sampler=lambda p: kind(p, lr, num_data=len(problem.x), prior_precision=1.0, **settings),
            steps=steps + settings["warmup"],
            every=every,
            chains=chains,
            init=starts[:chains],
            seed=0,
        )

    def run() -> Any:
        if method == "leapfrog":
            return lambda count: sample(
                tb.HMC, 1e-5, count, count, 1, warmup=0, num_leapfrog=LEAPFROG
            )
        if method == "first":
            return sample(tb.MCLMC, 0.01, 1, 1, CHAINS, warmup=1000)
        if method == "nuts":
            samples = sample(tb.NUTS, 0.01, task.lengths[1], 1, CHAINS, warmup=task.lengths[0])
        else:
            steps = task.lengths[2] * MCLMC_EVERY
            samples = sample(tb.MCLMC, 0.01, steps, MCLMC_EVERY, CHAINS, warmup=MCLMC_WARMUP)
        return lambda: (
            samples.outputs(torch.tensor(problem.new))[..., 0].view(CHAINS, -1, 50).numpy()
        )

    return run


def theirs(problem: Problem, method: str) -> Callable[[], Any]:
    os.environ["JAX_NUM_CPU_DEVICES"] = str(CHAINS)
    # On products this small, XLA's threads only get in each other's way.
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import blackjax
    import jax
    import jax.numpy as jnp
    import numpyro

    task, activation = problem.task, getattr(jax.nn, problem.task.activation)
    each = [start + [np.float32(-0.2)] * problem.has_own_noise for start in problem.starts()]
    starts = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    keys, count = jax.random.split(jax.random.key(0), CHAINS), 2 * len(task.widths) - 2

    def outputs(weights: Any, x: Any) -> Any:
        for index in range(0, count, 2):
            x = (activation(x) if index else x) @ weights[index].T + weights[index + 1]
        return x

    def potential(weights: Any) -> Any:
        found, total = outputs(weights, problem.x), sum((w**2).sum() for w in weights[:count]) / 2
        if problem.has_own_noise:
            log_variance, total = (
                2 * weights[-1],
                total + jnp.exp(2 * weights[-1]) / 2 - weights[-1],
            )
        else:
            log_variance = found[:, 1]
        return (
            total
            + ((found[:, 0] - problem.y) ** 2 * jnp.exp(-log_variance) + log_variance).sum() / 2
        )

    def predictions(draws: Any) -> Callable[[], Any]:
        jax.block_until_ready(draws)
        return lambda: np.array(jax.vmap(jax.vmap(lambda w: outputs(w, problem.new)[:, 0]))(draws))

    def nuts() -> Any:
        lengths = {"num_warmup": task.lengths[0], "num_samples": task.lengths[1]}
        kernel = numpyro.infer.NUTS(potential_fn=potential)
        mcmc = numpyro.infer.MCMC(kernel, **lengths, num_chains=CHAINS, progress_bar=False)
        mcmc.run(keys, init_params=starts)
        return predictions(mcmc.get_samples(group_by_chain=True))

    def mclmc_chain(key: Any, start: Any) -> Any:
        first, tuning, sampling = jax.random.split(key, 3)
        kernel, density = blackjax.mcmc.mclmc.build_kernel(), lambda w: -potential(w)
        state = blackjax.mcmc.mclmc.init(start, density, first)
        # It tunes for a third of the steps that it is told of. The energy's target is ours.
        state, tuned, _ = blackjax.mclmc_find_L_and_step_size(
            kernel, 3 * MCLMC_WARMUP, state, tuning, density, desired_energy_var=5e-5
        )

        def step(state: Any, key: Any) -> Any:
            settings = tuned.inverse_mass_matrix, tuned.L, tuned.step_size
            return kernel(key, state, density, *settings)[0], None

        def draw(state: Any, key: Any) -> Any:
            state = jax.lax.scan(step, state, jax.random.split(key, MCLMC_EVERY))[0]
            return state, state.position

        return jax.lax.scan(draw, state, jax.random.split(sampling, task.lengths[2]))[1]

    def leapfrog() -> Any:
        fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
        kernel = numpyro.infer.HMC(
            potential_fn=potential, step_size=1e-5, num_steps=LEAPFROG, **fixed
        )
        state = kernel.init(keys[0], 0, jax.tree.map(jnp.asarray, each[0]), (), {})
        run = jax.jit(
            lambda n, s: jax.lax.fori_loop(0, n, lambda _, s: kernel.sample(s, (), {}), s)
        )
        return lambda count: jax.block_until_ready(run(count, state))

    def mclmc() -> Any:
        return predictions(jax.pmap(mclmc_chain)(keys, starts))

    return {"nuts": nuts, "mclmc": mclmc, "leapfrog": leapfrog}[method]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def contend(data: Path, name: str, side: str, method: str, out: str) -> None:
    seconds, result = timed({"ours": ours, "theirs": theirs}[side](Problem(name, data), method))
    if method == "leapfrog":
        # The difference of two runs, so that no set-up counts.
        few, many = (min(timed(lambda n=n: result(n))[0] for _ in range(4)) for n in (2, 12))
        seconds = (many - few) / (10 * LEAPFROG)
    found = result() if method in ("nuts", "mclmc") else None
    Path(out).write_bytes(pickle.dumps((seconds, found)))


def apart(data: Path, *contender: str, **environment: str) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, data, "--one", *contender, out := Path(folder, "out")]
        subprocess.run(command, check=True, env=os.environ | environment)
        return pickle.loads(out.read_bytes())


def peak_multiply_adds() -> float:
    """Of one core in a second, on numbers that stay in its registers."""
    import numba

    from torch_bayes.kernels.dense.lanes import LANES, Register, Whole, vectorised

    @vectorised
    def spin(rounds: Whole, address: Whole) -> None:
        numbers = address.floats()
        sums, factor = [Register(rounds, numbers[LANES * i]) for i in range(12)], numbers[0]
        with rounds.loop():
            for each in sums:
                each.add(each.get() * factor)
        for index, each in enumerate(sums):
            numbers[LANES * index] = each.get()

    run, zeros = numba.njit(lambda *numbers: spin(numbers)), np.zeros(12 * LANES, np.float32)
    return 12 * LANES * 1e7 / min(timed(lambda: run(10**7, zeros.ctypes.data))[0] for _ in range(5))


def compare(data: Path, name: str) -> None:
    import arviz

    problem, rows = Problem(name, data), {}
    layers = [a * b for a, b in itertools.pairwise(problem.task.widths)]
    own, peers = (apart(data, name, side, "leapfrog")[0] for side in ("ours", "theirs"))
    share = len(problem.x) * (3 * sum(layers) - layers[0]) / own / peak_multiply_adds()
    print(f"\n{name}. A leapfrog step: {1e6 * own:.1f} µs, {share:.0%} of the peak in its products")
    print(f"NumPyro's: {1e6 * peers:.1f} µs, or {peers / own:.2f} times as long", flush=True)
    print(f"{'':<18}{'seconds':>8}{'ESS':>8}{'a second':>10}{'ratio':>7}{'sd':>7}{'shift':>7}")
    contenders = {"NumPyro's NUTS": "theirs nuts", "blackjax's MCLMC": "theirs mclmc"}
    for label, contender in (
        contenders | {"tb.NUTS": "ours nuts", "tb.MCLMC": "ours mclmc"}
    ).items():
        seconds, draws = apart(data, name, *contender.split())
        sizes = [[arviz.ess(series[None], method="mean") for series in chain.T] for chain in draws]
        ess, pooled = np.median(np.sum(sizes, 0)), draws.reshape(-1, 50)
        rows[label] = ess / seconds, pooled.mean(0), pooled.std(0)
        # The predictions' sd over NumPyro's, and how many of those their means lie apart.
        rate, mean, sd = rows["NumPyro's NUTS"]
        spread, shift = np.median(pooled.std(0) / sd), np.median(abs(pooled.mean(0) - mean) / sd)
        cells = label, seconds, ess, ess / seconds, ess / seconds / rate, spread, shift
        print("{:<18}{:>8.1f}{:>8.0f}{:>10.1f}{:>7.1f}{:>7.2f}{:>7.2f}".format(*cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds uci/bostonHousing and tables/airfoil")
    parser.add_argument("--only", nargs="*", default=list(TASKS), choices=TASKS)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.one:
        contend(flags.data, *flags.one)
        return
    with tempfile.TemporaryDirectory() as cache:
        first = flags.data, "boston", "ours", "first"
        cold, warm = (apart(*first, NUMBA_CACHE_DIR=cache)[0] for _ in range(2))
    print(f"tb.MCLMC's first draw, after 1,000 steps of warm-up: {warm:.1f} s")
    print(f"On the first use of an install: {cold:.1f} s", flush=True)
    for name in flags.only:
        compare(flags.data, name)


if __name__ == "__main__":
    main()
