"""SGHMC, SGLD and HMC with no step size to choose: it is measured afresh as the chains settle."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import torch_bayes as tb

from .model import Data, Networks, Weights, as_samples, stable_lrs, summed_loss

_CHAINS, _STEPS_A_CYCLE, _DRAWS_A_CYCLE, _STEPS_TO_A_GIBBS_STEP = 4, 1300, 10, 100
_HMC_CHAINS, _HMC_WARMUP, _HMC_DRAWS, _LEAPFROGS = 2, 25, 40, 100


@dataclasses.dataclass(frozen=True)
class Plan:
    sampler: Callable[..., tb.Sampler]
    cycles: int
    batch_size: int
    #: lr × curvature at the start of a cycle, and the share of that lr which is left at its end.
    stride: float
    floor: float


SGHMC = Plan(functools.partial(tb.SGHMC, momentum=0.99), 6, batch_size=256, stride=1, floor=0.05)
SGLD = Plan(tb.SGLD, 12, batch_size=64, stride=3, floor=0.3)


def cyclical(plan: Plan, data: Data, effort: float) -> tb.Samples:
    """Cosine cycles (Zhang and others 2020), of which the later half give draws."""
    cycles = _cycles(plan, Networks(data[0].shape[1], _CHAINS), data, effort)
    later = itertools.islice(cycles, plan.cycles // 2, plan.cycles)
    return as_samples([draw for draws in later for draw in draws])


def exact(data: Data, effort: float) -> tb.Samples:
    """HMC, from where SGHMC has led, and with the layers' steps in the same proportions."""
    (x, y), draws = data, []
    starts, network = Networks(x.shape[1], _HMC_CHAINS), Networks(x.shape[1])
    list(itertools.islice(_cycles(SGHMC, starts, data, effort), SGHMC.cycles // 2))

    def closure() -> Tensor:
        network.zero_grad()
        (loss := summed_loss(network(x), y)).backward()
        return loss

    for start in starts.each():
        network.load_state_dict(start)
        lrs, leapfrogs = stable_lrs(network, data, stride=1), math.ceil(effort * _LEAPFROGS)
        groups = [g | {"lr": (lrs[g["layer"]] / len(x)) ** 0.5} for g in network.param_groups()]
        sampler = tb.HMC(
            groups, 1.0, num_data=len(x), num_leapfrog=leapfrogs, warmup=_HMC_WARMUP, mass="unit"
        )
        gibbs = tb.Gibbs(sampler)
        for transition in range(_HMC_WARMUP + _HMC_DRAWS):
            gibbs.step()
            sampler.step(closure)
            if transition >= _HMC_WARMUP:
                draws += network.each()
    return as_samples(draws)


def _cycles(plan: Plan, networks: Networks, data: Data, effort: float) -> Iterator[list[Weights]]:
    """Moves the networks for ever, and yields draws from the cooler part of each cycle."""
    (x, y), steps = data, math.ceil(effort * _STEPS_A_CYCLE)
    sampler = plan.sampler(networks.param_groups(), 1.0, num_data=len(x))
    gibbs, batches = tb.Gibbs(sampler), _minibatches(len(x), plan.batch_size)
    drawn_at = set(torch.linspace(0.45 * steps, steps - 1, _DRAWS_A_CYCLE).int().tolist())
    # Minibatches heat a chain more, the more rows there are, so a large table takes shorter steps.
    stride = plan.stride * min(1, 1000 / len(x)) ** 0.5
    # The first cycle is gentle, as the curvature grows manyfold while a fresh network learns.
    for peak in itertools.chain([0.1], itertools.repeat(1.0)):
        lrs, draws = stable_lrs(networks, data, stride), []
        for step, rows in zip(range(steps), batches, strict=False):
            share = plan.floor + (1 - plan.floor) * math.cos(math.pi / 2 * step / steps) ** 2
            for group in sampler.param_groups:
                group["lr"] = peak * share * lrs[group["layer"]]
            if step % _STEPS_TO_A_GIBBS_STEP == 0:
                gibbs.step()
            sampler.zero_grad()
            summed_loss(networks(x.index_select(0, rows)), y.index_select(0, rows)).backward()
            sampler.step()
            if step in drawn_at:
                draws += networks.each()
        yield draws


def _minibatches(rows: int, most: int) -> Iterator[Tensor]:
    """Of even sizes and with no row left out, so that over an epoch their errors cancel."""
    while True:
        yield from torch.randperm(rows).tensor_split(math.ceil(rows / most))
