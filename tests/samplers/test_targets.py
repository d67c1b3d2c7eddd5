"""Stationary distributions against closed forms.

Each row of θ is an independent chain, so the last step gives independent draws and exact standard
errors. Every check is run again with the noise 10% off, and must then fail.
"""

import math

import pytest
import torch
from torch import nn

import torch_bayes as tb
from support import assert_within_error

CHAINS = 10_000


@pytest.fixture(params=[tb.SGLD, tb.SGHMC])
def sampler_class(request):
    return request.param


def draws(sampler_class, gradient, size, steps, lr, *, chains=CHAINS, start=0.0, **settings):
    """The final positions. SGHMC gets the lr that covers as much ground as SGLD's does."""
    theta = nn.Parameter(torch.zeros(chains, size) + start)
    if sampler_class is tb.SGHMC:
        lr *= 1 - settings.get("momentum", 0.9)
    sampler = sampler_class([theta], lr, seed=0, **settings)
    for _ in range(steps):
        theta.grad = gradient(theta.detach())
        sampler.step()
    return theta.detach().double()


def assert_gaussian(theta, mean, covariance):
    white = (theta - mean) @ torch.linalg.inv(torch.linalg.cholesky(covariance.double())).T
    assert_within_error(white, 0)
    second_moments = white.unsqueeze(1) * white.unsqueeze(2)
    assert_within_error(second_moments, torch.eye(len(covariance)), resolves=0.19)


def correlated_gaussian(sampler_class, temperature=1.0, **settings):
    mean = torch.tensor([1.0, -2.0, 0.5])
    covariance = torch.tensor([[1.0, 0.6, -0.3], [0.6, 1.0, 0.0], [-0.3, 0.0, 0.8]])
    precision = covariance.inverse()
    settings |= {"num_data": 1, "weight_decay": 0, "temperature": temperature}
    theta = draws(sampler_class, lambda t: (t - mean) @ precision, 3, 2500, 0.005, **settings)
    assert_gaussian(theta, mean, temperature * covariance)


def cold_gaussian(sampler_class):
    correlated_gaussian(sampler_class, temperature=0.2)


def hot_gaussian(sampler_class):
    correlated_gaussian(sampler_class, temperature=3.0)


def prior_alone(sampler_class):
    theta = draws(sampler_class, torch.zeros_like, 1, 1000, 2.0, num_data=100, prior_precision=0.25)
    assert_gaussian(theta, 0.0, torch.tensor([[4.0]]))


