"""``tb.diagnose`` takes the very arguments that ``tb.sample(gibbs=True)`` took."""

import pytest
import torch
from torch import nn
from torch.distributions import Laplace, Normal

import torch_bayes as tb


def hmc(params):
    return tb.HMC(params, 0.2, num_data=10, num_leapfrog=5, warmup=0)


@pytest.mark.chaotic
def test_each_draw_is_judged_under_its_own_precisions():
    # Few rows, so that the prior rules; its precision wanders far from where it starts.
    model, data = nn.Linear(8, 1), (0.1 * torch.randn(10, 8), torch.randn(10))
    prior = tb.Prior(model, {"weight": Normal(0, 0.1), "bias": Laplace(0, 1)})
    options = {"sampler": hmc, "prior": prior}
    samples = tb.sample(
        model,
        tb.Gaussian(3.0),
        data,
        gibbs=lambda sampler: tb.Gibbs(sampler, shape=10, rate=5),
        steps=220,
        burn_in=20,
        chains=2,
        **options,
    )
    assert samples.snapshot(-1)["prior.weight.precision"] < 10
    verdict = tb.diagnose(samples, data, **options)
    assert verdict.status == "good", verdict
    [temperature] = verdict.figures.temperatures["configurational"].values()
    assert abs(temperature.estimate - 1) < 4.5 * temperature.error
    assert prior.distributions["weight"].scale == pytest.approx(0.1)
    with pytest.raises(ValueError, match="Pass the sampler= and prior= of the run"):
        tb.diagnose(samples, data, sampler=hmc)
