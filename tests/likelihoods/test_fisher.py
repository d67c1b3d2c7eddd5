"""Fisher matrices against quadrature, and the errors where there is none."""

import numpy as np
import pytest
import torch
from torch import distributions as d
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from families import CASES, correlated
from torch_bayes.likelihoods.fisher import hessian_of

NODES, WEIGHTS = map(torch.tensor, np.polynomial.legendre.leggauss(400))
# Targets and their weights, on grids that share nothing with the library's.
GRIDS = {
    "counts": (torch.arange(3000.0).double(), torch.ones(3000)),
    "real": (
        (NODES * torch.pi / 2).tan(),
        WEIGHTS * torch.pi / 2 / (NODES * torch.pi / 2).cos() ** 2,
    ),
    "unit": ((NODES + 1) / 2, WEIGHTS / 2),
    "classes": (torch.arange(4), torch.ones(4)),
}


def whole(likelihood, output, target):
    hessian, size = hessian_of(likelihood, output, target), output.shape[-1]
    root = hessian.root_times(torch.eye(size).double()[:, None, None].expand(-1, 1, 1, -1))[:, 0, 0]
    return root.T @ root


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("NegativeBinomial", "counts"),
        ("StudentT with a scale", "real"),
        ("Beta", "unit"),
        ("ordinal", "classes"),
    ],
)
def test_the_mean_square_of_the_score(name, grid):
    case, (y, weights) = CASES[name], GRIDS[grid]
    output = torch.randn(1, case.width, dtype=torch.float64)
    outputs, shape = output.repeat(len(y), 1).requires_grad_(), case.draw(output).shape[1:]
    log_probs = case.log_probs(outputs, y.view(-1, *shape))
    [scores] = torch.autograd.grad(log_probs.sum(), outputs)
    expected = (scores.T * log_probs.detach().exp() * weights) @ scores
    assert_close(whole(case.make(), output, case.draw(output)), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", ["Poisson", "StudentT"])
def test_closed_forms_equal_the_quadrature_of_their_distributions(name):
    output, own = torch.randn(1, CASES[name].width, dtype=torch.float64), CASES[name].make()
    y = CASES[name].draw(output)
    assert_close(
        whole(own, output, y),
        whole(tb.FromDistribution(own.distribution), output, y),
        rtol=1e-4,
        atol=1e-7,
    )


def test_a_kink_and_a_joint_density():
    output, y = torch.tensor([[0.3, -1.0, 0.5]]).double(), torch.zeros(1, 2)
    found = whole(CASES["Laplace"].make(), output[:, :1], y[:, :1])
    assert found.item() == pytest.approx(1 / 0.5**2, rel=1e-4)
    expected = torch.block_diag(correlated(output).precision_matrix[0], torch.ones(1, 1))
    assert_close(whole(tb.FromDistribution(correlated), output, y), expected)


class Widened(tb.Poisson):
    def distribution(self, output):
        return super().distribution(2 * output)


class WithCurvature(tb.Likelihood):
    def __init__(self, as_matrices):
        super().__init__()
        self.as_matrices = as_matrices

    def loss(self, output, target):
        return tb.Poisson().loss(2 * output, target)

    def curvature(self, output, target):
        diagonal = 4 * (2 * output).exp()
        return diagonal.diag_embed() if self.as_matrices else diagonal


@pytest.mark.parametrize("likelihood", [Widened(), WithCurvature(False), WithCurvature(True)])
def test_a_subclass_never_inherits_the_wrong_formula(likelihood):
    model, x, y = nn.Linear(1, 2).double(), torch.randn(9, 1).double(), torch.ones(9, 2)
    expected = tb.Laplace(model, tb.Poisson(), structure="full", forward=lambda m, x: 2 * m(x))
    found = tb.Laplace(model, likelihood, structure="full").fit((x, y))
    assert found.log_evidence() == pytest.approx(expected.fit((x, y)).log_evidence(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (lambda f: d.Uniform(f - 9, f + 9), "no Fisher matrix"),
        (lambda f: d.Multinomial(1, logits=f), "no KL divergence"),
    ],
)
def test_where_there_is_none_it_says_why(family, message):
    likelihood = tb.FromDistribution(family)
    with pytest.raises(ValueError, match=message):
        tb.Laplace(nn.Linear(1, 2), likelihood).fit((torch.randn(2, 1), torch.eye(2)))
