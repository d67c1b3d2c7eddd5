"""The kernel against integrals and closed forms, and where rounding could spoil it."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special
from torch import nn
from torch.nn import functional

import torch_bayes as tb
from support import assert_same_bits, needs_cuda
from torch_bayes.infinite import kernel
from wide import applying, doubles, limit, stack

KINKS = {
    nn.ReLU: [0],
    nn.LeakyReLU: [0],
    tb.Step: [0],
    tb.Erf: [0],
    nn.Tanh: [0],
    nn.Sigmoid: [0],
    nn.GELU: [0],
    nn.ELU: [0],
    nn.Hardtanh: [-1, 1],
    nn.Hardshrink: [-0.5, 0.5],
}


def exactly(actual, expected, tolerance=1e-13):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand_as(actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def unit_kernel(unit, x):
    """E[φ(z)·φ(z′)] where the covariance of z is x·xᵀ."""
    return limit(stack(unit, bias=False), weight_std={"0": math.sqrt(2)}).kernel(x)


def integral(unit, kinks, std, other_std, rho):
    """By SciPy's adaptive rule outside, and many pieces of Gauss and Legendre's inside."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(12))
    spread, kinks = math.sqrt(1 - rho**2), nodes.new_tensor(kinks)

    def outer(u):
        breaks = ((kinks / other_std - rho * u) / spread).clamp(-9, 9)
        edges = torch.cat([torch.linspace(-9, 9, 150).double(), breaks]).sort().values
        half = edges.diff()[:, None] / 2
        v = edges[:-1, None] + half * (nodes + 1)
        density = (-(u * u + v * v) / 2).exp() / (2 * math.pi)
        inner = (half * weights * density * unit(other_std * (rho * u + spread * v))).sum()
        return (inner * unit(nodes.new_tensor(std * u))).item()

    points = torch.cat([kinks / std, kinks / other_std / rho]).tolist()
    return integrate.quad(outer, -9, 9, points=points, epsabs=1e-9, limit=200)[0]


@pytest.mark.parametrize("kind", KINKS)
def test_each_rule_is_the_gaussian_integral(kind):
    for std, other_std, rho in [(0.7, 1.5, 0.4), (6, 4, 0.995), (2, 9, -0.9)]:
        x = [[std, 0], [other_std * rho, other_std * math.sqrt(1 - rho**2)]]
        found = unit_kernel(kind(), torch.tensor(x, dtype=torch.float64))
        error = found[0, 1] - integral(kind(), KINKS[kind], std, other_std, rho)
        assert error.abs() < 1e-6 * found.diagonal().prod().sqrt()


@pytest.mark.parametrize("unit", [nn.ReLU(), tb.Step(), tb.Erf(), nn.Tanh()])
@pytest.mark.parametrize("scale", [0.1, 3, 100])
def test_quadrature_agrees_with_the_closed_forms(unit, scale):
    x = scale * doubles(8, 2)
    hidden = nn.Sequential(applying(lambda z: z**1), unit)  # The reader no longer sees a Gaussian.
    exact = unit_kernel(unit, x)
    exactly(unit_kernel(hidden, x) / exact.max(), exact / exact.max(), 1e-6)


def test_the_fractional_step_has_the_hypergeometric_kernel():
    angles, p = torch.tensor([0, 1e-4, 0.01, 0.3, 2, 3.1], dtype=torch.float64), 0.2
    found = unit_kernel(tb.FractionalStep(1 + 2 * p), torch.stack([angles.cos(), angles.sin()], 1))
    series = special.hyp2f1((1 - p) / 2, (1 - p) / 2, 1.5, angles.cos().square().numpy())
    factor = 2 ** (p + 1) / math.pi * math.gamma(1 + p / 2) ** 2
    exactly(found[0], factor * angles.cos() * torch.from_numpy(series), 1e-7)


@pytest.mark.parametrize("kind", [nn.ReLU, tb.Step, nn.Tanh, nn.GELU])
def test_duplicates_are_exact_at_depth(kind):
    gp, x = limit(stack(*[kind()] * 8, inputs=300), weight_std=1.4), torch.randn(5, 300)
    found = gp.kernel(x, x.flip(0))
    exactly(found.flip(1).diagonal(), gp.kernel(x).diagonal())
    if kind is tb.Step:
        exactly(found.flip(1).diagonal(), 1 + 1.4**2)


@pytest.mark.parametrize("kind", [tb.Erf, nn.Tanh, nn.Sigmoid, nn.Hardtanh])
def test_duplicates_stay_together_in_a_chaotic_network(kind):
    x = doubles(6, 300)
    gp = limit(stack(*[kind()] * 20, inputs=300), weight_std=100.0, bias_std=0.1)
    found = gp.kernel(x)
    # At this depth the variance has forgotten the input, so zero gives it without any rounding.
    exactly(found.diagonal() / gp.kernel(0 * x[:1]), 1, 1e-12)


def test_the_diagonal_is_exact_through_more_layers_than_python_can_recurse():
    gp, x = limit(stack(*[nn.ReLU()] * 510, bias=False), weight_std=2**0.5), doubles(3, 2)
    exactly(gp.kernel(x).diagonal(), x.square().sum(1), 1e-11)


