"""Small cases that can be worked by hand: x = 1, 2, 3 and y = 1, 2, 2, with α = β = 1."""

import math
import sys

import pytest
import torch
from torch import nn

import torch_bayes as tb
from architectures import Net
from dense import STRUCTURES
from support import run_python

X, Y = torch.tensor([[1.0], [2], [3]]).double(), torch.tensor([[1.0], [2], [2]]).double()
every_structure = pytest.mark.parametrize("structure", STRUCTURES)


def line(weight=11 / 15, bias=None, outputs=1):
    layer = nn.Linear(1, outputs, bias is not None).double()
    nn.init.constant_(layer.weight, weight)
    if bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def curvature(model, structure, likelihood=None, data=(X, Y)):
    """Of a model with one weight, from γ = λ/(λ + 1)."""
    laplace = tb.Laplace(model, likelihood or tb.Gaussian(1), structure=structure).fit(data)
    return (gamma := laplace.effective_parameters()) / (1 - gamma)


@every_structure
@pytest.mark.parametrize("y", [Y, Y.flatten()], ids=["column", "flat"])
def test_a_line_through_the_origin(structure, y):
    laplace = tb.Laplace(line(), tb.Gaussian(1), structure=structure).fit((X, y))
    assert laplace.effective_parameters() == pytest.approx(14 / 15)
    assert laplace.log_evidence() == pytest.approx(-4.577507, abs=1e-6)
    assert laplace.predict(X[:1] * 4).epistemic_variance.item() == pytest.approx(16 / 15)
    total, fit, occam = laplace.log_evidence(parts=True)
    assert occam == pytest.approx(-((11 / 15) ** 2 + math.log(15)) / 2)
    assert total == fit + occam == laplace.log_evidence()


@pytest.mark.parametrize("structure", ["full", "gram", "kron"])
@pytest.mark.parametrize(
    ("bias_prior", "precision"), [(1, [[15, 6], [6, 4]]), (2, [[15, 6], [6, 5]])]
)
def test_weight_and_bias_share_a_block(structure, bias_prior, precision):
    prior = {"weight": 1, "bias": bias_prior}
    laplace = tb.Laplace(
        line(7 / 12, 3 / 8), tb.Gaussian(1), structure=structure, prior_precision=prior
    )
    x = torch.tensor([[4.0], [0]]).double()
    covariance, features = (
        laplace.fit((X, Y)).predict(x, joint=True).covariance,
        torch.cat([x, x**0], 1),
    )
    torch.testing.assert_close(
        covariance, features @ x.new_tensor(precision).inverse() @ features.T
    )
    if bias_prior == 1:
        assert laplace.log_evidence() == pytest.approx(-4.700009, abs=1e-6)
        assert covariance[0, 0].item() == pytest.approx(31 / 24)


@every_structure
def test_retraining_each_round_reaches_the_fixed_point(structure):
    laplace = tb.Laplace(model := line(), tb.Gaussian(1), structure=structure)
    for _ in range(12):
        beta = laplace.likelihood.std.item() ** -2
        nn.init.constant_(model.weight, 11 * beta / (14 * beta + laplace.prior_precision))
        assert laplace.fit((X, Y)).optimize_hyperparameters(groups="all", tolerance=1e-9).converged
    assert_at_the_fixed_point(laplace, 1e-6)


@pytest.mark.parametrize("guess", [1e-3, 1e3])
def test_training_with_the_evidence_reaches_it_too(guess):
    laplace = tb.train_with_evidence(line(-5), tb.Gaussian(guess), (X, Y), groups="all")
    assert laplace.tuning.converged
    assert_at_the_fixed_point(laplace, 1e-5)


def assert_at_the_fixed_point(laplace, tolerance):
    found = [laplace.prior_precision, laplace.likelihood.std.item() ** -2]
    found += [laplace.effective_parameters(), laplace.log_evidence()]
    assert found == pytest.approx([1.654008, 5.6, 0.979339, -3.612416], rel=tolerance)


@every_structure
def test_each_output_has_its_own_noise(structure):
    laplace = tb.Laplace(line(outputs=2), tb.Gaussian([1, 2]), structure=structure)
    variances = laplace.fit((X, Y.expand(3, 2))).predict(X[:1]).epistemic_variance
    assert variances.reciprocal().flatten().tolist() == pytest.approx([15, 4.5])


@every_structure
def test_curvatures_of_one_weight(structure):
    assert curvature(line(0), structure, tb.Bernoulli(), (X, Y - 1)) == pytest.approx(3.5)

    norm = nn.BatchNorm1d(1, eps=1e-12).double().requires_grad_(False)
    norm.running_var.fill_(4)
    assert curvature(nn.Sequential(line(), norm), structure) == pytest.approx(3.5)

    for weight in (0, 11 / 15):  # At zero the outputs equal the layer's, but their slope does not.
        doubled = Net(lambda m, x: (h := m.a(x)) + h, a=line(weight))
        assert curvature(doubled, structure) == pytest.approx(56)

    twice = nn.Sequential(*[line(2)] * 2)
    assert curvature(twice, structure, data=(X[:1], Y[:1])) == pytest.approx(16)


@every_structure
def test_an_output_that_only_sometimes_is_the_last_layers(structure):
    """The probe sees the first batch, on which the ReLU changes nothing."""
    model, x = nn.Sequential(line(1), nn.ReLU(inplace=True)), torch.tensor([[-1.0], [1]]).double()
    assert curvature(model, structure, data=[(X**0, Y), (x, x)]) == pytest.approx(4)


PEAK = """
import re, torch, torch_bayes as tb, backpack
def peak():
    return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1000
def reset():
    open("/proc/self/clear_refs", "w").write("5")
    return peak()
"""


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads /proc")
@pytest.mark.slow
def test_wide_heads_need_little_memory():
    code = """
head, x = torch.nn.Linear(128, 3100), torch.randn(9, 128)
laplace = tb.Laplace(head, tb.Gaussian(1.0)).fit((x, torch.randn(9, 3100)))
before = reset()
found = laplace.predict(x[:1]).epistemic_variance
a = torch.cat([x, torch.ones(9, 1)], 1).double()
expected = a[0] @ torch.linalg.solve(a.T @ a + torch.eye(129), a[0])
assert found.shape == (1, 3100) and torch.allclose(found, expected.float(), rtol=1e-4)
print(peak() - before)

before, ones = reset(), torch.ones(1, 100)
wide = tb.Laplace(torch.nn.Linear(100, 10_000), tb.Gaussian(1.0), structure="diag")
assert wide.fit((ones, torch.zeros(1, 10_000))).effective_parameters() == 101 * 10_000 / 2
print(peak() - before)
"""
    assert max(map(float, run_python(PEAK + code).split())) < 100


def test_float32_does_not_mistake_rounding_for_knowledge():
    """The inputs lie in a plane, so across it the variance is the prior's, however many."""
    x = 100 * torch.randn(2000, 2).round() @ torch.tensor([[1.0, 1, 0], [0, 1, 1]])
    across = torch.tensor([[1.0, -1, 1]])
    for structure in ("full", "kron"):
        laplace = tb.Laplace(nn.Linear(3, 1, False), tb.Gaussian(0.1), structure=structure)
        variance = laplace.fit((x, x[:, 0])).predict(across).epistemic_variance
        assert variance.item() == pytest.approx(3, rel=1e-4)
