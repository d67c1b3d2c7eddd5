"""The limit against finite networks, which know nothing of its rules."""

import pytest
import scipy.stats
import torch
from torch import nn
from torch.distributions import Cauchy, Laplace, Normal, StudentT, Uniform
from torch.nn import functional

import torch_bayes as tb
from support import assert_within_error
from torch_bayes.recipes.papers.gold import hmc_samples
from torch_bayes.recipes.papers.gp_vs_network import Network, finite_log_evidence
from wide import Net, applying, stack

POINTS = torch.tensor([[1.0, 0.2], [0.7, 0.6], [-1.2, 0.5], [0.0, 0.0]])
WEIGHT_STD, BIAS_STD = 1.3, 0.4


def residual(function, width):
    inner = Net(function, a=nn.Linear(width, width), b=nn.Linear(width, width))
    return nn.Sequential(nn.Linear(2, width), inner, nn.Linear(width, 1))


def uncentred_sums(net, h):
    h = h.relu() + functional.softplus(net.a(h))
    return h - 0.5 * net.b(h).relu()


def convolutional(width, kind, shape, **options):
    body = nn.Sequential(
        nn.Unflatten(1, (1, *shape)),
        kind(1, width, 2, padding=1),
        nn.ReLU(),
        kind(width, width, **options),
        nn.ReLU(),
        nn.Flatten(),
    )
    features = body(torch.zeros(1, torch.Size(shape).numel())).shape[1]
    return nn.Sequential(*body, nn.Linear(features, 1))


UNITS = {
    "relu": nn.ReLU(),
    "leaky relu": nn.LeakyReLU(0.3),
    "erf": tb.Erf(),
    "step": tb.Step(),
    "identity": nn.Identity(),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
    "gelu": nn.GELU(),
    "hardtanh": nn.Hardtanh(),
    "fractional step": tb.FractionalStep(1.5),
    "two in a row": nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True)),
    "own input added": applying(lambda z: z + z.relu()),
}
DENSE = {name: lambda w, unit=unit: stack(unit, unit, width=w) for name, unit in UNITS.items()} | {
    "residual": lambda w: residual(lambda n, h: (h + n.b(n.a(h).relu())).relu(), w),
    "difference": lambda w: residual(lambda n, h: torch.sub(n.a(h), n.b(h), alpha=2).tanh(), w),
    "sums with means": lambda w: residual(uncentred_sums, w),
}
CONVOLUTIONS = {
    "stride": (nn.Conv2d, (3, 4), {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 1)}),
    "dilation": (nn.Conv1d, (6,), {"kernel_size": 3, "dilation": 2}),
    "same": (nn.Conv1d, (3,), {"kernel_size": 2, "padding": "same", "padding_mode": "reflect"}),
    "circular": (nn.Conv1d, (3,), {"kernel_size": 2, "padding": 2, "padding_mode": "circular"}),
    "3-D": (nn.Conv3d, (1, 2, 2), {"kernel_size": (2, 1, 2), "padding": "valid"}),
}


def errors(model, x, draws):
    """Each network's own covariance, with its last layer integrated out, less the kernel."""
    prior = tb.Prior.width_scaled(model, weight_std=WEIGHT_STD, bias_std=BIAS_STD)
    features = prior.functions(x, draws, seed=0, forward=lambda model, x: model[:-1](x)).double()
    own = BIAS_STD**2 + WEIGHT_STD**2 * features @ features.mT / features.shape[2]
    kernel = tb.InfiniteNetwork(prior).kernel(x)
    return ((own - kernel) / kernel.max()).round(decimals=12)  # A step's diagonal never varies.