@pytest.mark.parametrize("kind", [*KINKS, nn.Softplus])
def test_zero_inputs_are_exact_and_have_finite_gradients(kind):
    std = torch.tensor(1.0, requires_grad=True)
    x = torch.tensor([[0.0, 0.0], [0.0, 0.0], [1.0, 2.0]], requires_grad=True)
    found = limit(stack(kind(), bias=False), weight_std=std).kernel(x)
    exactly(found[:2, :2], kind()(torch.zeros((), dtype=torch.float64)).square())
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(found.sum(), (std, x)))


@pytest.mark.parametrize("kind", [nn.LeakyReLU, tb.Step, tb.Erf, nn.Tanh, nn.ELU, nn.Hardshrink])
def test_gradients_in_the_scales(kind, monkeypatch):
    monkeypatch.setattr(kernel, "_PAIRS_WITH_GRADIENT", 9)
    model, x, weights = stack(kind()), doubles(3, 2)[[0, 1, 2, 0]], doubles(4, 4)
    x[1] = x[0] + 0.1

    def total(first, last, bias):
        gp = limit(model, weight_std={"0": first, "2": last}, bias_std=bias)
        return (weights * gp.kernel(x)).sum()

    scales = torch.tensor([1.7, 0.8, 0.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda s: total(*s), scales, eps=1e-5, rtol=1e-5)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 30), st.booleans())
def test_blocks_do_not_show(rows, columns, pairs, tracked):
    gp, x1, x2 = limit(stack(nn.ReLU(), tb.Step())), doubles(rows, 2), doubles(columns, 2)
    whole = gp.kernel(torch.cat([x1, x2]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_PAIRS", pairs)
        patch.setattr(kernel, "_PAIRS_WITH_GRADIENT", pairs)
        own, cross = gp.kernel(x1.requires_grad_(tracked)), gp.kernel(x1, x2)
    exactly(own, whole[:rows, :rows], 1e-11)
    exactly(cross, whole[:rows, rows:], 1e-11)
    assert_same_bits(own, own.T)
    assert torch.linalg.eigvalsh(whole).min() > -1e-12


def test_every_spelling_gives_one_kernel():
    x, swish = doubles(4, 2), applying(lambda z: z * torch.sigmoid(z))
    relus = [torch.relu, functional.relu, torch.relu_, lambda z: z.relu(), lambda z: z.clamp(min=0)]
    dropped = nn.Sequential(nn.Dropout(0.5), nn.ReLU(inplace=True), nn.ReLU())
    for spellings in ([nn.ReLU(), dropped, *map(applying, relus)], [nn.SiLU(), swish]):
        for one, other in itertools.pairwise(unit_kernel(unit, x) for unit in spellings):
            exactly(one, other, 1e-7)


def test_an_integral_that_cannot_be_trusted_is_reported():
    x = torch.tensor([[1.0, 0.0], [0.5, 0.5]], dtype=torch.float64)
    exactly(unit_kernel(applying(torch.sin), x)[0, 1], math.exp(-0.75) * math.sinh(0.5), 1e-8)
    with pytest.warns(UserWarning, match=r"quadrature for sin in layer '1'.*oscillates"):
        unit_kernel(applying(torch.sin), 100 * x)
    with pytest.warns(UserWarning, match="quadrature for sign"):  # Too far out to be found.
        unit_kernel(applying(lambda z: (z - 40).sign()), 50 * x)


def test_too_large_a_quadrature_is_refused(small_memory):
    with pytest.raises(MemoryError, match=r"quadrature for layer '1' \(GELU\) would take"):
        unit_kernel(nn.GELU(), doubles(20, 2))


def test_a_multiple_stays_gaussian_however_it_is_spelt():
    x, model = doubles(4, 2), stack(nn.ReLU())
    for function, factor in [
        (lambda z: z + z, 4),
        (lambda z: sum([z]), 1),
        (lambda z: 0 - z.double(), 1),
        (lambda z: torch.sub(z, z, alpha=4), 9),
    ]:
        found = limit(nn.Sequential(model, applying(function))).kernel(x)
        exactly(found, factor * limit(model).kernel(x))


def test_widths_are_those_of_weights_that_were_replaced():
    def network(channels, size):
        first, last = nn.Conv1d(1, channels, size), nn.Linear(channels * (6 - size), 1)
        return nn.Sequential(first, nn.ReLU(), nn.Conv1d(channels, channels, 1), nn.Flatten(), last)

    model, other, x = network(4, 2), network(9, 3), doubles(3, 1, 5)
    for index in (0, 2, 4):
        model[index].weight, model[index].bias = other[index].weight, other[index].bias
    exactly(limit(model).kernel(x), limit(other).kernel(x))


@needs_cuda
@pytest.mark.parametrize("kind", KINKS)
def test_cuda_gives_the_same_kernel(kind):
    model, x = stack(kind(), kind()), 3 * doubles(20, 2)
    expected, found = limit(model).kernel(x), limit(model.cuda()).kernel(x)
    assert found.is_cuda
    exactly(found.cpu(), expected, 1e-7)
