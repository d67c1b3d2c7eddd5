"""``integrator=``. Reversibility, volume and order are in test_parts.py."""

import json
import math

import pytest
import torch
from torch import nn

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, through_torch_save
from targets import closure_of, gaussian, start


def yoshida(kick, drift, step):
    """Three leapfrog steps, the second of them backwards, which is of fourth order."""
    outer = step / (2 - 2 ** (1 / 3))
    for length in (outer, step - 2 * outer, outer):
        kick(length / 2), drift(length), kick(length / 2)


def drift_first(kick, drift, step):
    drift(step / 2), kick(step), drift(step / 2)


def energy_error(integrator, steps):
    """Over a fixed time, from a fixed state."""
    settings = {"num_leapfrog": steps, "jitter": 0, "warmup": 0, "integrator": integrator}
    theta, sampler = start(tb.HMC, lr=1 / steps, **settings)
    sampler.step(closure_of(theta, gaussian(1.0)))
    return abs(sampler.last_transition.energy_error)


def test_a_users_integrator_has_its_own_order():
    assert energy_error(yoshida, 20) / energy_error(yoshida, 40) == pytest.approx(16, rel=0.02)


def test_minimal_norm_beats_leapfrog_at_equal_cost():
    assert energy_error("minimal_norm", 10) < energy_error("leapfrog", 20) / 4


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (tb.HMC, {"integrator": "minimal_norm", "num_leapfrog": 2}),
        (tb.NUTS, {"integrator": "minimal_norm"}),
        (tb.HMC, {"integrator": drift_first, "num_leapfrog": 2}),
    ],
)
@pytest.mark.chaotic
def test_a_gaussians_moments(kind, settings):
    """Each element is a chain of its own, but for the shared decisions."""
    theta, sampler = start(kind, 100, at=0.0, lr=0.25, warmup=0, weight_decay=3.0, **settings)
    theta.data += 0.5 * torch.randn(100)  # Half a standard deviation from the mean, 0.25.
    closure, draws = closure_of(theta, lambda t: ((t - 1).square().sum() / 2, t - 1)), []
    for _ in range(400):
        sampler.step(closure)
        draws.append(2 * (theta.detach() - 0.25))
    white = torch.stack(draws[30:])
    assert_within_error(white.mean(0), 0.0, resolves=0.15)
    assert_within_error(white.square().mean(0), 1.0, resolves=0.25)


@pytest.mark.parametrize(("integrator", "each"), [("minimal_norm", 2), (yoshida, 3)])
def test_gradients_are_counted(integrator, each):
    theta, sampler = start(tb.HMC, warmup=0, num_leapfrog=4, integrator=integrator)
    sampler.step(closure := closure_of(theta, gaussian(1.0), calls := []))
    calls.clear()
    sampler.step(closure, unchanged=True)
    assert len(calls) == sampler.last_transition.evaluations == 4 * each
    assert sampler.evaluations_per_step == 4 * each


@pytest.mark.filterwarnings("ignore:.*cut short at max_depth")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(tb.HMC, {"num_leapfrog": 3, "integrator": yoshida}), (tb.NUTS, {"max_depth": 2})],
)
def test_batched_chains_are_the_plain_loops(kind, settings):
    settings = {"integrator": "minimal_norm", "warmup": 3, "seed": 0} | settings
    model, likelihood = nn.Linear(2, 1).double(), tb.Gaussian(1.0)
    x, y = torch.randn(10, 2).double(), torch.randn(10).double()

    def make(params, chain=0):
        return kind(params, 0.1, num_data=10, prior_precision=1.0, chain=chain, **settings)

    def closure():
        (loss := likelihood.loss(model(x), y)).backward()
        return loss

    batched = tb.sample(model, likelihood, (x, y), sampler=make, steps=7, chains=2)
    sampler = make(model.parameters(), chain=1)
    with (plain := tb.Samples(model)).collect(sampler):
        for _ in range(7):
            sampler.step(closure)
    torch.testing.assert_close(batched.stack()["weight"][1], plain.stack()["weight"][0])
    ours, plains = (
        [json.loads(draw["statistics"])["evaluations"] for draw in each.state_dict()["draws"][-4:]]
        for each in (batched, plain)
    )
    assert ours == plains


@pytest.mark.parametrize(("saved", "built"), [(yoshida, "leapfrog"), ("leapfrog", yoshida)])
def test_a_checkpoint_brings_its_integrator(saved, built):
    (theta, sampler), (twin, resumed) = (
        start(tb.HMC, warmup=0, num_leapfrog=2, integrator=each) for each in (saved, built)
    )
    resumed.load_state_dict(through_torch_save(sampler.state_dict()))
    sampler.step(closure_of(theta, gaussian(1.0)))
    resumed.step(closure_of(twin, gaussian(1.0)))
    assert sampler.last_transition == resumed.last_transition
    assert_same_bits(twin, theta)


@pytest.mark.parametrize(
    ("integrator", "message"),
    [
        ("euler", 'must be "leapfrog", "minimal_norm"'),
        (lambda kick, drift, step: (kick(step), drift(step)), "not reversible"),
        (lambda kick, drift, step: (kick(step), drift(step), kick(step)), "come to 2 and 1"),
        (lambda kick, drift, step: (kick(0.5), drift(1), kick(0.5)), "fixed shares"),
        ((0.5, math.nan, 0.5), "add up"),
    ],
)
def test_a_wrong_integrator_is_refused(integrator, message):
    with pytest.raises(ValueError, match=message):
        start(tb.NUTS, integrator=integrator)
