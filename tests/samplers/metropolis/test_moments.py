"""Stationary distributions against closed forms and a reference posterior."""

import functools
import json
import math
import os
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn

import torch_bayes as tb
from support import assert_within_error
from targets import assert_mean, chain, closure_of, gaussian, start
from torch_bayes.samplers.metropolis import transition

pytestmark = pytest.mark.chaotic

SAMPLERS = {
    "hmc": (functools.partial(tb.HMC, num_leapfrog=4), 3000),
    "persistent": (functools.partial(tb.MALA, persistence=0.8), 4000),
    "nuts": (tb.NUTS, 2400),
    "mala": (tb.MALA, 4000),
    "walk": (tb.RandomWalk, 8000),
}
COVARIANCE = torch.tensor([[1, 0.9], [0.9, 1]]).double() * torch.tensor([[0.01, 1], [1, 100]])
LENGTHS = [1, pytest.param(10, marks=pytest.mark.slow)]


def quickly(*names):
    """A short run of these samplers, and a long and slow one of all."""
    slow = [pytest.param(name, 10, marks=pytest.mark.slow) for name in SAMPLERS]
    return pytest.mark.parametrize(("name", "length"), [(name, 1) for name in names] + slow)


def run(name, energy_and_slope, size, length, **settings):
    sampler_class, draws = SAMPLERS[name]
    theta, sampler = start(sampler_class, size, **{"warmup": 400} | settings)
    return chain(
        sampler, theta, closure_of(theta, energy_and_slope), length * draws, unchanged=True
    )


@quickly("hmc", "nuts")
def test_a_correlated_and_badly_scaled_gaussian_when_cold(name, length):
    draws = run(
        name, gaussian(COVARIANCE), 2, length, at=0.0, temperature=0.25, mass="dense", warmup=1000
    )
    white = draws @ torch.linalg.cholesky(0.25 * COVARIANCE).inverse().T
    assert_mean(white, 0)
    assert_mean(white.unsqueeze(1) * white.unsqueeze(2), torch.eye(2), resolves=0.7 / length**0.5)


@quickly("mala", "walk")
def test_a_skewed_target_when_hot(name, length):
    """At T = 2, e^θ is Gamma(2, rate 1/2)."""
    draws = run(name, lambda t: ((t.exp() - 4 * t).sum(), t.exp() - 4), 1, length, temperature=2.0)
    assert_mean(draws.exp(), 4, resolves=1.3 / length**0.5)
    assert_mean(draws, torch.tensor(2.0).digamma() + math.log(2))


@pytest.mark.filterwarnings("ignore:.*left the support")
@quickly("persistent", "nuts")
def test_a_bounded_target_under_the_samplers_own_prior(name, length):
    """A half-normal of sd 1/2."""

    def wall(theta):
        return (0.0 if theta > 0 else math.inf), torch.zeros_like(theta)

    settings = {"num_data": 10, "weight_decay": 0.4, "warmup": 0, "lr": 0.25}
    draws = run(name, wall, 1, 2 * length, **settings)
    assert draws.min() > 0
    assert_mean(draws, math.sqrt(2 / math.pi) / 2, resolves=0.2 / length**0.5)
    assert_mean(draws**2, 0.25)


@pytest.mark.parametrize("sampler_class", [functools.partial(tb.HMC, num_leapfrog=2), tb.NUTS])
@pytest.mark.slow
def test_a_step_so_long_that_only_the_weights_keep_it_right(sampler_class):
    """Leapfrog alone would give a variance of 1/(1 − ε²/4), which is 2.3."""
    theta, sampler = start(sampler_class, lr=1.5, warmup=0)
    assert_mean(chain(sampler, theta, closure_of(theta, gaussian(1.0)), 8000) ** 2, 1, resolves=0.5)


def test_a_users_proposal_needs_its_correction():
    def draws(corrected):
        def scale(values, generator):
            log_factor = torch.randn((), generator=generator)
            return [values[0] * log_factor.exp()], corrected * log_factor

        theta, sampler = start(tb.RandomWalk, proposal=scale, warmup=50)
        return chain(sampler, theta, lambda: theta - 2 * theta.log(), 3000, unchanged=True)

    assert_mean(draws(corrected=True), 3, resolves=1)  # Gamma(3, 1)
    assert_mean(draws(corrected=False), 2, resolves=1)


def test_ten_leapfrog_steps_on_a_unit_gaussian_find_no_periodic_orbit():
    """The warm-up's last 50 steps set a chain's acceptance only roughly, so ten are averaged."""
    runs, rates = [], []
    for number in range(10):
        settings = {"num_leapfrog": 10, "lr": 2 * math.pi / 10, "warmup": 150, "chain": number}
        theta, sampler = start(tb.HMC, **settings)
        runs.append(chain(sampler, theta, closure_of(theta, gaussian(1.0)), 120))
        rates.append(sampler.acceptance_rate)
    draws = torch.cat(runs)
    assert sum(rates) / 10 == pytest.approx(0.8, abs=0.1)
    assert torch.cat([draws[1:], draws[:-1]], 1).square().T.corrcoef()[0, 1] < 0.75
    assert_mean(draws**2, 1)


def test_nuts_goes_as_far_as_the_target_is_wide():
    lengths = []
    for std in (1, 10):
        theta, sampler = start(tb.NUTS, 5, at=std, lr=0.1, warmup=0)
        closure = closure_of(theta, gaussian(std**2 * torch.eye(5)))
        lengths.append(
            sum((sampler.step(closure), sampler.last_transition.evaluations)[1] for _ in range(20))
        )
    assert 6 < lengths[1] / lengths[0] < 16


