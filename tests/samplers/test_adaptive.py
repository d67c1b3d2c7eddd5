"""PSGLD and SGNHT. Each element is a chain of its own, so the last step's draws are independent."""

import math

import pytest
import torch
from torch import nn

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, mlp, train

FLAT = {"num_data": 1, "weight_decay": 0, "seed": 0}


def run(sampler_class, gradient, steps, lr, start, **settings):
    theta = nn.Parameter(start)
    sampler = sampler_class([theta], lr, **FLAT | settings)
    for _ in range(steps):
        theta.grad = gradient(theta.detach())
        sampler.step()
    return theta, sampler


def noisy(scale):
    """The gradient of N(0, 1) with noise. A pool of it is much quicker than fresh numbers."""
    pool = torch.randn(1 << 20)

    def gradient(theta):
        first = int(torch.randint(len(pool) - theta.numel(), ()))
        noise = pool[first : first + theta.numel()].view_as(theta)
        return theta + scale * (2 * int(torch.randint(2, ())) - 1) * noise

    return gradient


@pytest.mark.parametrize("fused", [None, False])
def test_a_preconditioner_of_4_quadruples_the_drift_and_doubles_the_noise(fused):
    def moved(sampler_class, temperature, **settings):
        gradient = 0.25 if temperature == 0 else 0.0
        theta = nn.Parameter(torch.zeros(50, dtype=torch.float64))
        sampler = sampler_class([theta], 0.1, **FLAT, temperature=0, fused=fused, **settings)
        theta.grad = torch.full_like(theta, 0.25)
        sampler.step()
        theta.detach().zero_()
        theta.grad.fill_(gradient)
        sampler.param_groups[0]["temperature"] = temperature
        sampler.step()
        return theta.detach()

    for temperature, factor in [(0, 4), (1, 2)]:
        found = moved(tb.PSGLD, temperature, warmup=1, eps=1e-12)
        torch.testing.assert_close(found, factor * moved(tb.SGLD, temperature))


def test_past_its_first_steps_psgld_at_temperature_0_is_rmsprop():
    model, twin = mlp().double(), mlp().double()
    settings = {"alpha": 0.75, "eps": 1e-3, "weight_decay": 0.1}
    sampler = tb.PSGLD(model.parameters(), 0.01, num_data=20, temperature=0, **settings)
    train(model, sampler, 4)
    twin.load_state_dict(model.state_dict())
    rmsprop = torch.optim.RMSprop(twin.parameters(), 0.01, **settings)
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        average = sampler.state[own]["square_average"].clone()
        rmsprop.state[other] = {"step": torch.tensor(4.0), "square_avg": average}
    train(model, sampler, 20)
    train(twin, rmsprop, 20)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=0)


def test_the_first_steps_give_a_plain_mean():
    gradients = iter([1.0, 2.0, 5.0, 100.0])
    gradient = lambda theta: torch.full_like(theta, next(gradients))  # noqa: E731
    theta, sampler = run(tb.PSGLD, gradient, 4, 0.1, torch.zeros(1), warmup=3)
    assert sampler.state[theta]["square_average"].item() == pytest.approx(10)


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_frozen_psgld_samples_scales_a_hundredfold_apart(temperature):
    std = torch.tensor([0.1, 1.0, 10.0])
    steps = iter(range(800))

    def gradient(theta):
        # Warm-up gradients in proportion to the precision give G near the variance.
        return (torch.randn_like(theta) if next(steps) < 20 else theta) / std**2

    settings = {"warmup": 20, "temperature": temperature, "eps": 1e-6}
    theta, _ = run(tb.PSGLD, gradient, 800, 0.01, torch.zeros(10_000, 3), **settings)
    assert_within_error(theta / std, 0)
    assert_within_error((theta / std) ** 2 / temperature, 1, resolves=0.15)


@pytest.mark.chaotic
def test_psgld_is_biased_until_it_freezes():
    def second_moments(warmup):
        settings = {"warmup": warmup, "alpha": 0.5, "eps": 0.3}
        return run(tb.PSGLD, torch.clone, 3000, 0.005, torch.randn(10_000), **settings)[0] ** 2

    assert second_moments(3000).mean() > 1.4
    assert_within_error(second_moments(500), 1, resolves=0.15)


def test_the_warm_up_is_never_collected():
    model, likelihood, data = mlp(), tb.Categorical(), (torch.randn(8, 3), torch.randint(2, (8,)))

    def psgld(params):
        return tb.PSGLD(params, 0.01, num_data=8, prior_precision=1.0, warmup=5)

    with (samples := tb.Samples(model)).collect(sampler := psgld(model.parameters()), every=2):
        train(model, sampler, 10)
    assert samples.steps == [6, 8, 10]
    assert tb.sample(model, likelihood, data, sampler=psgld, steps=10, every=2).steps == [6, 8, 10]
    with pytest.raises(ValueError, match=r"warmup=5.*raise it to 6"):
        tb.sample(model, likelihood, data, sampler=psgld, steps=5)


