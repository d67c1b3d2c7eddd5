"""Cyclical steps."""

import math

import pytest
import torch
from torch import nn

import torch_bayes as tb
from support import assert_same_bits, fixed_data, flat, mlp, sgld, through_torch_save, train

MODES = torch.cartesian_prod(*[torch.tensor([-4.0, -2.0, 0.0, 2.0, 4.0])] * 2)
VARIANCE = 0.03


def modes_found(lr, period=None):
    """By each of 20 chains, on Zhang and others' grid of 25 Gaussians, with their sd's spread."""
    theta, draws = nn.Parameter(torch.randn(20, 2)), []
    sampler = tb.SGLD([theta], lr, num_data=1, weight_decay=0, seed=0)
    cycles = period and tb.CyclicalSteps(sampler, period, exploration=0.25)
    for step in range(6000):
        gaps = theta.detach().unsqueeze(1) - MODES
        shares = (-gaps.square().sum(2, keepdim=True) / (2 * VARIANCE)).softmax(1)
        theta.grad = (shares * gaps).sum(1) / VARIANCE
        sampler.step()
        if step % 200 >= 150:
            draws.append(theta.detach().clone())
        if cycles:
            cycles.step()
    distances, nearest = torch.cdist(torch.stack(draws, 1), MODES).min(2)
    return torch.tensor([len(own.unique()) for own in nearest]).double(), distances


@pytest.mark.chaotic
def test_cycles_find_the_modes_that_plain_sgld_misses():
    plain, cyclical = modes_found(0.005), modes_found(0.09, 200)
    assert plain[0].max() <= 2
    assert cyclical[0].min() >= 10
    # Both stay in the modes: a large constant step would find them all by scattering its draws.
    for _, distances in (plain, cyclical):
        assert 0.85 < distances.square().mean() / (2 * VARIANCE) < 1.25


def test_exploring_is_sgd_and_only_the_rest_is_collected():
    model, twin = mlp(), mlp()
    sampler, sgd = sgld(model), torch.optim.SGD(twin.parameters(), 0.05, weight_decay=0.05)
    cycles, samples = tb.CyclicalSteps(sampler, 5, exploration=0.6), tb.Samples(model)
    with samples.collect(sampler):
        train(model, sampler, 3, cycles)
        train(twin, sgd, 3, torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 5))
        torch.testing.assert_close(flat(model), flat(twin))
        train(model, sampler, 7, cycles)
    assert samples.steps == [4, 5, 9, 10]
    rates = [0.025 * (1 + math.cos(math.pi * step / 5)) for step in (3, 4)]
    assert samples.weights.tolist() == pytest.approx(2 * rates)


@pytest.mark.parametrize("gibbs", [False, True])
def test_tb_sample_takes_the_same_draws_as_a_loop(gibbs):
    model, (x, y) = mlp().double(), fixed_data()

    def build(params):
        return tb.SGHMC(params, 0.02, num_data=20, prior_precision=1.0, seed=1)

    options = {"sampler": build, "scheduler": lambda own: tb.CyclicalSteps(own, 6), "steps": 12}
    options |= {"gibbs": True, "gibbs_every": 1} if gibbs else {}
    batched = tb.sample(model, tb.Categorical(), (x.double(), y), **options)
    sampler, samples = build(model.parameters()), tb.Samples(model)
    cycles, hierarchy = tb.CyclicalSteps(sampler, 6), gibbs and tb.Gibbs(sampler)
    with samples.collect(sampler):
        for _ in range(12):
            train(model, sampler, 1, cycles)
            if hierarchy:
                hierarchy.step()
    assert batched.steps == samples.steps == [4, 5, 6, 10, 11, 12]
    torch.testing.assert_close(batched.stack(), samples.stack())
    assert sampler.param_groups[0].get("gibbs_steps") == (6 if gibbs else None)


@pytest.mark.parametrize("steps", [2, 4])
def test_a_checkpoint_resumes_in_either_part(steps):
    model, twin = mlp(), mlp()
    cycles = tb.CyclicalSteps(sampler := sgld(model), 6)
    train(model, sampler, steps, cycles)
    saved = through_torch_save([each.state_dict() for each in (model, sampler, cycles)])
    resumed = tb.CyclicalSteps(sgld(twin), 6)
    for each, state in zip((twin, resumed.optimizer, resumed), saved, strict=True):
        each.load_state_dict(state)
    train(model, sampler, 5, cycles)
    train(twin, resumed.optimizer, 5, resumed)
    assert_same_bits(flat(twin), flat(model))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="SGD cannot explore"):
        tb.CyclicalSteps(torch.optim.SGD(mlp().parameters()), 10)
    with pytest.raises(ValueError, match="leaves none of a cycle's 10 steps"):
        tb.CyclicalSteps(sgld(mlp()), 10, exploration=0.95)
    with pytest.raises(ValueError, match="period must be"):
        tb.CyclicalSteps(sgld(mlp()), 1)


@pytest.mark.chaotic
def test_thermostats_that_rest_while_exploring_drive_no_weight():
    theta = nn.Parameter(torch.randn(10_000))
    sampler, theta.grad = tb.SGNHT([theta], 0.05, num_data=1, weight_decay=1), torch.zeros(10_000)
    cycles = tb.CyclicalSteps(sampler, 1000)
    for _ in range(2800):
        sampler.step()
        cycles.step()
    assert theta.abs().max() < 6


def test_a_gibbs_step_follows_the_last_step_and_not_the_next():
    cycles = tb.CyclicalSteps(sampler := sgld(model := mlp()), 4)
    gibbs, counts = tb.Gibbs(sampler), []
    for _ in range(5):
        train(model, sampler, 1, cycles)
        gibbs.step()
        counts.append(sampler.param_groups[0]["gibbs_steps"])
    assert counts == [0, 0, 1, 2, 2]
