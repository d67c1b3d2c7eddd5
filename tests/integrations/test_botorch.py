import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb

ours = pytest.importorskip("torch_bayes.integrations.botorch", exc_type=ImportError)
botorch = pytest.importorskip("botorch")


@pytest.fixture
def linear():
    """Two outputs with the same inputs, and the exact posterior of either's weights."""
    x, model = torch.randn(6, 3).double(), nn.Linear(3, 2, bias=False).double()
    laplace = tb.Laplace(model, tb.Gaussian(0.5), structure="full", prior_precision=2.0)
    covariance = (x.T @ x / 0.25 + 2 * torch.eye(3)).inverse()
    return (
        ours.PosteriorModel(laplace.fit((x, x[:, :2])), output=1),
        model.weight[1].detach(),
        covariance,
    )


@pytest.mark.parametrize("shape", [(1,), (4, 1), (2, 4, 2)])
@pytest.mark.parametrize("with_noise", [False, True])
def test_it_has_the_posteriors_mean_and_covariance(linear, shape, with_noise):
    model, weights, covariance = linear
    x = torch.randn(*shape, 3).double()
    found = model.posterior(x, observation_noise=with_noise).distribution
    expected = x @ covariance @ x.mT + 0.25 * with_noise * torch.eye(shape[-1])
    assert_close(
        [found.mean, found.covariance_matrix], [x @ weights, expected], rtol=1e-5, atol=1e-9
    )


def test_an_acquisition_function_is_maximised(linear):
    model, weights, covariance = linear
    bounds = torch.tensor([[-1.0] * 3, [1.0] * 3]).double()
    best = botorch.optim.optimize_acqf(
        botorch.acquisition.UpperConfidenceBound(model, 1.0), bounds, 1, 4, 64
    )[1]
    corners = torch.cartesian_prod(*bounds.T)  # The bound is convex.
    bounds_there = corners @ weights + ((corners @ covariance) * corners).sum(1).sqrt()
    assert best.item() == pytest.approx(bounds_there.max().item(), rel=1e-4)


def test_draws_in_float32_serve_a_joint_acquisition_in_float64():
    samples = tb.Prior.width_scaled(nn.Linear(2, 1)).sample(30, tb.Gaussian(1.0))
    improvement = botorch.acquisition.qLogExpectedImprovement(
        ours.PosteriorModel(samples, dtype=torch.float32), 0.0
    )
    x = torch.randn(3, 2, 2, dtype=torch.float64)
    twice = torch.cat([x[:, :1], x[:, :1]], 1)
    assert_close(improvement(twice), improvement(x[:, :1]), rtol=0, atol=0.1)
    assert torch.autograd.grad(improvement(x.requires_grad_()).sum(), x)[0].abs().sum() > 0
    with pytest.raises(TypeError, match=r"takes a tb\.Posterior"):
        ours.PosteriorModel(samples.model)
