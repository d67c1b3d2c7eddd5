"""Times a leapfrog step of ``tb.sample``'s HMC beside NumPyro's, in whole transitions of 50.

The network is 13-H-1 with tanh, on 455 made-up rows or more. NumPyro runs one chain alone, all the
chains under ``vmap``, and on the CPU also an equal share of them on each core.
"""

from beside_jax import Timing, parse, time_jax, time_ours  # isort: skip

import jax
import jax.numpy as jnp
import numpyro
import torch
from torch import nn

import torch_bayes as tb

ROWS, NOISE, LEAPFROG, STEP = 455, 0.5, 50, 1e-3
# Hidden widths, chains and any rows. The last three have ten times the chains, weights or rows.
CASES = dict.fromkeys(("cpu", "cuda"), ("50x1", "50x4", "50x40", "500x4", "50x4x4550"))


def problem(width: int, rows: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    x = torch.randn(rows, 13)
    y = (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3].sin() + NOISE * torch.randn(rows, 1)
    return nn.Sequential(nn.Linear(13, width), nn.Tanh(), nn.Linear(width, 1)), x, y


def ours(width: int, rows: int, chains: int, lap: int, device: str) -> Timing:
    model, x, y = problem(width, rows)

    def sampler(params):
        settings = {"num_data": rows, "prior_precision": 1.0, "num_leapfrog": LEAPFROG}
        return tb.HMC(params, STEP, warmup=0, **settings)

    options = {"sampler": sampler, "chains": chains, "compile": True}
    return time_ours(lap, device, model, tb.Gaussian(NOISE), (x, y), **options)


def numpyros(width: int, rows: int, chains: int, lap: int, cores: int = 1) -> Timing:
    model, x, y = problem(width, rows)
    x, y = jnp.asarray(x.numpy()), jnp.asarray(y.numpy())

    def potential(weights):
        outputs = jnp.tanh(x @ weights[0].T + weights[1]) @ weights[2].T + weights[3]
        return (((outputs - y) ** 2).sum() / NOISE**2 + sum((w**2).sum() for w in weights)) / 2

    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
    kernel = numpyro.infer.HMC(potential_fn=potential, step_size=STEP, num_steps=LEAPFROG, **fixed)
    start = [jnp.asarray(param.detach().numpy()) for param in model.parameters()]
    state = kernel.init(jax.random.key(0), 0, start, (), {})

    def run(state):
        return jax.lax.fori_loop(0, lap, lambda _, state: kernel.sample(state, (), {}), state)

    if chains > 1:
        state, run = jax.tree.map(lambda leaf: jnp.stack([leaf] * chains), state), jax.vmap(run)
        state = state._replace(rng_key=jax.random.split(jax.random.key(0), chains))
    if cores > 1:
        state = jax.tree.map(lambda leaf: leaf.reshape(cores, -1, *leaf.shape[1:]), state)
    compiled = jax.pmap(run) if cores > 1 else jax.jit(run)
    return time_jax(lap, lambda state, _: compiled(state), state)


def main() -> None:
    flags = parse(__doc__, CASES)
    row = "{:<10}{:>7}{:>16}{:>9}{:>9}{:>11}{:>11}{:>10}".format
    cores = len(jax.devices("cpu")) if flags.device == "cpu" else 1
    print("µs for a leapfrog step of one chain")
    print(
        row("", "ours", "NumPyro: alone", "vmap", "by core", "set-up, s", "theirs, s", "ours, MB")
    )
    for case in flags.cases:
        width, chains, rows = (*case, ROWS)[:3]
        lap = 5 if flags.device == "cpu" and width * chains * rows > 1000 * ROWS else 30
        own, batched = (
            ours(width, rows, chains, lap, flags.device),
            numpyros(width, rows, chains, lap),
        )
        alone = numpyros(width, rows, 1, lap) if chains > 1 else batched
        spread = (
            numpyros(width, rows, chains, lap, cores) if cores > 1 and chains % cores == 0 else None
        )
        counts = zip((own, alone, batched, spread), (chains, 1, chains, chains), strict=True)
        times = (f"{t.microseconds / LEAPFROG / count:.0f}" if t else "" for t, count in counts)
        set_ups = (f"{timing.seconds_to_set_up:.1f}" for timing in (own, batched))
        print(row("x".join(map(str, case)), *times, *set_ups, f"{own.megabytes:.0f}"), flush=True)


if __name__ == "__main__":
    main()
