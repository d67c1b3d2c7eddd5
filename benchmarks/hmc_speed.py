"""HMC's cost a leapfrog step and NUTS's efficiency, beside Pyro and NumPyro, in one run.

The network is 13-50-1 with tanh, on 455 made-up rows, with unit Gaussian priors and noise sd 0.5.
Effective sample sizes are the median over predictions at 50 new inputs: weights are not identified.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import arviz
import jax
import numpy as np
import numpyro
import pyro.infer
import torch
from torch import nn

import torch_bayes as tb

ROWS, NOISE, LEAPFROG = 455, 0.5, 100
torch.manual_seed(0)
X, NEW = torch.randn(ROWS, 13), torch.randn(50, 13)
Y = (X[:, :1] * X[:, 1:2]).tanh() + X[:, 2:3].sin() + NOISE * torch.randn(ROWS, 1)
MODEL = nn.Sequential(nn.Linear(13, 50), nn.Tanh(), nn.Linear(50, 1))
START = {name: param.detach().clone() for name, param in MODEL.named_parameters()}


def outputs(weights: dict[str, Any], x: Any, tanh: Callable[[Any], Any]) -> Any:
    hidden = tanh(x @ weights["0.weight"].T + weights["0.bias"])
    return hidden @ weights["2.weight"].T + weights["2.bias"]


def potential(weights: dict[str, Any], x: Any, y: Any, tanh: Callable[[Any], Any]) -> Any:
    misfit = ((outputs(weights, x, tanh) - y) ** 2).sum() / NOISE**2
    return (misfit + sum((weight**2).sum() for weight in weights.values())) / 2


def jax_potential(weights: dict[str, Any]) -> Any:
    return potential(weights, X.numpy(), Y.numpy(), jax.numpy.tanh)


def closure() -> torch.Tensor:
    MODEL.zero_grad()
    loss = nn.functional.mse_loss(MODEL(X), Y) / (2 * NOISE**2)
    loss.backward()
    return loss


def leapfrog_costs(rounds: int) -> None:
    ours = tb.HMC(
        MODEL.parameters(),
        1e-3,
        num_data=ROWS,
        prior_precision=1.0,
        num_leapfrog=LEAPFROG,
        warmup=0,
    )
    fixed = {
        "step_size": 1e-3,
        "num_steps": LEAPFROG,
        "adapt_step_size": False,
        "adapt_mass_matrix": False,
    }
    pyros = pyro.infer.HMC(
        potential_fn=lambda weights: potential(weights, X, Y, torch.tanh), **fixed
    )
    pyros.initial_params = START
    pyros.setup(0)
    numpyros = numpyro.infer.HMC(potential_fn=jax_potential, trajectory_length=None, **fixed)
    state = numpyros.init(
        jax.random.key(0),
        0,
        {name: jax.numpy.array(t.numpy()) for name, t in START.items()},
        (),
        {},
    )
    compiled = jax.jit(lambda state: numpyros.sample(state, (), {}))
    works = {
        "the bare closure": lambda: [closure() for _ in range(LEAPFROG)],
        "tb.HMC": lambda: ours.step(closure),
        "Pyro": lambda: pyros.sample(START),
        "NumPyro, compiled": lambda: jax.block_until_ready(compiled(state)),
    }
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append((time.perf_counter() - start) / LEAPFROG)
    print(f"{'A leapfrog step':<20}{'µs':>7}{'ratio':>7}")
    for name, own in times.items():
        ratio = statistics.median(
            a / b for a, b in zip(own[1:], times["the bare closure"][1:], strict=True)
        )
        print(f"{name:<20}{1e6 * statistics.median(own[1:]):>7.0f}{ratio:>7.2f}", flush=True)


def our_nuts(warmup: int, draws: int, seed: int) -> tuple[Any, int, float]:
    MODEL.load_state_dict(START)
    sampler = tb.NUTS(
        MODEL.parameters(), 1.0, num_data=ROWS, prior_precision=1.0, warmup=warmup, seed=seed
    )
    while sampler.warming_up:
        sampler.step(closure, unchanged=True)
    predictions, gradients, start = [], 0, time.perf_counter()
    for _ in range(draws):
        sampler.step(closure, unchanged=True)
        predictions.append(MODEL(NEW).detach().numpy())
        gradients += sampler.last_transition.evaluations
    return np.stack(predictions), gradients, time.perf_counter() - start


def numpyro_nuts(warmup: int, draws: int, seed: int) -> tuple[Any, int, float]:
    kernel, first = (
        numpyro.infer.NUTS(potential_fn=jax_potential),
        {n: jax.numpy.array(t.numpy()) for n, t in START.items()},
    )
    state = kernel.init(jax.random.key(seed), warmup, first, (), {})
    step = jax.jit(lambda state: kernel.sample(state, (), {}))
    for _ in range(warmup):
        state = jax.block_until_ready(step(state))
    predictions, gradients, start = [], 0, time.perf_counter()
    for _ in range(draws):
        state = step(state)
        predictions.append(outputs(jax.device_get(state.z), NEW.numpy(), np.tanh))
        gradients += int(state.num_steps)
    return np.stack(predictions), gradients, time.perf_counter() - start


def efficiency(warmup: int, draws: int, seeds: int) -> None:
    print("\nNUTS         seed    ESS  gradients a draw  ESS per 1,000  ESS a second")
    for seed in range(seeds):
        for name, run in (("tb.NUTS", our_nuts), ("NumPyro", numpyro_nuts)):
            predictions, gradients, seconds = run(warmup, draws, seed)
            ess = np.median([arviz.ess(column) for column in predictions[..., 0].T])
            cells = (name, seed, ess, gradients / draws, 1000 * ess / gradients, ess / seconds)
            print("{:<12}{:>5}{:>7.0f}{:>18.0f}{:>15.2f}{:>14.1f}".format(*cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (
        ("rounds", 41),
        ("warmup", 200),
        ("draws", 200),
        ("seeds", 2),
        ("threads", 1),
    ):
        parser.add_argument(f"--{flag}", type=int, default=default)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    leapfrog_costs(flags.rounds)
    efficiency(flags.warmup, flags.draws, flags.seeds)


if __name__ == "__main__":
    main()
