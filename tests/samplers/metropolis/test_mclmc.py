"""MCLMC's step against its equations and blackjax, and its draws against known answers."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from torch import nn

import torch_bayes as tb
from support import assert_within_error
from targets import assert_mean, chain, closure_of, gaussian, start
from torch_bayes.kernels import isokinetic

LENGTHS = [1, pytest.param(10, marks=pytest.mark.slow)]


def quartic(theta):
    scales = torch.arange(1.0, len(theta) + 1).to(theta)
    return (scales * theta**4).sum() / 4, scales * theta**3


def undisturbed(steps, lr, size=5, **settings):
    """The first velocity, and each step's position and energy error, with next to no stirring."""
    theta, sampler = start(tb.MCLMC, size, lr=lr, warmup=0, decoherence=1e30, **settings)
    sampler.state[theta]["momentum"] = first = nn.functional.normalize(
        theta.detach().cumsum(0) - 1, dim=0
    )
    path = []
    for _ in range(steps):
        sampler.step(closure_of(theta, quartic))
        path.append((theta.detach().clone(), sampler.last_transition.energy_error))
    return first, path


@given(st.floats(0, 8), st.floats(-0.999, 1))
def test_a_kick_solves_its_equation(reach, cosine):
    """With e the first axis: du/dδ = e − (u·e)·u, and dK/dδ = (d − 1)·u·e."""
    start = [cosine, math.sqrt(1 - cosine**2), 0.0]
    found = solve_ivp(
        lambda _, y: [1 - y[0] ** 2, -y[0] * y[1], y[0]], (0, reach), start, rtol=1e-11, atol=1e-12
    )
    along, kept, change = isokinetic.turn(reach, cosine)
    assert [along + kept * start[0], kept * start[1], change] == pytest.approx(
        found.y[:, -1], abs=1e-7
    )


def test_a_steps_energy_error_is_of_third_order():
    errors = [undisturbed(1, lr, temperature=0.3)[1][0][1] for lr in (0.01, 0.005)]
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.05)


@pytest.mark.slow
def test_steps_are_those_of_blackjax():
    integrators = pytest.importorskip("blackjax.mcmc.integrators")
    import jax

    jax.config.update("jax_enable_x64", True)
    first, path = undisturbed(20, 0.4, temperature=0.5)

    def log_density(theta):
        return -(jax.numpy.arange(1, 6) * theta**4).sum() / 4 / 0.5

    step = integrators.isokinetic_mclachlan(log_density)
    state = integrators.new_integrator_state(log_density, jax.numpy.full(5, 0.5), first.numpy())
    for position, error in path:
        before, (state, kinetic) = state, step(state, 0.4)
        assert position.tolist() == pytest.approx(state.position.tolist(), abs=1e-9)
        assert error == pytest.approx(kinetic - state.logdensity + before.logdensity, abs=1e-9)


def regression(x, y, likelihood, length, precision=1e-9, **settings):
    """The draws of a linear model's weights, which the fused gradient makes cheap."""
    steps, every = (1500, 1) if settings.get("adjusted") else (8000, 10)
    sampler = functools.partial(tb.MCLMC, lr=0.1, num_data=len(x), prior_precision=precision)
    samples = tb.sample(
        nn.Linear(x.shape[1], 1, bias=False),
        likelihood,
        (x, y),
        sampler=functools.partial(sampler, **settings),
        steps=1000 + length * steps,
        every=every,
    )
    return samples.stack()["weight"][0, :, 0].double()


DESIGNS = {
    "two": torch.eye(2),
    "correlated": torch.tensor([[3.0, -2.9], [0.0, 1.0]]) * torch.tensor([100, 0.1]),
    "badly scaled": torch.logspace(-2, 2, 100).diag(),
}