def linear_regression_on_minibatches(sampler_class):
    count, batch, noise, prior = 40, 10, 0.5, 20.0
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 2, generator=generator) @ torch.tensor([[1.0, 0.4], [0.0, 0.8]])
    y = x @ torch.tensor([0.5, -0.5]) + noise * torch.randn(count, generator=generator)
    covariance = (x.T @ x / noise**2 + prior * torch.eye(2)).inverse()
    # Each chain takes its own minibatch from a pool, whose gradients are linear in θ.
    rows = torch.cat([torch.randperm(count, generator=generator) for _ in range(CHAINS // 4)]).view(
        -1, batch
    )
    curvatures = x[rows].mT @ x[rows] / (batch * noise**2)
    pulls = (x[rows] * y[rows].unsqueeze(2)).mean(1) / noise**2

    def gradient(theta):
        shift = int(torch.randint(CHAINS, (), generator=generator))
        curvature, pull = curvatures.roll(shift, 0), pulls.roll(shift, 0)
        return curvature[:, 0] * theta[:, :1] + curvature[:, 1] * theta[:, 1:] - pull

    # The start is 6 sd from the mean, and the slowest direction relaxes in about 450 steps.
    theta = draws(sampler_class, gradient, 2, 4000, 1e-3, num_data=count, prior_precision=prior)
    assert_gaussian(theta, covariance @ x.T @ y / noise**2, covariance)


TARGETS = [
    correlated_gaussian,
    cold_gaussian,
    hot_gaussian,
    prior_alone,
    linear_regression_on_minibatches,
]


@pytest.mark.parametrize("target", TARGETS)
def test_samples_the_target(sampler_class, target):
    target(sampler_class)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_noise_ten_percent_off_is_caught(sampler_class, target, factor, monkeypatch):
    right_rule = sampler_class._rule

    def wrong_rule(*arguments):
        rule = right_rule(*arguments)
        return rule._replace(noise=factor * rule.noise)

    monkeypatch.setattr(sampler_class, "_rule", wrong_rule)
    with pytest.raises(AssertionError, match="is not"):
        target(sampler_class)


@pytest.mark.slow
def test_plain_torch_samples_the_target(sampler_class):
    correlated_gaussian(sampler_class, fused=False)


def mean_of_100_points(sampler_class, batch, lr, steps, chains=CHAINS):
    points = torch.randn(100)
    points = 1 + (points - points.mean()) / points.std(correction=0)
    means = points[torch.randint(100, (50_000, batch))].mean(1, keepdim=True)
    means += 1 - means.mean()

    def gradient(theta):
        return theta - (means[torch.randint(len(means), (chains,))] if batch < 100 else 1)

    settings = {"num_data": 100, "prior_precision": 1.0, "chains": chains, "start": 1.0}
    return draws(sampler_class, gradient, 1, steps, lr, **settings)


@pytest.mark.parametrize(("batch", "lr"), [(100, 0.005), (10, 0.001)])
def test_mean_0990_and_variance_00099(sampler_class, batch, lr):
    theta = mean_of_100_points(sampler_class, batch, lr, round(4 / lr))
    assert_gaussian(theta, 100 / 101, torch.tensor([[1 / 101]]))


@pytest.mark.slow
def test_mean_0990_and_variance_00099_from_batches_of_one(sampler_class):
    theta = mean_of_100_points(sampler_class, 1, 1e-4, 40_000)
    assert_gaussian(theta, 100 / 101, torch.tensor([[1 / 101]]))


def test_minibatch_noise_heats_the_chain_as_the_docs_say(sampler_class):
    theta = mean_of_100_points(sampler_class, 1, 0.02, 500)
    heating = 0.02 * 100 / (2 * 1)  # lr·N / (2·B·(1 − μ)), since SGHMC's lr has the factor 1 − μ.
    assert_within_error(101 * (theta - 100 / 101) ** 2, 1 + heating, resolves=0.5)


@pytest.mark.chaotic
def test_a_skewed_target(sampler_class):
    # θ = log of a Gamma(3, 1) variable.
    settings = {"num_data": 1, "weight_decay": 0, "chains": 16_000}
    theta = draws(sampler_class, lambda t: t.exp() - 3, 1, 2000, 0.002, **settings)
    assert_within_error(theta.exp(), 3)
    assert_within_error((theta.exp() - 3) ** 2, 3, resolves=0.6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.chaotic
def test_16_bit_weights_reach_the_target(sampler_class, dtype):
    theta = nn.Parameter(torch.full((4000,), 1.5, dtype=dtype))
    sampler = sampler_class([theta], 1e-3, num_data=10_000, weight_decay=0, seed=0)
    for _ in range(10_000 if sampler_class is tb.SGLD else 1500):
        theta.grad = theta.detach() - 1
        sampler.step()
    assert_within_error(theta, 1)
    assert_within_error(((theta.double() - 1) / 0.01) ** 2, 1, resolves=0.25)


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
def test_sghmc_is_exact_on_a_gaussian_at_a_huge_step(momentum):
    theta = nn.Parameter(torch.zeros(100_000))
    sampler = tb.SGHMC([theta], 1.5, momentum, num_data=1, weight_decay=1, temperature=2, seed=0)
    theta.grad = torch.zeros_like(theta)
    for _ in range(200):
        sampler.step()
    assert_within_error(theta**2, 2, resolves=0.1)
    assert_within_error(sampler.state[theta]["momentum"] ** 2, 2, resolves=0.1)


def test_sghmc_keeps_its_variance_under_cosine_restarts():
    theta = nn.Parameter(torch.randn(100_000))
    sampler = tb.SGHMC([theta], 0.1, num_data=1, weight_decay=1, seed=0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(sampler, 50)
    theta.grad = torch.zeros_like(theta)
    for step in range(300):
        sampler.step()
        scheduler.step()
        if step > 100:
            # A jump in lr mismatches θ and p by order √lr; SGD's own buffer overshoots 15,000-fold.
            assert abs(theta.var().item() - 1) < math.sqrt(0.1)


def test_one_chain_through_the_public_api_gives_the_conjugate_predictive():
    x, new = torch.randn(30, 1).double(), torch.tensor([[4.0]]).double()
    y = 2 * x + 1 + torch.randn(30, 1)
    model, likelihood = nn.Linear(1, 1).double(), tb.Gaussian(1.0)
    sampler = tb.SGHMC(model.parameters(), 0.5, 0.3, num_data=30, prior_precision=3.0, seed=0)
    samples = tb.Samples(model, likelihood)
    with samples.collect(sampler, burn_in=50, every=8):  # Far enough apart to be independent.
        for _ in range(12_050):
            sampler.zero_grad()
            likelihood.loss(model(x), y).backward()
            sampler.step()
    design, row = torch.cat([x, torch.ones(30, 1)], 1), torch.tensor([4.0, 1.0]).double()
    covariance = (design.T @ design + 3 * torch.eye(2)).inverse()
    mean, variance = (row @ covariance @ design.T @ y).item(), (row @ covariance @ row).item()
    prediction, error = samples.predict(new), 4.5 / math.sqrt(len(samples))
    assert prediction.mean.item() == pytest.approx(mean, abs=error * math.sqrt(variance))
    assert prediction.epistemic_variance.item() == pytest.approx(variance, rel=error * math.sqrt(2))