@pytest.mark.parametrize(("rule", "most"), [({}, 0.7), ({"rule": "bernstein", "bound": 9}, 1)])
@pytest.mark.slow
def test_subsampling_keeps_a_means_posterior(rule, most):
    y = torch.randn(2000).double() + 1
    theta, sampler = start(
        tb.SubsampledMetropolis, at=1.0, lr=0.1, num_data=2000, warmup=0, batch_size=250, **rule
    )
    draws = chain(sampler, theta, lambda rows: (y[rows] - theta) ** 2 / 2, 3500)
    assert_mean((draws - y.mean()) * 2000**0.5, 0)
    assert_mean((draws - y.mean()) ** 2 * 2000, 1, resolves=1)
    assert 0.125 < sampler.share_read < most


def test_subsampling_with_no_tolerance_decides_as_the_whole_data_do():
    y = torch.randn(50).double()
    settings = {"num_data": 50, "weight_decay": 0.5, "temperature": 2, "warmup": 0, "lr": 0.4}
    theta, sampler = start(tb.SubsampledMetropolis, tolerance=0, batch_size=30, **settings)
    draws = chain(sampler, theta, lambda rows: (y[rows] - theta) ** 2 / 2, 4000)
    assert sampler.share_read == 1
    assert_mean(draws, y.sum() / 75)
    assert_mean((draws - y.sum() / 75) ** 2, 2 / 75, resolves=0.02)


def geweke(rounds):
    """Alternating θ | y with y | θ must leave θ and the precisions distributed as their prior."""
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)).double()
    x, likelihood = torch.tensor([[-1.0], [0.3], [1.0]]).double(), tb.Gaussian(1)
    groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
    sampler = tb.HMC(
        groups, 0.55, num_data=3, prior_precision=1.0, num_leapfrog=2, warmup=0, seed=0
    )
    gibbs, rows = tb.Gibbs(sampler, likelihood, shape=8, rate=8), []

    def closure():
        (loss := likelihood.loss(model(x), y)).backward()
        return loss

    for _ in range(rounds):
        y = model(x).detach() + likelihood.std * torch.randn_like(x)
        sampler.step(closure)
        gibbs.step(model(x), y)
        precisions = [group["prior_precision"] for group in sampler.param_groups]
        weights = [*model[0].weight.flatten().tolist(), *model[2].weight.flatten().tolist()]
        rows.append([*precisions, likelihood.std.item() ** -2, *weights])
    precisions, weights = torch.tensor(rows).split([3, 4], 1)
    assert_mean(precisions, 1, resolves=0.25)
    # The chain lingers at large weights, which would swamp a mean of squares. So each counts by
    # its rank under the prior, whose mean twice the variance would raise by 0.1.
    ranks = torch.tensor(2 * stats.t(16).cdf(weights.abs()) - 1)
    assert_mean(ranks.view(-1, 2, 2).mean(2), 0.5, resolves=0.1)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.slow
def test_hmc_with_gibbs_keeps_the_joint_distribution(length):
    geweke(4000 * length)


@pytest.mark.filterwarnings("ignore")
def test_the_joint_distribution_shows_a_broken_acceptance_rule(monkeypatch):
    monkeypatch.setattr(transition, "acceptance_of", lambda error: float(error < 20))
    with pytest.raises(AssertionError, match="is not"):
        geweke(2000)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.slow
def test_nuts_matches_the_reference_for_eight_schools(length):
    folder = Path(
        os.environ.get("TORCH_BAYES_DATA", ""),
        "posteriordb/eight_schools-eight_schools_noncentered",
    )
    if not folder.is_dir():
        pytest.skip("set TORCH_BAYES_DATA to a folder that holds posteriordb")
    data, reference = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("data", "reference")
    )
    y, sigma = (torch.tensor(data[name]).double() for name in ("y", "sigma"))
    theta, sampler = start(tb.NUTS, 10, warmup=300, target_acceptance=0.9)

    def closure():
        z, mu, log_tau = theta[:8], theta[8], theta[9]
        squares = torch.cat([z, mu[None] / 5, (y - mu - log_tau.exp() * z) / sigma]).square().sum()
        (loss := squares / 2 + (log_tau.exp() / 5).square().log1p() - log_tau).backward()
        return loss

    z, mu, log_tau = chain(sampler, theta, closure, 1200 * length, unchanged=True).split(
        [8, 1, 1], 1
    )
    draws = torch.cat([mu + log_tau.exp() * z, mu, log_tau.exp()], 1)
    names = [*(f"theta[{school}]" for school in range(1, 9)), "mu", "tau"]
    mean, std, low, high = (
        torch.tensor([reference["parameters"][n][key] for n in names])
        for key in ("mean", "sd", "q05", "q95")
    )

    def assert_matches(values, expected, spread, resolves):
        # The reference is 10,000 draws itself: each stretch gets a share of that error.
        own_error = spread * (40 / reference["draws"]) ** 0.5 * torch.randn(40, 10)
        stretches = values.double().unflatten(0, (40, -1)).mean(1)
        assert_within_error(stretches + own_error, expected, resolves=resolves)

    assert_matches(white := (draws - mean) / std, 0, spread=1, resolves=0.7)
    # An sd that is 60% too large puts 0.2 more of the draws outside.
    assert_matches((draws < low) | (draws > high), 0.1, spread=0.3, resolves=0.2)
    if length > 1:  # In a short run, one visit to τ's long tail swamps the squares.
        assert_matches(white**2, 1, spread=2, resolves=1.5)
