"""Students against posteriors whose predictive is known."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.testing import assert_close

import torch_bayes as tb

GRID = torch.tensor([[-5.0], [-2.5], [0.0], [2.5], [5.0]])


def student_parts(outputs, steps, unit=nn.Tanh):
    layers = nn.Linear(1, 32), unit(), nn.Linear(32, 32), unit(), nn.Linear(32, outputs)
    student = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(student.parameters(), 0.001, fused=True)
    return student, optimizer, CosineAnnealingLR(optimizer, steps)


@pytest.mark.chaotic
@pytest.mark.slow
def test_the_student_learns_the_variance_that_grows_away_from_the_data():
    x = torch.linspace(-1, 1, 10).unsqueeze(1)
    y = 0.5 * x + 0.5 * torch.randn(10, 1)
    design, grid = (torch.cat([each, torch.ones_like(each)], 1) for each in (x, GRID))
    covariance = (design.T @ design / 0.25 + torch.eye(2)).inverse()
    mean = grid @ covariance @ design.T @ y / 0.25
    variance = 0.25 + (grid @ covariance * grid).sum(1, keepdim=True)
    assert variance[0] > 5 * variance[2]

    teacher, steps = nn.Linear(1, 1), 8000
    student, optimizer, scheduler = student_parts(2, steps, nn.ReLU)  # Tanh bends the mean's line.
    distiller = tb.Distiller(
        teacher,
        # Exact on a Gaussian, and at this step successive draws are nearly independent.
        tb.SGHMC(teacher.parameters(), 0.35, 0.0, num_data=10, prior_precision=1.0),
        student,
        optimizer,
        likelihood=tb.Gaussian(0.5),
        student_inputs=tb.UniformBox(-6, 6, count=64),
        burn_in=50,
        student_scheduler=scheduler,
    ).fit((x, y), steps=steps + 50)

    # As lr falls, the student in effect averages its last thousand draws or more.
    prediction, error = distiller.predict(GRID), 4.5 / 1000**0.5
    assert ((prediction.mean - mean).abs() < error * variance.sqrt()).all()
    assert_close(prediction.variance, variance, rtol=error * 2**0.5, atol=0)


@pytest.mark.chaotic
@pytest.mark.slow
def test_the_student_learns_a_logistic_posterior_found_by_quadrature():
    x, y = torch.tensor([[-1.0], [0.5], [1.0]]), torch.tensor([0, 1, 1])
    slopes = torch.linspace(-10, 10, 2001)
    signs = 2 * y.unsqueeze(1) - 1
    posterior = (nn.functional.logsigmoid(signs * x * slopes).sum(0) - slopes**2 / 2).softmax(0)
    curves = (GRID * slopes).sigmoid()
    expected = curves @ posterior
    spread = ((curves - expected.unsqueeze(1)) ** 2 @ posterior).sqrt().max().item()
    tolerance = 4.5 * spread / 1000**0.5
    assert (curves[:, posterior.argmax()] - expected).abs().max() > 2 * tolerance  # The mode fails.

    teacher, steps = nn.Linear(1, 1, bias=False), 8000
    student, optimizer, scheduler = student_parts(1, steps)
    distiller = tb.Distiller(
        teacher,
        tb.SGHMC(teacher.parameters(), 1.5, 0.0, num_data=3, prior_precision=1.0),
        student,
        optimizer,
        likelihood=tb.Bernoulli(),
        student_inputs=tb.UniformBox(-6, 6, count=64),
        student_scheduler=scheduler,
    ).fit((x, y), steps=steps)
    assert_close(distiller.predict(GRID).probs[:, 1], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("draws", [None, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("likelihood", "expected"),
    [
        (tb.Categorical(), {"probs": [0.75 * 0.5 + 0.25 * 0.8808, 0.75 * 0.5 + 0.25 * 0.1192]}),
        (tb.Gaussian(1.0), {"mean": [0.5, 0.0], "variance": [1.75, 1.0]}),
        (tb.HeteroscedasticGaussian(), {"mean": [0.5], "variance": [1.75]}),
    ],
)
def test_from_posterior_learns_the_weighted_average(likelihood, expected, draws):
    teacher, x, steps = nn.Linear(1, 2, bias=False), torch.ones(1, 1), 3000 if draws else 500
    samples = tb.Samples(teacher, likelihood)
    for output, weight in [(0.0, 3), (2.0, 1)]:
        teacher.weight.data = torch.tensor([[output], [0.0]])
        samples.add(weight=weight)
    student = nn.Linear(1, 4 if isinstance(likelihood, tb.Gaussian) else 2, bias=False)
    optimizer = torch.optim.SGD(student.parameters(), 1.0)
    decay = tb.PolynomialDecay(optimizer, 8.0, 1.0) if draws else None
    distiller = tb.Distiller.from_posterior(
        samples, student, optimizer, draws=draws, student_scheduler=decay
    ).fit(x, steps=steps)
    # Steps of 8/t average about the last quarter of the draws, none with an sd above 1.
    tolerance = 4.5 / (steps / 4) ** 0.5 if draws else 1e-4
    for name, values in expected.items():
        assert getattr(distiller.predict(x), name)[0].tolist() == pytest.approx(
            values, abs=tolerance
        )