@pytest.mark.chaotic
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(
    ("design", "adjusted"), [*((name, False) for name in DESIGNS), ("correlated", True)]
)
def test_a_gaussian_when_cold(design, adjusted, length):
    x = DESIGNS[design]
    settings = {"temperature": 0.25, "adjusted": adjusted}
    white = 2 * regression(x, 3 * torch.ones(len(x)), tb.Gaussian(1.0), length, **settings)
    white = (white @ x.double().T - 6)[:, :: max(1, len(x) // 4)]
    assert_mean(white, 0)
    products = white.unsqueeze(1) * white.unsqueeze(2)
    assert_mean(products, torch.eye(white.shape[1]), resolves=(0.8 + 0.7 * adjusted) / length**0.5)


@pytest.mark.chaotic
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("adjusted", [False, True])
def test_a_skewed_target(adjusted, length):
    """Under a flat prior, a rate with a count of 2 is Gamma(2, 1)."""
    draws = regression(torch.eye(3), torch.full((3,), 2.0), tb.Poisson(), length, adjusted=adjusted)
    assert_mean(draws.exp().mean(1), 2, resolves=0.6 / length**0.5)
    assert_mean(draws.mean(1), torch.tensor(2.0).digamma())


@pytest.mark.chaotic
def test_a_step_so_long_that_only_the_test_keeps_it_right():
    def variances(**settings):
        settings |= {"lr": 16.0, "warmup": 0, "decoherence": 1.5}
        return regression(torch.eye(30), torch.zeros(30), tb.Gaussian(1.0), 1, **settings) ** 2

    assert abs(variances().mean() - 1) > 0.2
    assert_mean(variances(adjusted=True)[400:].mean(1), 1, resolves=0.4)


@pytest.mark.chaotic
@pytest.mark.filterwarnings("ignore:.*left the support")
def test_the_edges_of_a_support_get_their_share():
    """Uniform on a square. Drawing a new velocity at an edge gives a mean square of 0.36."""

    def box(theta):
        return (0.0 if theta.abs().max() < 1 else math.inf), torch.zeros_like(theta)

    theta, sampler = start(tb.MCLMC, 2, lr=0.9, warmup=0, decoherence=2.0)
    draws = chain(sampler, theta, closure_of(theta, box), 3000, unchanged=True)
    assert_mean(draws.square().mean(1), 1 / 3, resolves=0.08)
    sampler.param_groups[0] |= {"lr": 9.0, "decoherence": 1e30}
    before = sampler.state[theta]["momentum"]
    sampler.step(closure_of(theta, box))
    torch.testing.assert_close([theta, sampler.state[theta]["momentum"]], [draws[-1], -before])


@pytest.mark.chaotic
@pytest.mark.parametrize("lr", [1e-5, 1e3])
def test_the_warm_up_finds_the_step_the_scales_and_the_length_from_far_out(lr):
    deviations = torch.logspace(-2, 1, 40).double()
    theta, sampler = start(tb.MCLMC, 40, at=0.0, lr=lr, warmup=400, energy_variance=1e-3)
    closure, errors = closure_of(theta, gaussian(deviations.square().diag())), []
    chain(sampler, theta, closure, 0, unchanged=True)
    for _ in range(150):
        sampler.step(closure, unchanged=True)
        errors.append(sampler.last_transition.energy_error)
    assert 0.25 < torch.tensor(errors).square().mean() / 40 / 1e-3 < 4
    torch.testing.assert_close(sampler.state[theta]["inverse_mass"], deviations**2)
    assert 0.7 < sampler.decoherence * sampler.param_groups[0]["lr"] / math.sqrt(40) < 3


@pytest.mark.chaotic
def test_it_comes_in_from_hundreds_of_deviations_away_on_unscaled_columns():
    x = torch.randn(200, 4) * torch.tensor([1, 100, 0.01, 1])
    y, precision = x @ torch.tensor([1, 0.7, 1, 0]), (x.T @ x + torch.eye(4)).double()
    draws = regression(x, y, tb.Gaussian(1.0), 1, precision=1.0)
    white = (draws - torch.linalg.solve(precision, (x.T @ y).double())) @ torch.linalg.cholesky(
        precision
    )
    assert_mean(white.square(), 1, resolves=1)


def test_a_loss_that_float32_holds_coarsely_does_not_shrink_the_step_to_nothing():
    theta, sampler = start(tb.MCLMC, 2, warmup=200)
    theta.data = theta.data.float()
    chain(sampler, theta, closure_of(theta, lambda t: (3e5 + t @ t / 2, t)), 0, unchanged=True)
    assert sampler.param_groups[0]["lr"] > 0.3


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda t: (0.0, 0 * t), "the step was still growing"),
        (lambda t: (50 * (t @ t).log(), 100 * t / (t @ t)), "the energy still fell"),
    ],
)
def test_a_warm_up_that_does_not_settle_says_so(target, message):
    theta, sampler = start(tb.MCLMC, 3, warmup=100)
    with pytest.warns(UserWarning, match=f"warm-up of 100 steps has not settled: {message}"):
        chain(sampler, theta, closure_of(theta, target), 0, unchanged=True)


def test_one_number_alone_and_a_start_that_is_not_finite_are_refused():
    theta, sampler = start(tb.MCLMC, 1)
    with pytest.raises(ValueError, match=r"only one\. Use tb\.NUTS"):
        sampler.step(closure_of(theta, quartic))
    assert (theta.item(), sampler.steps_taken) == (0.5, 0)
    theta, sampler = start(tb.MCLMC, 2)
    with pytest.raises(ValueError, match="starting parameters is NaN or infinite"):
        sampler.step(closure_of(theta, lambda t: (math.inf, t)))


@pytest.mark.parametrize(
    "setting",
    [{"adjusted": "yes"}, {"energy_variance": 0}, {"decoherence": -1.0}, {"mass": "full"}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        start(tb.MCLMC, 2, **setting)


@pytest.mark.chaotic
def test_diagnose_calls_a_right_run_good():
    x, model = torch.randn(30, 3), nn.Linear(3, 1)
    data, sampler = (
        (x, x.sum(1) + torch.randn(30)),
        functools.partial(tb.MCLMC, lr=0.1, num_data=30),
    )
    sampler = functools.partial(sampler, prior_precision=1.0, warmup=300)
    options = {"steps": 1500, "every": 8, "chains": 3, "init": "prior"}
    samples = tb.sample(model, tb.Gaussian(1.0), data, sampler=sampler, **options)
    assert tb.diagnose(samples, data, sampler=sampler).status == "good"


@pytest.mark.slow
@pytest.mark.chaotic
def test_a_networks_predictions_are_those_of_long_nuts_runs():
    generator = torch.Generator().manual_seed(0)
    x, new = torch.randn(80, 2, generator=generator), 1.5 * torch.randn(6, 2, generator=generator)
    y = (x[:, 0] * x[:, 1]).sin() + 0.3 * torch.randn(80, generator=generator)
    model = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 1))

    def moments(kind, warmup, draws, every):
        samples = tb.sample(
            model,
            tb.Gaussian(torch.distributions.HalfNormal(1.0)),
            (x, y),
            sampler=lambda params: kind(
                params, 0.01, num_data=80, prior_precision=1.0, warmup=warmup
            ),
            steps=warmup + draws * every,
            every=every,
            chains=16,
            init="reset",
        )
        outputs = samples.outputs(new).view(16, draws, 6)
        return torch.cat([outputs.mean(1), outputs.std(1)], 1)

    difference = moments(tb.MCLMC, 3000, 800, 50) - moments(tb.NUTS, 300, 800, 1)
    assert_within_error(difference, 0, resolves=0.2)
