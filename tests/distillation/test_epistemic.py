"""Students that split their uncertainty, against teachers whose split is known."""

import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.optim.lr_scheduler import LinearLR
from torch.testing import assert_close

import torch_bayes as tb
from support import fixed_data, mlp, sgld
from torch_bayes.distillation.meanings import student_likelihood

WEIGHTS = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
ONE = torch.ones(1, 1, dtype=torch.float64)
GRID = torch.tensor([[-5.0], [-2.5], [0.0], [2.5], [5.0]])
X, Y = fixed_data()


class Constant(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = nn.Parameter(output.clone())

    def forward(self, x):
        return self.output.expand(len(x), *self.output.shape)


def three_draws(likelihood, shape):
    outputs = torch.randn(3, *shape, dtype=torch.float64)
    samples = tb.Samples(model := Constant(outputs[0]), likelihood)
    for output, weight in zip(outputs, WEIGHTS.tolist(), strict=True):
        model.output.data = output
        samples.add(weight=weight)
    return outputs, samples


def average(values):
    return torch.tensordot(WEIGHTS, values, 1)


def ideal_student(likelihood, outputs):
    """The right output, and the uncertainty that it stands for, from the definitions alone."""
    if isinstance(likelihood, tb.Categorical | tb.Bernoulli):
        binary = isinstance(likelihood, tb.Bernoulli)
        probs = (torch.stack([0 * outputs, outputs], -1) if binary else outputs).softmax(-1)
        mean = average(probs)
        information = average((probs * (probs / mean).log()).sum(-1))
        share = information / torch.special.entr(mean).sum(-1)
        parts = (
            [mean[..., 1].logit(), share.logit()]
            if binary
            else [mean.log(), share.logit()[..., None]]
        )
        return torch.cat(parts, -1), "mutual_information", information.squeeze(-1)
    if isinstance(likelihood, tb.Gaussian):
        means, noise = outputs, likelihood.std**2
    else:
        means, log_noise = outputs.chunk(2, -1)
        noise = average(log_noise.exp())
    spread = average((means - average(means)) ** 2)
    output = torch.cat([average(means), (spread + noise).log(), (spread / noise).log()], -1)
    return output, "epistemic_variance", spread


def gradient(teacher, output, likelihood):
    output = output[None].clone().requires_grad_()
    return torch.autograd.grad(likelihood.cross_entropy(teacher, output), output)[0][0]


def distiller_of(posterior, student, lr=0.0, **options):
    optimizer = torch.optim.SGD(student.parameters(), lr)
    return tb.Distiller.from_posterior(posterior, student, optimizer, epistemic=True, **options)


CASES = pytest.mark.parametrize(
    ("likelihood", "shape"),
    [
        (tb.Categorical(), (3,)),
        (tb.Categorical(), (4, 2)),
        (tb.Bernoulli(), (1,)),
        (tb.Bernoulli(), (3,)),
        (tb.Bernoulli(), (4, 1)),
        (tb.Bernoulli(), (4, 2)),
        (tb.Gaussian([0.5, 2.0]), (2,)),
        (tb.HeteroscedasticGaussian(), (3, 4)),
    ],
    ids=str,
)


@CASES
def test_the_ideal_student_has_no_gradient_and_gives_the_exact_uncertainty(likelihood, shape):
    outputs, samples = three_draws(likelihood, shape)
    ideal, name, expected = ideal_student(likelihood, outputs)
    distiller = distiller_of(samples, student := Constant(ideal)).fit(ONE, steps=1)
    assert_close(student.output.grad, torch.zeros_like(ideal))
    assert_close(getattr(distiller.predict(ONE), name)[0], expected)


@CASES
def test_single_draws_give_the_whole_posteriors_gradient_on_average(likelihood, shape):
    outputs, samples = three_draws(likelihood, shape)
    output = torch.randn_like(ideal_student(likelihood, outputs)[0])
    own = student_likelihood(likelihood, epistemic=True)
    each = torch.stack([gradient(likelihood.predictive(o[None]), output, own) for o in outputs])
    whole = gradient(samples.predict(ONE), output, own)
    assert_close(average(each), whole)
    assert (whole != 0).all()


@CASES
def test_the_shares_do_not_bend_the_prediction(likelihood, shape):
    outputs, samples = three_draws(likelihood, shape)
    output, teacher = torch.randn_like(ideal_student(likelihood, outputs)[0]), samples.predict(ONE)
    own = student_likelihood(likelihood, epistemic=True)
    plain = gradient(teacher, own.split(output)[0], own.plain)
    assert_close(own.split(gradient(teacher, output, own))[0], plain)


@pytest.mark.slow
@pytest.mark.parametrize("draws", [1, 2])
@pytest.mark.chaotic
def test_the_mutual_information_of_three_draws_is_learnt_from_fewer(draws):
    outputs, samples = three_draws(tb.Categorical(), (3,))
    student, steps = Constant(torch.zeros(4).double()), 6000
    optimizer = torch.optim.SGD(student.parameters(), 2.0)
    decay = tb.PolynomialDecay(optimizer, 8.0, 1.0)
    options = {"epistemic": True, "draws": draws, "student_scheduler": decay}
    distiller = tb.Distiller.from_posterior(samples, student, optimizer, **options)
    learnt = distiller.fit(ONE, steps=steps).predict(ONE).mutual_information

    probs, expected = outputs.softmax(-1), ideal_student(tb.Categorical(), outputs)[2]
    divergences = (probs * (probs / average(probs)).log()).sum(-1)
    # Steps of 16/t average the last quarter of the draws or more, at these curvatures.
    tolerance = 4.5 * (average((divergences - expected) ** 2) / (steps / 4)).sqrt()
    assert abs(learnt - expected) < tolerance < expected / 3


def linear_problem():
    """Ten points, and the exact epistemic variance of Bayesian linear regression on the grid."""
    x = torch.linspace(-1, 1, 10).unsqueeze(1)
    design, grid = (torch.cat([each, torch.ones_like(each)], 1) for each in (x, GRID))
    covariance = (design.T @ design / 0.25 + torch.eye(2)).inverse()
    return (x, 0.5 * x + 0.5 * torch.randn(10, 1)), (grid @ covariance * grid).sum(1, keepdim=True)


class Table(nn.Module):
    """Its own outputs for each point of the grid, so that it can be exactly right."""

    def __init__(self, outputs):
        super().__init__()
        self.rows = nn.Parameter(torch.zeros(len(GRID), outputs))

    def forward(self, x):
        return self.rows[(x - GRID.T).abs().argmin(1)]


def taught_on_the_grid(posterior, outputs):
    student = Table(outputs)
    optimizer = torch.optim.Rprop(student.parameters(), 0.1)
    distiller = tb.Distiller.from_posterior(posterior, student, optimizer, epistemic=True)
    return distiller.fit(GRID, steps=60).predict(GRID)


def laplace(data, likelihood):
    return tb.Laplace(nn.Linear(1, 1), likelihood, structure="full").fit(data)


def process(data, likelihood):
    gp = tb.InfiniteNetwork(tb.Prior.width_scaled(nn.Linear(1, 1)))
    gp.fit(data, likelihood)
    return gp


@pytest.mark.parametrize("posterior", [laplace, process])
def test_gaussian_posteriors_teach_the_linear_models_variance(posterior):
    data, expected = linear_problem()
    prediction = taught_on_the_grid(posterior(data, tb.Gaussian(0.5)), 3)
    assert_close(prediction.epistemic_variance, expected, rtol=1e-3, atol=0)
    assert_close(prediction.variance, expected + 0.25, rtol=1e-3, atol=0)


@pytest.mark.parametrize("posterior", [laplace, process])
def test_gaussian_posteriors_teach_their_mutual_information(posterior):
    (x, y), _ = linear_problem()
    teacher = posterior((x, (y > 0).long()), tb.Bernoulli())
    expected = teacher.predict(GRID).mutual_information
    assert_close(taught_on_the_grid(teacher, 2).mutual_information, expected, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.chaotic
def test_a_running_chain_teaches_the_linear_models_variance():
    (data, expected), teacher, student, steps = linear_problem(), nn.Linear(1, 1), Table(3), 6000
    optimizer = torch.optim.Adam(student.parameters(), 0.01)
    distiller = tb.Distiller(
        teacher,
        # Exact on a Gaussian, and at this step successive draws are nearly independent.
        tb.SGHMC(teacher.parameters(), 0.35, 0.0, num_data=10, prior_precision=1.0),
        student,
        optimizer,
        likelihood=tb.Gaussian(0.5),
        epistemic=True,
        student_inputs=lambda _: GRID,
        burn_in=50,
        student_scheduler=LinearLR(optimizer, 1.0, 0.0, steps),
    ).fit(data, steps=steps + 50)
    # As lr falls, the student in effect averages its last thousand draws or more.
    error = 4.5 * (2 / 1000) ** 0.5
    assert_close(distiller.predict(GRID).epistemic_variance, expected, rtol=error, atol=0)


@pytest.mark.parametrize("std", [1e-2, 1.0, 1e2])
def test_a_small_epistemic_variance_is_corrected_as_firmly_as_a_large_one(std):
    likelihood = tb.Gaussian(100 * std)
    teacher = likelihood.predictive(std * ONE)
    # The student has the noise right, and twice the epistemic variance.
    output = torch.tensor([0.0, math.log(10_002 * std**2), math.log(2e-4)], dtype=torch.float64)
    slope = gradient(teacher, output, student_likelihood(likelihood, epistemic=True))[2]
    assert slope == pytest.approx(0.25, rel=1e-3)


def test_a_regression_is_one_gaussian_whose_outputs_read_as_documented():
    _, samples = three_draws(tb.Gaussian(1.0), (2,))
    student, x = nn.Linear(1, 6).double(), GRID.double().requires_grad_()
    distiller = distiller_of(samples, student).fit(ONE, steps=1)
    mean, log_variance, logit = student(x).detach().chunk(3, -1)
    y, normal = torch.randn_like(mean), stats.norm(mean, (log_variance / 2).exp())

    prediction = distiller.predict(x, batch_size=2, joint=True)
    assert_close(prediction.epistemic_variance, logit.sigmoid() * log_variance.exp())
    assert_close(prediction.log_prob(y).numpy(), normal.logpdf(y).sum(1))
    assert_close([end.numpy() for end in prediction.interval(0.9)], normal.interval(0.9))
    assert_close(distiller.student_likelihood.loss(student(x), y), -prediction.log_prob(y).mean())
    assert not prediction.epistemic_variance.requires_grad
    assert distiller.predict(x, differentiable=True).epistemic_variance.requires_grad
    with pytest.raises(AttributeError, match="a student treats each input alone"):
        prediction.sample_functions(2)


def test_a_class_that_both_rule_out_adds_nothing():
    own = student_likelihood(tb.Categorical(), epistemic=True)
    masked, short = (
        gradient(tb.Categorical().predictive(torch.tensor([teacher])), torch.tensor(output), own)
        for teacher, output in [
            ([-math.inf, 0.0, 1.0], [-math.inf, 1.0, 0.0, 0.5]),
            ([0.0, 1.0], [1.0, 0.0, 0.5]),
        ]
    )
    assert_close(masked, torch.cat([torch.zeros(1), short]))


@pytest.mark.parametrize(
    ("likelihood", "y", "outputs", "epistemic", "message"),
    [
        (tb.Categorical(), Y, 2, True, "C logits and then one epistemic share.* 3 outputs"),
        (tb.Bernoulli(), X[:, :2] > 0, 3, True, "K logits and then K epistemic .* 4 outputs"),
        (tb.Gaussian(1.0), X[:, :2], 4, True, "D epistemic shares.* 6 outputs"),
        (tb.Categorical(), Y, 3, False, "pass epistemic=True"),
        (tb.Gaussian(1.0), X[:, :2], 6, False, "pass epistemic=True"),
    ],
)
def test_the_wrong_outputs_show_before_the_burn_in(likelihood, y, outputs, epistemic, message):
    teacher, student = mlp(), mlp(outputs=outputs)
    options = {"likelihood": likelihood, "epistemic": epistemic, "burn_in": 1000}
    optimizer = torch.optim.SGD(student.parameters())
    with pytest.raises(ValueError, match=message):
        tb.Distiller(teacher, sgld(teacher), student, optimizer, **options).step(X, y)


def test_what_is_lacking_raises():
    (samples := tb.Samples(mlp(), tb.Categorical())).add()
    with pytest.raises(ValueError, match="needs the teacher's mutual_information"):
        distiller_of(samples, mlp(outputs=3)).step(X)
    samples.add()
    with pytest.raises(ValueError, match="joint=True is for regression"):
        distiller_of(samples, mlp(outputs=3)).fit(X, steps=1).predict(X, joint=True)
    plain = tb.Distiller.from_posterior(
        samples, student := mlp(), torch.optim.SGD(student.parameters())
    )
    assert not hasattr(plain.fit(X, steps=1).predict(X), "mutual_information")
