"""Reflection gives the truncated posterior."""

import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Exponential, Uniform

import torch_bayes as tb
from support import assert_within_error, mlp, train

SETTINGS = {"num_data": 1, "weight_decay": 0, "seed": 0}
RATES = {tb.SGLD: 0.002, tb.PSGLD: 0.002, tb.SGHMC: 0.0005, tb.SGNHT: 0.0005}


@pytest.fixture(params=RATES)
def sampler_class(request):
    return request.param


@pytest.mark.parametrize("bounds", [(-0.5, 1.0), (0.0, None)])
@pytest.mark.chaotic
def test_the_target_is_truncated_with_no_pile_on_the_edge(sampler_class, bounds):
    theta = nn.Parameter(torch.full((20_000,), 0.5))
    own = {"warmup": 100, "eps": 0.5} if sampler_class is tb.PSGLD else {}
    sampler = sampler_class([theta], RATES[sampler_class], **SETTINGS, bounds=bounds, **own)
    for _ in range(2000):
        theta.grad = theta.detach().clone()
        sampler.step()
    exact = stats.truncnorm(bounds[0], bounds[1] or math.inf)
    shares = torch.tensor([0.02, 0.1, 0.5, 0.9, 0.98])
    below = theta.detach().unsqueeze(1) <= torch.tensor(exact.ppf(shares))
    assert_within_error(below, shares, resolves=0.04)
    assert bounds[0] <= theta.min() <= theta.max() <= (bounds[1] or math.inf)


def test_steps_far_longer_than_the_interval_leave_it_uniform():
    theta = nn.Parameter(torch.zeros(20_000))
    sampler, theta.grad = tb.SGLD([theta], 50.0, **SETTINGS, bounds=(0, 1)), torch.zeros(20_000)
    sampler.step()
    assert stats.kstest(theta.detach(), "uniform").pvalue > 1e-4


def test_each_group_has_its_own_and_16_bits_stay_within_their_rounding():
    model = mlp().bfloat16()
    model[0].weight.detach().clamp_(-0.1, 0.1)
    groups = [{"params": model[0].weight, "bounds": (-0.1, 0.1)}, {"params": model[2].weight}]
    train(model, tb.SGHMC(groups, 0.05, **SETTINGS), 20)
    assert model[0].weight.abs().max() <= torch.tensor(0.1).bfloat16()
    assert model[2].weight.abs().max() > 1


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        *[(bad, "low below high") for bad in [(1, -1), (1, 1), (0, math.nan)]],
        *[(bad, r"must be \(low, high\), with") for bad in [1.0, (1, 2, 3), (torch.ones(2), 3)]],
        ((-0.01, 0.01), r"starts outside.*clamp_\(-0.01, 0.01\)"),
    ],
)
def test_bad_bounds_are_refused(sampler_class, bounds, message):
    with pytest.raises(ValueError, match=message):
        sampler_class(mlp().parameters(), 0.1, **SETTINGS, bounds=bounds)


def test_a_start_that_is_loaded_later_is_checked_too():
    model, data = mlp(), (torch.randn(4, 3), torch.randint(2, (4,)))
    outside = {name: tensor + 5 for name, tensor in model.state_dict().items()}

    def sgld(params):
        return tb.SGLD(params, 0.1, **SETTINGS, bounds=(-1, 1))

    with pytest.raises(ValueError, match="starts outside"):
        tb.sample(model, tb.Categorical(), data, sampler=sgld, steps=2, init=outside)
    sampler = sgld(model.parameters())
    model.load_state_dict(outside)
    with pytest.raises(ValueError, match="starts outside"):
        train(model, sampler, 1)
    torch.testing.assert_close(model.state_dict(), outside)


def test_a_sampler_without_bounds_refuses_a_group_with_them():
    with pytest.raises(ValueError, match="HMC has no bounds"):
        tb.HMC([{"params": mlp().parameters(), "bounds": (-1, 1)}], 0.1, **SETTINGS)


@pytest.mark.chaotic
def test_a_bounded_prior_needs_bounds_within_it():
    model, data = nn.Linear(1, 1, bias=False), (torch.zeros(2, 1), torch.zeros(2))
    nn.init.ones_(model.weight)

    def sample(distribution, bounds):
        return tb.sample(
            model,
            tb.Gaussian(1.0),
            data,
            sampler=lambda params: tb.SGLD(params, 0.02, num_data=2, bounds=bounds),
            prior=tb.Prior(model, {"*": distribution}),
            **{"steps": 600, "burn_in": 599, "chains": 2000, "seed": 0, "compile": False},
        )

    with pytest.raises(ValueError, match="Give it bounds="):
        sample(Uniform(0, 2), (0, 3))
    assert_within_error(sample(Exponential(2.0), (0, None)).stack()["weight"], 0.5, resolves=0.12)
