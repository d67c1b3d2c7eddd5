"""The integrator, the adaptation and the stopping rules, each alone."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from targets import closure_of
from torch_bayes.samplers.metropolis import adaptation, subsampled
from torch_bayes.samplers.metropolis.integrator import integrate, shares_of
from torch_bayes.samplers.metropolis.metric import Metric
from torch_bayes.samplers.metropolis.requests import answered
from torch_bayes.samplers.metropolis.target import Target

MASSES = {"diagonal": [0.5, 2.0], "dense": [[0.5, 0.3], [0.3, 2.0]]}
STATE = torch.tensor([0.3, -0.8, 1.1, 0.4]).double()


@pytest.fixture(params=["leapfrog", "minimal_norm"])
def shares(request):
    return shares_of(request.param)


@pytest.fixture(params=MASSES)
def flow(request, shares):
    """Maps (θ, u) to its end and the energy there, on a density that is not Gaussian."""
    theta = nn.Parameter(torch.zeros(2).double())
    closure = closure_of(
        theta, lambda t: (t.sum().cosh() + (t**4).sum(), t.sum().sinh() + 4 * t**3)
    )
    target = Target([theta], [torch.tensor([1.0, 3.0])], closure, num_data=2, temperature=1.0)
    metric = Metric.of(
        torch.tensor(MASSES[request.param]).double(), torch.tensor([1, 0.5]).double()
    )

    def run(state, step, count):
        point, momentum = target.evaluate(state[:2]), state[2:]
        if count:
            point, momentum = integrate(target, metric, point, momentum, step, count, shares)
        return torch.cat([point.position, momentum]), target.energy(point, momentum)

    return run


def test_an_integrator_is_reversible(flow):
    flip, (end, _) = torch.tensor([1, 1, -1, -1]), flow(STATE, 0.1, 20)
    assert (end - STATE).norm() > 0.5
    torch.testing.assert_close(flip * flow(flip * end, 0.1, 20)[0], STATE, rtol=0, atol=1e-12)


def test_an_integrator_keeps_volume(flow):
    nudges = 1e-6 * torch.eye(4).double()
    columns = [(flow(STATE + h, 0.2, 7)[0] - flow(STATE - h, 0.2, 7)[0]) / 2e-6 for h in nudges]
    assert torch.stack(columns).det().item() == pytest.approx(1, abs=1e-7)


def test_an_integrators_energy_error_is_of_second_order(flow):
    coarse, fine = (flow(STATE, 1 / count, count)[1] - flow(STATE, 0, 0)[1] for count in (100, 200))
    assert coarse / fine == pytest.approx(4, rel=0.01)


def test_the_windows_are_stans():
    assert adaptation.window_edges(1000) == (75, 100, 150, 250, 450, 950)
    assert adaptation.window_edges(100) == (15, 90)
    assert adaptation.window_edges(19) == ()


@given(st.floats(-8, 8), st.floats(0.3, 0.95))
def test_search_and_dual_averaging_find_the_step(log_scale, wanted):
    def acceptance(step):
        return math.exp(-((step / 10**log_scale) ** 2))

    def asked(step):
        yield from ()
        return acceptance(step)

    right = 10**log_scale * math.sqrt(-math.log(wanted))
    found = answered(adaptation.search_step(asked, 1.0, wanted))
    assert right / 2 <= found <= 2 * right
    averaging = adaptation.DualAveraging.starting_at(found)
    for _ in range(2000):
        averaging = averaging.after(acceptance(math.exp(averaging.log_step)), wanted)
    assert acceptance(math.exp(averaging.averaged)) == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("dense", [False, True])
def test_the_running_covariance(dense):
    positions, previous = 1e6 + torch.randn(500, 3).double(), torch.eye(3).double()
    expected = positions.T.cov()
    if not dense:
        previous, expected = previous.diagonal(), expected.diagonal()
    mean, spread = positions[0], 0 * previous
    for count, position in enumerate(positions, 1):
        mean, spread = adaptation.accumulate(count, mean, spread, position)
    found = adaptation.estimated_inverse_mass(500, spread, previous)
    torch.testing.assert_close(found, (500 * expected + 0.005 * previous) / 505)


def test_the_stopping_rules_values():
    assert subsampled.t_tail(0.2, 1.0, 100, 1000) == pytest.approx(0.0188, abs=5e-5)
    log = math.log(3 / (0.05 / 8))
    radius = 2 * math.sqrt(2 * log / 100) + 3 * 7 * log / 100
    assert subsampled.bernstein_radius(2, 100, look=2, tolerance=0.05, span=7) == pytest.approx(
        radius
    )


@given(st.integers(1, 300), st.integers(2, 40), st.booleans())
def test_looks_read_every_row_once(total, size, doubling):
    looks = list(subsampled._looks(total, size, doubling, np.random.default_rng(total)))
    assert sorted(torch.cat(looks).tolist()) == list(range(total))
    assert len(looks[0]) == min(size, total)
