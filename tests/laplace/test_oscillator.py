"""u″ + k·u = 0 with an unknown k, on which HMC and the full Laplace approximation must agree."""

import pytest
import torch
from torch import nn

import torch_bayes as tb
from derived import Oscillator


def posteriors_of_k(model, training, warmup, draws, **hmc):
    t = torch.linspace(-1.5, 1.5, 30, dtype=torch.float64).unsqueeze(1)
    noise = torch.randn(30, 1, generator=torch.Generator().manual_seed(0))
    data = t, torch.cat([(2 * t).sin() + 0.05 * noise, 0 * t], 1)
    likelihood, fixed = tb.Gaussian([0.05, 0.5]), {"groups": {}, "noise": False}
    laplace = tb.train_with_evidence(
        model, likelihood, data, structure="full", prior_precision=0.1, steps=training, **fixed
    )
    k = laplace.predict(t[:1], forward=lambda model, t: model.k.expand(len(t), 2))
    options = {"mass": "dense", "warmup": warmup, "num_data": 30, "prior_precision": 0.1} | hmc
    samples = tb.sample(
        model,
        likelihood,
        data,
        sampler=lambda params: tb.HMC(params, 0.01, **options),
        steps=warmup + draws,
        chains=4,
        seed=0,
    )
    return k.mean[0, 0], k.epistemic_variance[0, 0].sqrt(), samples.stack()["k"]


def assert_agree(mean, std, draws):
    """Laplace's centre is the mode, which in a curved posterior is not quite the mean."""
    print(f"Laplace {mean:.3f} ± {std:.3f}, HMC {draws.mean():.3f} ± {draws.std():.3f}")
    assert abs(draws.mean() - mean) < std / 2
    assert draws.std() / std == pytest.approx(1, abs=0.15)
    assert abs(mean - 4) < 3 * std < 0.6


def oscillator():
    model = Oscillator()
    model.u = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    return model


@pytest.mark.chaotic
def test_with_a_fixed_hidden_layer():
    hidden = (model := oscillator()).u[0].requires_grad_(False)
    hidden.weight.fill_(1), hidden.bias.copy_(torch.linspace(-1.5, 1.5, 6))
    assert_agree(*posteriors_of_k(model, 20, 150, 150, num_leapfrog=12))


@pytest.mark.slow
@pytest.mark.chaotic
def test_with_a_whole_network():
    found = posteriors_of_k(oscillator(), 100, 300, 400, num_leapfrog=50, target_acceptance=0.95)
    assert_agree(*found)
