"""Times a whole training step (forward, backward, update) beside SGD and the peers.

Contenders take turns in short rounds, in a shuffled order, so that a change in the machine's speed
meets them all alike. A ratio is the median over rounds of a contender's time to its baseline's.
"""

import argparse
import importlib.metadata
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import posteriors
import torch
import torch_sgld
from torch import nn

import torch_bayes as tb

NUM_DATA, BATCH, LR, DECAY = 50_000, 100, 0.01, 1e-4
WIDTHS = (400, 1825)  # The second has ten times the weights.
OURS: dict[str, Any] = {"num_data": NUM_DATA, "weight_decay": DECAY}
# The peers take a log density, so this temperature gives them our target and our step.
COLD = 1 / NUM_DATA

Step = Callable[[], None]


def network_and_batch(width: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    return model, torch.rand(BATCH, 784), torch.randint(10, (BATCH,))


def optimizer_step(width: int, kind: Any, **settings: Any) -> Step:
    model, x, y = network_and_batch(width)
    optimizer = kind(model.parameters(), **{"lr": LR} | settings)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def posteriors_step(width: int, method: Any, **settings: Any) -> Step:
    model, x, y = network_and_batch(width)

    def log_posterior(params: dict[str, torch.Tensor], batch: Any) -> Any:
        logits = torch.func.functional_call(model, params, batch[0])
        penalty = DECAY / 2 * sum(param.square().sum() for param in params.values())
        return -nn.functional.cross_entropy(logits, batch[1]) - penalty, logits

    transform = method.build(log_posterior, lr=LR, temperature=COLD, **settings)
    state = transform.init(dict(model.named_parameters()))
    return lambda: transform.update(state, (x, y), inplace=True)


def contenders(width: int, momentum: float) -> dict[str, Step]:
    """The baseline comes first."""
    sgd = {"weight_decay": DECAY, "momentum": momentum}
    ours, settings = (tb.SGHMC, OURS | {"momentum": momentum}) if momentum else (tb.SGLD, OURS)
    friction = 1 - momentum if momentum else 0  # Which torch-sgld calls momentum.
    return {
        "torch.optim.SGD": optimizer_step(width, torch.optim.SGD, **sgd),
        "torch.optim.SGD, fused=True": optimizer_step(width, torch.optim.SGD, **sgd, fused=True),
        f"tb.{ours.__name__}": optimizer_step(width, ours, **settings),
        f"tb.{ours.__name__}, fused=False": optimizer_step(width, ours, **settings, fused=False),
        **({"tb.SGNHT": optimizer_step(width, tb.SGNHT, **settings)} if momentum else {}),
        "torch-sgld": optimizer_step(
            width, torch_sgld.SGLD, weight_decay=DECAY, momentum=friction, temperature=COLD
        ),
        "posteriors": (
            posteriors_step(width, posteriors.sgmcmc.sghmc, alpha=friction / LR, momenta=0.0)
            if momentum
            else posteriors_step(width, posteriors.sgmcmc.sgld)
        ),
    }


def preconditioned(width: int) -> dict[str, Step]:
    slow: dict[str, Any] = {"lr": 1e-4, "eps": 1e-3}
    return {
        "torch.optim.RMSprop": optimizer_step(
            width, torch.optim.RMSprop, weight_decay=DECAY, **slow
        ),
        "tb.PSGLD, adapting": optimizer_step(width, tb.PSGLD, warmup=10**9, **OURS, **slow),
        "tb.PSGLD, frozen": optimizer_step(width, tb.PSGLD, warmup=1, **OURS, **slow),
    }


def measure(steps: dict[str, Step], rounds: int, repeats: int) -> dict[str, list[float]]:
    """Seconds a step, in each round."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in random.Random(number).sample(list(steps), len(steps)):
            steps[name]()  # Brings its weights back into the cache.
            start = time.perf_counter()
            for _ in range(repeats):
                steps[name]()
            times[name].append((time.perf_counter() - start) / repeats)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=21)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    packages = ("torch", "numba", "torch-sgld", "posteriors")
    print(*(f"{name} {importlib.metadata.version(name)};" for name in packages), end=" ")
    print(f"{flags.threads} threads")

    for width, repeats in zip(WIDTHS, (20, 2), strict=True):
        kinds = {"plain": contenders(width, 0), "momentum": contenders(width, 0.9)}
        for kind, steps in (kinds | {"RMS": preconditioned(width)}).items():
            title = f"784-{width}-{width}-10, {kind}"
            print(f"\n{title:<32}{'ms':>8}{'ratio':>8}  quartiles")
            times = measure(steps, flags.rounds, repeats)
            baseline = next(iter(times.values()))
            for name, seconds in times.items():
                ratios = [own / base for own, base in zip(seconds, baseline, strict=True)]
                low, ratio, high = statistics.quantiles(ratios)
                milliseconds = 1000 * statistics.median(seconds)
                print(f"{name:<32}{milliseconds:>8.2f}{ratio:>8.2f}  {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
