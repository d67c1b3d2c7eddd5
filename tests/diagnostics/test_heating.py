"""The threshold and the suggested lr, against dense matrices and against a chain's real heat."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, flat, mlp


class Ramp(nn.Module):
    def forward(self, z):
        return (z / 6 + 0.5).clamp(0, 1)


@pytest.mark.parametrize("unit", [nn.Tanh, nn.Hardsigmoid])  # The second has no second derivative.
def test_both_match_dense_float64_matrices(unit):
    model, likelihood = mlp().double(), tb.Categorical()
    model[1] = unit()
    x, y = torch.randn(60, 3).double() * torch.tensor([3, 1, 1]), torch.randint(2, (60,))
    names, shapes = zip(*((n, p.shape) for n, p in model.named_parameters()), strict=True)

    twin = nn.Sequential(model[0], nn.Tanh() if unit is nn.Tanh else Ramp(), model[2])

    def losses(theta):
        parts = theta.split([shape.numel() for shape in shapes])
        weights = {n: p.view(s) for n, p, s in zip(names, parts, shapes, strict=True)}
        output = torch.func.functional_call(twin, weights, x)
        return nn.functional.cross_entropy(output, y, reduction="none")

    scores = torch.autograd.functional.jacobian(losses, flat(model))
    noise = torch.linalg.eigvalsh(scores.T.cov(correction=0))[-1].item()
    hessian = torch.autograd.functional.hessian(lambda theta: losses(theta).mean(), flat(model))
    curvature = torch.linalg.eigvalsh(hessian)[-1].item() + 6 / 60

    for data in [(x, y), DataLoader(TensorDataset(x, y), 20)]:
        found = tb.sampling_threshold(model, likelihood, data, lr=0.1, batch_size=5)
        assert found == pytest.approx(0.1 * 60 * noise / 10, rel=1e-3)
    found = tb.suggest_lr(model, likelihood, (x, y), batch_size=5, prior_precision=6.0)
    assert found == pytest.approx(0.1 / (6 * noise + 1.1 * curvature / 2), rel=1e-2)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize(("batch_size", "tolerance"), [(2, 0.3), (20, 0.5)])
def test_the_suggested_lr_heats_a_chain_by_the_tolerance(momentum, batch_size, tolerance):
    # The mean of 100 points of variance 1. Each element of θ is a chain of its own.
    model, y = nn.Linear(1, 1, bias=False), torch.tensor([-1.0, 1.0] * 50)
    options = {"batch_size": batch_size, "momentum": momentum, "tolerance": tolerance}
    lr = tb.suggest_lr(model, tb.Gaussian(1.0), (torch.ones(100, 1), y), **options)
    theta, settings = nn.Parameter(torch.zeros(14_000)), {"num_data": 100, "weight_decay": 0}
    sampler = tb.SGHMC([theta], lr, **settings) if momentum else tb.SGLD([theta], lr, **settings)
    for _ in range(400):
        theta.grad = theta.detach() + torch.randn_like(theta) / batch_size**0.5
        sampler.step()
    assert_within_error(100 * theta**2, 1 + tolerance, resolves=0.2)


def test_a_loader_of_sorted_mappings_is_sampled_from_end_to_end():
    class Named(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    model = Named(1, 1, bias=False)
    y = torch.cat([torch.zeros(4000), 2 * torch.randn(4000)])
    rows = [{"x": torch.ones(1), "labels": label} for label in y]
    loader, before = DataLoader(rows, 40, generator=torch.Generator()), torch.get_rng_state()
    own = loader.generator.get_state()
    found = tb.sampling_threshold(model, tb.Gaussian(1.0), loader, lr=1, batch_size=4000)
    assert found == pytest.approx(2, rel=4.5 / 50**0.5)  # Each of 50 batches has 0 or 4.
    assert_same_bits([torch.get_rng_state(), loader.generator.get_state()], [before, own])


def test_the_model_and_the_generator_are_left_alone():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    data = torch.randn(30, 3), torch.randint(2, (30,))
    before = {n: t.clone() for n, t in model.state_dict().items()}, torch.get_rng_state()
    assert tb.suggest_lr(model, tb.Categorical(), data, batch_size=5) > 0
    assert_same_bits((model.state_dict(), torch.get_rng_state()), before)
    assert all(param.grad is None for param in model.parameters())


X, Y = torch.ones(4, 3), torch.zeros(4, dtype=torch.long)
MISTAKES = {
    "from one example": ((X[:1], Y[:1]), {}),
    "needs targets": (X, {}),
    "hold NaN": ((X * torch.nan, Y), {}),
    "an iterator": (iter([(X, Y)]), {}),
    "momentum must be below 1": ((X, Y), {"momentum": 1}),
    "tolerance must be": ((X, Y), {"tolerance": 0}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    data, options = MISTAKES[message]
    with pytest.raises(ValueError, match=message):
        tb.suggest_lr(mlp(), tb.Categorical(), data, **options)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y", "count"),
    [
        (tb.Gaussian(1.0), (7,), torch.ones(10, 7), 10),
        (tb.Gaussian(1.0), (7, 1), torch.ones(10, 7), 70),
        (tb.Gaussian(1.0), (7, 1), torch.ones(10, 7, 1), 70),
        (tb.Bernoulli(), (1,), torch.tensor([1.0, -100] * 5), 5),
        (tb.Bernoulli(), (2,), torch.tensor([[1, -100], [-100, -100]] * 5), 5),
        (tb.Categorical(), (3, 2), torch.tensor([[1, 0, -100]] * 10), 20),
    ],
)
def test_the_data_are_counted_as_the_loss_averages_them(likelihood, outputs, y, count):
    model = nn.Sequential(nn.Linear(2, torch.Size(outputs).numel()), nn.Unflatten(1, outputs))
    arguments = model, likelihood, (torch.randn(10, 2), y)
    found = tb.sampling_threshold(*arguments, lr=1, batch_size=2)
    assert found == tb.sampling_threshold(*arguments, lr=1, batch_size=2, num_data=count) > 0
    assert tb.sampling_threshold(*arguments, lr=1, batch_size=count) == 0


def test_one_large_curvature_is_found_among_many_equal_ones():
    x = torch.arange(1901) % 1900
    lr = tb.suggest_lr(nn.Embedding(1900, 1), tb.Gaussian(1.0), (x, torch.ones(1901)), momentum=0.5)
    assert lr == pytest.approx(1.5 * 1901 / 2, rel=1e-3)