def assert_converges(build, x, width):
    narrow, wide = errors(build(width // 16), x, 200), errors(build(width), x, 200)
    assert_within_error(wide, 0, resolves=0.2)
    assert wide.square().mean().sqrt() < narrow.square().mean().sqrt() / 2  # A quarter, in theory.


@pytest.mark.parametrize("name", DENSE)
def test_wide_networks_have_the_kernel_as_their_covariance(name):
    assert_converges(DENSE[name], POINTS, 256)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_so_do_convolutions_with_many_channels(name):
    kind, shape, options = CONVOLUTIONS[name]
    x = torch.randn(3, torch.Size(shape).numel())
    assert_converges(lambda width: convolutional(width, kind, shape, **options), x, 128)


def test_a_scale_for_each_input_and_a_skip_to_the_output():
    model = Net(
        lambda n, x: (n.deep(x) + n.skip(x)).squeeze(-1),
        deep=stack(nn.ReLU()),
        skip=nn.Linear(2, 1),
    )
    by_input = Normal(0, torch.tensor([2.0, 0.3]))
    prior = tb.Prior(model, {"deep.0.weight": by_input, "*": Normal(0, 0.5)})
    f = prior.functions(POINTS, 40_000, seed=0)  # With one hidden layer it holds at any width.
    kernel = tb.InfiniteNetwork(prior).kernel(POINTS)
    assert_within_error(f[:, :, None] * f[:, None], kernel, resolves=0.4)


def standardised_outputs(family, width):
    model = stack(nn.Tanh(), width=width)
    prior = tb.Prior.width_scaled(model, bias_std=0.1, family={"2": family})
    std = tb.InfiniteNetwork(tb.Prior.width_scaled(model, bias_std=0.1)).kernel(POINTS[:1]).sqrt()
    return prior, (prior.functions(POINTS[:1], 4000, seed=0) / std).flatten()


@pytest.mark.parametrize("family", [StudentT(5.0), Laplace(0, 7), Uniform(-3, 3)])
def test_any_finite_variance_gives_the_same_limit(family):
    prior, wide = standardised_outputs(family, 200)
    gaussian = tb.Prior.width_scaled(prior.model, bias_std=0.1)
    kernels = (tb.InfiniteNetwork(each).kernel(POINTS) for each in (prior, gaussian))
    torch.testing.assert_close(*kernels)
    assert scipy.stats.kstest(wide, "norm").pvalue > 1e-4
    assert scipy.stats.kstest(standardised_outputs(family, 1)[1], "norm").pvalue < 1e-4


def test_a_cauchy_prior_does_not():
    prior, wide = standardised_outputs(Cauchy(0, 1), 200)
    assert scipy.stats.kstest(wide / wide.abs().median() * 0.6745, "norm").pvalue < 1e-20
    with pytest.raises(ValueError, match=r"2.weight.*infinite variance.*does not apply"):
        tb.InfiniteNetwork(prior)


def small_problem():
    x = torch.tensor([[-1.0], [-0.6], [-0.1], [0.3], [0.9]])
    return x, torch.tensor([[1.0], [-0.8], [0.9], [-1.0], [0.7]]), tb.Gaussian(0.3)


def test_the_evidence_of_wide_networks_is_that_of_the_process():
    x, y, likelihood = small_problem()
    process = tb.InfiniteNetwork(Network(1).prior()).fit((x, y), likelihood)
    narrow, wide = (finite_log_evidence(Network(w), (x, y), 0.3, 2000) for w in (1, 1000))
    assert abs(wide[0] - process.log_evidence()) < 4.5 * wide[1] < 0.1
    assert narrow[0] < process.log_evidence() - 4.5 * narrow[1]


@pytest.mark.slow
@pytest.mark.chaotic
def test_hmc_on_finite_networks_approaches_the_process():
    (x, y, likelihood), new = small_problem(), torch.linspace(-1.5, 1.5, 7).unsqueeze(1)
    exact = tb.InfiniteNetwork(Network(1).prior()).fit((x, y), likelihood).predict(new)
    gaps = []
    for width in (1, 4, 500):
        outputs = hmc_samples(Network(width), likelihood, (x, y), 1.0, 2000, 30).outputs(new)
        gaps.append((outputs.mean(0) - exact.mean).square().mean().sqrt())
    assert gaps[0] > gaps[1] > 2 * gaps[2]
    runs = (outputs - exact.mean).unflatten(0, (20, -1))
    assert_within_error(runs.mean(1), 0, resolves=0.3)
    assert_within_error(runs.square().mean(1) / exact.epistemic_variance, 1, resolves=0.8)
