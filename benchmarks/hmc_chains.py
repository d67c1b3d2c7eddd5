"""Times a leapfrog step of ``tb.sample``'s HMC beside NumPyro's, in whole transitions of 50.

The network is 13-H-1 with tanh, on 455 made-up rows. NumPyro runs one chain alone, and all the
chains under ``vmap``; the speed is against the quicker of the two, for each chain.
"""

from beside_jax import Timing, parse, time_jax, time_ours  # isort: skip

import jax
import jax.numpy as jnp
import numpyro
import torch
from torch import nn

import torch_bayes as tb

ROWS, NOISE, LEAPFROG, STEP = 455, 0.5, 50, 1e-3
# Hidden widths and chains. The last two have ten times the chains or the weights.
CASES = {"cpu": ["50x1", "50x4", "50x40", "500x4"], "cuda": ["50x1", "50x4", "50x40", "500x4"]}


def problem(width: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    x = torch.randn(ROWS, 13)
    y = (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3].sin() + NOISE * torch.randn(ROWS, 1)
    return nn.Sequential(nn.Linear(13, width), nn.Tanh(), nn.Linear(width, 1)), x, y


def ours(width: int, chains: int, lap: int, device: str) -> Timing:
    model, x, y = problem(width)

    def sampler(params):
        settings = {"num_data": ROWS, "prior_precision": 1.0, "num_leapfrog": LEAPFROG}
        return tb.HMC(params, STEP, warmup=0, **settings)

    options = {"sampler": sampler, "chains": chains, "compile": True}
    return time_ours(lap, device, model, tb.Gaussian(NOISE), (x, y), **options)


def numpyros(width: int, chains: int, lap: int) -> Timing:
    model, x, y = problem(width)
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
    compiled = jax.jit(run)
    return time_jax(lap, lambda state, _: compiled(state), state)


def main() -> None:
    flags = parse(__doc__, CASES)
    row = "{:<8}{:>8}{:>15}{:>17}{:>7}{:>11}{:>12}{:>10}".format
    print("µs for a leapfrog step of one chain")
    print(
        row(
            "",
            "ours",
            "NumPyro alone",
            "NumPyro batched",
            "speed",
            "set-up, s",
            "theirs, s",
            "ours, MB",
        )
    )
    for width, chains in flags.cases:
        lap = 10 if flags.device == "cpu" and width * chains > 1000 else 40
        own, batched = ours(width, chains, lap, flags.device), numpyros(width, chains, lap)
        alone = numpyros(width, 1, lap) if chains > 1 else batched
        counts = zip((own, alone, batched), (chains, 1, chains), strict=True)
        times = [timing.microseconds / LEAPFROG / count for timing, count in counts]
        set_ups = (f"{timing.seconds_to_set_up:.1f}" for timing in (own, batched))
        cells = (*(f"{each:.1f}" for each in times), f"{min(times[1:]) / times[0]:.2f}", *set_ups)
        print(row(f"{width}x{chains}", *cells, f"{own.megabytes:.0f}"), flush=True)


if __name__ == "__main__":
    main()
