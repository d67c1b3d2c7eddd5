"""``tb.sample`` takes priors that are built from transforms."""

import math

import pytest
import torch
from torch import distributions as d
from torch import nn

import torch_bayes as tb

X, Y = torch.linspace(-1, 1, 10)[:, None], torch.linspace(-1, 1, 10)


def hmc(params):
    return tb.HMC(params, 1e-4, num_data=10, num_leapfrog=2, warmup=0)


def sgld(params):
    return tb.SGLD(params, 1e-4, num_data=10)


@pytest.mark.parametrize(
    ("family", "sampler", "options"),
    [
        (None, sgld, {}),
        (None, hmc, {"gibbs": True}),
        (d.Laplace(0, 1), sgld, {"chains": 1}),
        (d.Uniform(-1, 1), hmc, {}),
        (d.StudentT(3), hmc, {}),
        (d.Cauchy(0, 1), sgld, {}),
        (tb.Stable(1.5), sgld, {}),
    ],
)
def test_fractional_tanh_runs_under_every_family(family, sampler, options):
    model = nn.Sequential(nn.Linear(1, 4), tb.FractionalTanh(4, 1.5), nn.Linear(4, 1))
    prior = tb.Prior.width_scaled(model, family=family)
    options = {"sampler": sampler, "prior": prior, "init": "prior", "chains": 2} | options
    draws = tb.sample(model, tb.Gaussian(1.0), (X, Y), steps=3, **options).stack()
    assert draws["1.log_scale"].isfinite().all()
    assert len(draws["1.log_scale"].unique()) > 4 * options["chains"]


AFFINE = d.AffineTransform(torch.tensor(1.0), torch.tensor(0.5))
# Each is N(−2, 2²).
DISGUISED = [
    d.TransformedDistribution(d.Normal(0, 1), AFFINE.inv),
    d.TransformedDistribution(d.Normal(0, 1), d.ComposeTransform([AFFINE]).inv),
    d.TransformedDistribution(d.LogNormal(-2, 2), d.ExpTransform(cache_size=1).inv),
    d.Independent(d.TransformedDistribution(d.Normal(torch.zeros(1), 1), AFFINE.inv), 1),
]


@pytest.mark.parametrize("distribution", DISGUISED)
def test_an_inverse_transform_keeps_its_density(distribution):
    model = nn.Linear(1, 1)

    def draws(distribution):
        options = {"sampler": lambda p: tb.SGLD(p, 0.3, num_data=10), "chains": 2, "seed": 0}
        prior = tb.Prior(model, {"*": distribution})
        return tb.sample(model, tb.Gaussian(1.0), (X, Y), prior=prior, steps=5, **options).stack()

    torch.testing.assert_close(draws(distribution), draws(d.Normal(-2.0, 2.0)))
    assert distribution.log_prob(torch.tensor([-2.0])) == pytest.approx(-math.log(8 * math.pi) / 2)
