"""Times a whole SGLD step of ``tb.sample`` on a GPU, beside a JAX scan at the same precision.

Both keep the data on the device, and give each chain its own minibatch and noise. A step's time is
the mean over a long stretch. Setting up is all that comes before it, compiling included.
"""

import argparse
import functools
import os
import tempfile
import time
from typing import NamedTuple

# Cold caches, so that compiling is timed in full; and JAX must leave torch some memory.
CACHE = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = CACHE.name
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402

import torch_bayes as tb  # noqa: E402

NUM_DATA, BATCH, LR, PRECISION, LAPS = 50_000, 100, 0.01, 1.0, 5
# Hidden widths and chains. The last three have ten times the chains or the weights.
CASES = ["400x1", "400x10", "400x64", "400x640", "1825x1", "1825x64"]


class Timing(NamedTuple):
    microseconds: float
    seconds_to_set_up: float


def problem(width: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    return model, torch.rand(NUM_DATA, 784), torch.randint(10, (NUM_DATA,))


def timing(start: float, marks: list[float], lap: int) -> Timing:
    return Timing(1e6 * (marks[-1] - marks[0]) / (LAPS * lap), marks[0] - start)


def time_ours(width: int, chains: int, lap: int, compile: bool | None) -> Timing:
    (model, x, y), marks = problem(width), []

    def mark_laps(step: int) -> float:
        """A constant schedule, which serves as a clock inside the loop."""
        if step % lap == 100:
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
        return 1.0

    start, steps = time.perf_counter(), LAPS * lap + 100
    tb.sample(
        model.cuda(),
        tb.Categorical(),
        (x, y),
        sampler=lambda p: tb.SGLD(p, LR, num_data=NUM_DATA, prior_precision=PRECISION),
        scheduler=lambda sampler: torch.optim.lr_scheduler.LambdaLR(sampler, mark_laps),
        steps=steps,
        every=steps,
        batch_size=BATCH,
        chains=chains,
        compile=compile,
        progress=False,
    )
    return timing(start, marks, lap)


def jax_loss(layers, x, y):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    log_probs = jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])
    return -jnp.take_along_axis(log_probs, y[:, None], 1).mean()


def jax_step(x, y, layers, key):
    leaves, tree = jax.tree.flatten(layers)
    rows_key, *noise_keys = jax.random.split(key, 1 + len(leaves))
    rows = jax.random.randint(rows_key, (BATCH,), 0, NUM_DATA)

    def move(theta, grad, key):
        noise = (2 * LR / NUM_DATA) ** 0.5 * jax.random.normal(key, theta.shape)
        return theta - LR * (grad + PRECISION / NUM_DATA * theta) + noise

    grads = jax.grad(jax_loss)(layers, x[rows], y[rows])
    return jax.tree.map(move, layers, grads, tree.unflatten(noise_keys)), None


def time_jax(width: int, chains: int, lap: int, unroll: int) -> Timing:
    model, x, y = problem(width)
    start, marks = time.perf_counter(), []
    x, y = jnp.asarray(x.numpy()), jnp.asarray(y.int().numpy())
    layers = [(m.weight.detach().numpy().T, m.bias.detach().numpy()) for m in model[::2]]

    def chain(x, y, layers, key):
        keys = jax.random.split(key, lap)
        return jax.lax.scan(functools.partial(jax_step, x, y), layers, keys, unroll=unroll)[0]

    run, keys = chain, jax.random.split(jax.random.key(0), 1 + LAPS)
    if chains > 1:
        layers = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], chains, 0), layers)
        run = jax.vmap(chain, (None, None, 0, 0))
        keys = jax.random.split(jax.random.key(0), (1 + LAPS, chains))
    run = jax.jit(run, donate_argnums=2)
    for key in keys:  # The first lap is part of setting up.
        layers = jax.block_until_ready(run(x, y, layers, key))
        marks.append(time.perf_counter())
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(layers))
    return timing(start, marks, lap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="such as 400x64: width x chains")
    parser.add_argument(
        "--precision", choices=("tensorfloat32", "float32"), default="tensorfloat32"
    )
    parser.add_argument("--unroll", type=int, default=1, help="of JAX's scan")
    flags = parser.parse_args()
    torch.set_float32_matmul_precision("highest" if flags.precision == "float32" else "high")
    jax.config.update("jax_default_matmul_precision", flags.precision)
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; JAX {jax.__version__}")

    row = "{:<10}{:>10}{:>10}{:>8}{:>12}{:>14}{:>10}".format
    print(f"{flags.precision} matrix products")
    print(row("", "ours, µs", "JAX, µs", "speed", "set-up, s", "JAX set-up, s", "ours, GB"))
    for case in flags.cases:
        width, chains = map(int, case.split("x"))
        lap = 1000 if width * chains <= 4000 else 500 if width * chains <= 40_000 else 125
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        ours = time_ours(width, chains, lap, compile=True)
        memory = torch.cuda.max_memory_reserved()
        theirs = time_jax(width, chains, lap, flags.unroll)
        times = [f"{each.microseconds:.1f}" for each in (ours, theirs)]
        set_ups = [f"{each.seconds_to_set_up:.1f}" for each in (ours, theirs)]
        speed = f"{theirs.microseconds / ours.microseconds:.2f}"
        print(row(case, *times, speed, *set_ups, f"{memory / 1e9:.2f}"), flush=True)


if __name__ == "__main__":
    main()
