"""The gold standard that recipes judge cheaper methods by."""

import functools
import math

from torch import Tensor, nn

import torch_bayes as tb

_MOST_CHAINS = 16


def hmc_samples(
    model: nn.Module,
    likelihood: tb.Likelihood,
    data: tuple[Tensor, Tensor],
    prior_precision: float,
    draws: int,
    num_leapfrog: int,
    target_acceptance: float = 0.9,  # A ReLU network's kinks need short steps.
) -> tb.Samples:
    """That many draws in all, from chains that each warm up for themselves."""
    chains = min(_MOST_CHAINS, math.ceil(draws / 250))
    sampler = functools.partial(
        tb.HMC,
        lr=0.01,
        num_data=len(data[0]),
        prior_precision=prior_precision,
        num_leapfrog=num_leapfrog,
        warmup=(warmup := max(100, draws // chains // 2)),
        target_acceptance=target_acceptance,
    )
    steps = warmup + math.ceil(draws / chains)
    return tb.sample(model, likelihood, data, sampler=sampler, steps=steps, chains=chains)
