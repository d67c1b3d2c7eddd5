"""tb.AdamSGHMC beside AdamW, at equal steps and with AdamW's own settings.

AdamW has a cosine schedule. Weight averaging and the sampler share its first half at a constant lr,
and then each keeps 30 points of the second half.
"""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import trained_networks as networks
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.optim import swa_utils

import torch_bayes as tb

LIKELIHOOD, LR, DECAY, DRAWS = tb.Categorical(), 3e-3, 0.05, 30
TASKS = {
    "cnn": (networks.cnn, networks.digits),
    "transformer": (networks.Transformer, networks.digits),
    "cnn-cifar": (functools.partial(networks.cnn, 3, 32), networks.photographs),
    "transformer-cifar": (functools.partial(networks.Transformer, 3, 32), networks.photographs),
}


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: tuple[Tensor, Tensor],
    steps: int,
    after: Callable[[int], object] = lambda step: None,
) -> None:
    for step, rows in enumerate(torch.randint(len(data[0]), (steps, 64)), 1):
        optimizer.zero_grad()
        LIKELIHOOD.loss(model(data[0][rows]), data[1][rows]).backward()
        optimizer.step()
        after(step)


def one_seed(name: str, seed: int, flags: argparse.Namespace) -> dict[str, tuple[float, float]]:
    build, read = TASKS[name]
    sets, half = read(flags.data), flags.steps // 2
    parts = sets.train[:100], sets.validation, sets.choosing if flags.choosing else sets.test
    data, validation, (x, y) = (tuple(map(torch.cat, zip(*own, strict=True))) for own in parts)
    torch.manual_seed(seed)
    start, found, every = build(), {}, half // DRAWS

    def adamw(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY, fused=True)

    optimizer = adamw(model := copy.deepcopy(start))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)
    train(model, optimizer, data, flags.steps, lambda _: schedule.step())
    with torch.no_grad():
        held_out, logits = model.eval()(validation[0]), model(x)
    best = minimize_scalar(
        lambda c: LIKELIHOOD.loss(c * held_out, validation[1]).item(), None, (0, 5)
    )
    found["AdamW"] = LIKELIHOOD.predictive(logits)
    found["temperature scaling"] = LIKELIHOOD.predictive(best.x * logits)

    train(start, warm := adamw(start), data, half)
    model, optimizer = copy.deepcopy((start, warm))
    mean = swa_utils.AveragedModel(model)
    train(model, optimizer, data, half, lambda step: step % every or mean.update_parameters(model))
    with torch.no_grad():
        swa_utils.update_bn(data[0].split(500), mean)
    found["weight averaging"] = tb.predict(mean, x, LIKELIHOOD, batch_size=500)

    for temperature in flags.temperatures:
        model, optimizer = copy.deepcopy((start, warm))
        sampler = tb.AdamSGHMC.from_adam(optimizer, num_data=len(data[0]), temperature=temperature)
        with tb.Samples(model, LIKELIHOOD).collect(sampler, every=every) as samples:
            train(model, sampler, data, half)
        found[f"AdamSGHMC, T = {temperature:g}"] = samples.predict(x, batch_size=500)
    scores = {method: tb.score(prediction, y) for method, prediction in found.items()}
    return {method: (100 * own["error"], -own["log_likelihood"]) for method, own in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds MNIST, FashionMNIST and cifar10-jpeg")
    parser.add_argument("--only", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--steps", type=int, default=4800)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.01])
    parser.add_argument(
        "--choosing", action="store_true", help="score on other rows than the test's"
    )
    flags = parser.parse_args()
    for name in flags.only:
        runs = [one_seed(name, seed, flags) for seed in range(flags.seeds)]
        print(f"{name}: error % and loss, as means over {flags.seeds} seeds")
        for method in runs[0]:
            error, loss = map(statistics.mean, zip(*(run[method] for run in runs), strict=True))
            print(f"  {method:<24}{error:7.2f}{loss:9.4f}", flush=True)


if __name__ == "__main__":
    main()
