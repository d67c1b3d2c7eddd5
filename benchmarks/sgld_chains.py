"""Times a whole SGLD step of ``tb.sample``, beside blackjax's in a compiled scan.

The network is 784-H-H-10 with ReLU, at batch 100. Both keep the data on the device, and give each
chain its own minibatch and noise. Setting up is all that comes before the laps, compiling included.
"""

from beside_jax import LAPS, Timing, parse, time_jax, time_ours  # isort: skip

import functools

import blackjax
import jax
import jax.numpy as jnp
import torch
from torch import nn

import torch_bayes as tb

NUM_DATA, BATCH, LR, PRECISION = 50_000, 100, 0.01, 1.0
# Hidden widths and chains. 1825 has ten times the weights.
CASES = {
    "cpu": ["400x1", "400x10", "1825x1"],
    "cuda": ["400x1", "400x10", "400x64", "400x640", "1825x1", "1825x64"],
}


def problem(width: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    return model, torch.rand(NUM_DATA, 784), torch.randint(10, (NUM_DATA,))


def ours(width: int, chains: int, lap: int, device: str) -> Timing:
    model, x, y = problem(width)
    sampler = functools.partial(tb.SGLD, lr=LR, num_data=NUM_DATA, prior_precision=PRECISION)
    options = {"sampler": sampler, "batch_size": BATCH, "chains": chains, "compile": True}
    return time_ours(lap, device, model, tb.Categorical(), (x, y), **options)


def log_posterior(layers, batch):
    x, y = batch
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    log_probs = jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])
    squares = sum((leaf**2).sum() for leaf in jax.tree.leaves(layers))
    return NUM_DATA * jnp.take_along_axis(log_probs, y[:, None], 1).mean() - PRECISION * squares / 2


def blackjaxs(width: int, chains: int, lap: int) -> Timing:
    model, x, y = problem(width)
    x, y = jnp.asarray(x.numpy()), jnp.asarray(y.int().numpy())
    layers = [(m.weight.detach().numpy().T, m.bias.detach().numpy()) for m in model[::2]]
    sgld = blackjax.sgld(jax.grad(log_posterior))

    def run(x, y, layers, key):
        def step(layers, key):
            rows_key, noise_key = jax.random.split(key)
            rows = jax.random.randint(rows_key, (BATCH,), 0, NUM_DATA)
            return sgld.step(noise_key, layers, (x[rows], y[rows]), LR / NUM_DATA), None

        return jax.lax.scan(step, layers, jax.random.split(key, lap))[0]

    keys = jax.random.split(jax.random.key(0), (1 + LAPS, chains) if chains > 1 else 1 + LAPS)
    if chains > 1:
        layers = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], chains, 0), layers)
        run = jax.vmap(run, (None, None, 0, 0))
    compiled = jax.jit(run, donate_argnums=2)
    return time_jax(lap, lambda layers, index: compiled(x, y, layers, keys[index]), layers)


def main() -> None:
    flags = parse(__doc__, CASES)
    row = "{:<10}{:>10}{:>14}{:>8}{:>12}{:>12}{:>10}".format
    print(row("", "ours, µs", "blackjax, µs", "speed", "set-up, s", "theirs, s", "ours, MB"))
    for width, chains in flags.cases:
        if flags.device == "cpu":
            lap = 100 if width * chains <= 400 else 25
        else:
            lap = 1000 if width * chains <= 4000 else 500 if width * chains <= 40_000 else 125
        own, theirs = ours(width, chains, lap, flags.device), blackjaxs(width, chains, lap)
        times = [f"{each.microseconds:.0f}" for each in (own, theirs)]
        set_ups = [f"{each.seconds_to_set_up:.1f}" for each in (own, theirs)]
        speed = f"{theirs.microseconds / own.microseconds:.2f}"
        print(row(f"{width}x{chains}", *times, speed, *set_ups, f"{own.megabytes:.0f}"), flush=True)


if __name__ == "__main__":
    main()
