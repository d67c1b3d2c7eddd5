"""The gold standard that recipes judge cheaper methods by."""

import copy

from torch import Tensor, nn
from tqdm.auto import trange

import torch_bayes as tb


def hmc_samples(
    model: nn.Module,
    likelihood: tb.Likelihood,
    data: tuple[Tensor, Tensor],
    prior_precision: float,
    draws: int,
    num_leapfrog: int,
    target_acceptance: float = 0.9,  # A ReLU network's kinks need short steps.
) -> tb.Samples:
    """HMC on a copy of the model, after a warm-up."""
    model, (x, y), warmup = copy.deepcopy(model), data, max(100, draws // 4)
    sampler = tb.HMC(
        model.parameters(),
        0.01,
        num_data=len(x),
        prior_precision=prior_precision,
        num_leapfrog=num_leapfrog,
        warmup=warmup,
        target_acceptance=target_acceptance,
    )

    def closure() -> Tensor:
        (loss := likelihood.loss(model(x), y)).backward()
        return loss

    with tb.Samples(model, likelihood).collect(sampler) as samples:
        for _ in trange(warmup + draws, desc="HMC", disable=None, leave=False):
            sampler.step(closure, unchanged=True)
    return samples