@pytest.mark.parametrize("temperature", [1.0, 0.25])
@pytest.mark.chaotic
def test_sgnht_holds_the_variance_under_noise_that_heats_sghmc(temperature):
    # Each column has noise of its own size: none, and enough for 2 and 10 times the temperature.
    lr, excess = 0.01, torch.tensor([0.0, 1.0, 9.0])
    gradient, start = noisy((excess * 2 * 0.1 * temperature / lr).sqrt()), torch.zeros(10_000, 3)
    heated, _ = run(tb.SGHMC, gradient, 300, lr, start.clone(), temperature=temperature)
    assert_within_error(heated**2 / temperature, 1 + excess)
    held, _ = run(tb.SGNHT, gradient, 3000, lr, start.clone(), temperature=temperature)
    assert_within_error(held**2 / temperature, 1, resolves=0.15)


@pytest.mark.chaotic
def test_sgnht_samples_a_skewed_target():
    # θ = log of a Gamma(3, 1) variable.
    theta, _ = run(tb.SGNHT, lambda t: t.exp() - 3, 1500, 0.002, torch.zeros(16_000))
    assert_within_error(theta.exp(), 3)
    assert_within_error((theta.exp() - 3) ** 2, 3, resolves=0.6)


def test_at_temperature_0_sgnht_is_sgd_with_momentum():
    model, twin = mlp().double(), mlp().double()
    train(model, tb.SGNHT(model.parameters(), 0.1, **FLAT, temperature=0), 20)
    train(twin, torch.optim.SGD(twin.parameters(), 0.1, 0.9), 20)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("sampler_class", [tb.PSGLD, tb.SGNHT])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.chaotic
def test_16_bit_weights_reach_the_target(sampler_class, dtype):
    start = torch.full((4000,), 1.5, dtype=dtype)
    settings = {"warmup": 1500, "eps": 0.1} if sampler_class is tb.PSGLD else {}
    theta, _ = run(sampler_class, lambda t: t - 1, 4000, 1e-3, start, num_data=10_000, **settings)
    assert_within_error(theta, 1)
    assert_within_error(((theta.double() - 1) / 0.01) ** 2, 1, resolves=0.25)


@pytest.mark.parametrize(
    "build",
    [
        lambda params, **own: tb.PSGLD(params, 0.01, warmup=3, bounds=(-0.6, 0.6), **own),
        lambda params, **own: tb.SGNHT(params, 0.01, bounds=(-0.6, 0.6), **own),
    ],
    ids=["PSGLD", "SGNHT"],
)
def test_batched_chains_move_as_single_ones_do(build):
    model, likelihood = mlp().double(), tb.Categorical()
    x, y = torch.randn(20, 3).double(), torch.randint(2, (20,))
    settings = {"num_data": 20, "prior_precision": 1.0, "seed": 4}
    options = {"steps": 30, "burn_in": 29, "chains": 2}
    samples = tb.sample(
        model, likelihood, (x, y), sampler=lambda params: build(params, **settings), **options
    )
    sampler = build(model.parameters(), chain=1, **settings)
    for _ in range(30):
        sampler.zero_grad()
        likelihood.loss(model(x), y).backward()
        sampler.step()
    torch.testing.assert_close(samples[1], model.state_dict())


def test_a_checkpoint_file_resumes_in_mid_warm_up(tmp_path):
    def build(model):
        return tb.PSGLD(model.parameters(), 0.01, **FLAT, warmup=8, bounds=(-1, math.inf))

    model, twin = mlp(), mlp(seed=1)
    train(model, sampler := build(model), 5)
    tb.save_checkpoint(sampler.state_dict(), tmp_path / "state")
    twin.load_state_dict(model.state_dict())
    (resumed := build(twin)).load_state_dict(tb.load_checkpoint(tmp_path / "state"))
    train(model, sampler, 6)
    train(twin, resumed, 6)
    assert_same_bits(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("sampler_class", "setting", "message"),
    [
        (tb.PSGLD, {"alpha": 1.0}, "alpha must be below 1"),
        (tb.PSGLD, {"eps": 0.0}, "eps must be"),
        (tb.PSGLD, {"warmup": -1}, "warmup must be"),
        (tb.SGNHT, {"momentum": 0.2}, "at least 0.5"),
    ],
)
def test_bad_settings_are_refused(sampler_class, setting, message):
    with pytest.raises(ValueError, match=message):
        sampler_class(mlp().parameters(), 0.1, **FLAT, **setting)
