"""Each likelihood through sampling, Laplace, scores, diagnostics, files and distilling."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from families import CASES, Case
from predictors import shaken
from support import assert_within_error, flat, through_torch_save
from torch_bayes.data.batches import Batch

ROWS = 30
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def problem(case: Case):
    model, x = nn.Linear(2, case.width).double(), torch.randn(ROWS, 2, dtype=torch.float64)
    return model, case.make(), x, case.draw(model(x).detach())


def count_of(likelihood, y):
    return int(likelihood.count_terms(y, 2).sum())


@every_case
def test_the_loss_times_its_count_is_the_log_likelihood(case):
    model, likelihood, x, y = problem(case)
    expected, total = -case.log_probs(model(x), y).sum(), likelihood(model(x), y)
    assert_close(total := total * count_of(likelihood, y), expected)
    assert_close(*(torch.autograd.grad(each, model.weight) for each in (total, expected)))


@every_case
def test_draws_and_running_averages_give_the_mixture(case, tmp_path):
    model, likelihood, x, y = problem(case)
    samples, average = tb.Samples(model, likelihood), tb.RunningAverage(model, x, likelihood)
    weights, each = [1.0, 2.0, 5.0], []

    def add():
        samples.add(weight=weights[len(each)])
        average.add(weight=weights[len(each)])
        each.append(case.log_probs(model(x), y).detach())

    shaken(model, add)
    expected = (torch.stack(each, 1).exp() @ torch.tensor(weights).double() / 8).log()
    samples.save(path := tmp_path / "draws")
    loaded = tb.Samples.load(path, model, None if case.is_stored else case.make())
    (resumed := tb.RunningAverage(model, x, likelihood)).load_state_dict(
        through_torch_save(average.state_dict())
    )
    for prediction in (samples.predict(x, batch_size=7), loaded.predict(x), resumed.predict()):
        assert_close(prediction.log_prob(y), expected)
    scores = tb.score(samples.predict(x), y)
    assert scores["log_likelihood"] == pytest.approx(expected[expected.abs() > 1e-12].mean().item())
    assert all(map(math.isfinite, scores.values()))
    if not case.is_stored:
        with pytest.raises(ValueError, match="Pass the same one as likelihood="):
            tb.Samples.load(path, model)


@every_case
def test_batched_and_traced_chains_follow_the_log_likelihood(case, monkeypatch):
    monkeypatch.setattr("torch_bayes.compiling.tracing._STEPS_TO_TRACE", 0)
    monkeypatch.setattr("torch_bayes.compiling.fusing.MOST_WEIGHTS", 0)
    model, likelihood, x, y = problem(case)
    count, by_hand = count_of(likelihood, y), copy.deepcopy(model)

    def sampler(params):
        return tb.SGLD(params, 0.01, num_data=count, prior_precision=1.0, seed=1)

    samples = tb.sample(model, likelihood, (x, y), sampler=sampler, steps=3, chains=2)
    optimizer = sampler(by_hand.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (-case.log_probs(by_hand(x), y).sum() / count).backward()
        optimizer.step()
    assert_close(samples[2], by_hand.state_dict())


@pytest.mark.parametrize("name", [name for name in CASES if "ignores" not in name])
def test_laplace_has_the_fisher_matrix(name, tmp_path):
    """The Fisher matrix is the mean of s·sᵀ over targets from the model, with the same holes."""
    model, likelihood, x, y = problem(case := CASES[name])
    laplace = tb.Laplace(model, likelihood, structure="full").fit((x, y), batch_size=11)
    output = model(x).detach()
    parts = laplace.log_evidence(parts=True)
    assert parts.log_likelihood == pytest.approx(case.log_probs(output, y).sum().item())

    groups, each = 20, 1000
    outputs = output.repeat(groups * each, 1).requires_grad_()
    given = Batch(None, y).mapped(lambda t: t.repeat(groups * each, *[1] * (t.ndim - 1))).targets
    [scores] = torch.autograd.grad(
        case.log_probs(outputs, like(given, case, outputs)).sum(), outputs
    )
    scores = scores.view(groups, each, ROWS, -1)
    fishers = torch.einsum("gsnj,gsnk->gnjk", scores, scores) / each
    inputs = torch.cat([x, x.new_ones(ROWS, 1)], 1)
    hessians = torch.einsum("gnjk,na,nb->gjakb", fishers, inputs, inputs).flatten(3).flatten(1, 2)
    # The log determinant is linear in the noise about its mean.
    precision = hessians.mean(0) + torch.eye(3 * case.width)
    terms = precision.logdet() + ((hessians - hessians.mean(0)) * precision.inverse()).sum((1, 2))
    found = -2 * parts.log_occam_factor - flat(model).square().sum()
    assert_within_error(terms, found, resolves=0.3)

    laplace.save(path := tmp_path / "laplace")
    loaded = tb.Laplace.load(path, model, None if case.is_stored else case.make())
    assert loaded.log_evidence() == laplace.log_evidence()
    assert_close(*(own.predict(x, draws=8).log_prob(y) for own in (loaded, laplace)))
    head = tb.Laplace(nn.Sequential(model), likelihood, structure="full", subset="last_layer")
    assert head.fit((x, y)).log_evidence() == pytest.approx(laplace.log_evidence())


def like(given, case, outputs):
    """New targets, with the holes and the error bars of those given."""
    new = case.draw(outputs := outputs.detach())
    if isinstance(given, torch.Tensor):
        return new.where(~given.isnan(), given)
    if "std" in given:
        spread = (given["std"][:, None] ** 2 + 0.09).sqrt()
        return given | {"y": outputs + spread * torch.randn_like(outputs)}
    return given | {"y": torch.poisson(outputs.exp())} if "mask" in given else new


@every_case
def test_laplace_predicts_the_average_over_its_weights(case):
    """The model is linear, so that the linearised predictive is that of draws of the weights."""
    model, likelihood, x, y = problem(case)
    laplace = tb.Laplace(model, likelihood, structure="full").fit((x, y))
    x, y = Batch(x, y).rows(slice(1, 4))
    outputs = laplace.sample(200, seed=0).outputs(x)
    expected = torch.stack([case.log_probs(output, y).exp() for output in outputs])
    found = laplace.predict(x, link="monte_carlo", draws=20_000).log_prob(y).exp()
    assert_within_error(expected + 1e-12 * torch.randn_like(expected), found)


@every_case
def test_diagnostics_read_the_same_gradient(case):
    model, likelihood, x, y = problem(case)
    count = count_of(likelihood, y)
    sampler = tb.SGLD(model.parameters(), 1e-3, num_data=count, prior_precision=1.0, seed=1)
    monitor = tb.Monitor(model, likelihood, (x, y))
    assert monitor.evaluator.count() == count
    weights = monitor.evaluator.trainable()
    found = monitor.evaluator.gradient(
        weights, list(weights), monitor.evaluator.everything(), count
    )
    expected = torch.autograd.grad(-case.log_probs(model(x), y).sum() / count, model.parameters())
    assert_close(list(found.values()), list(expected))
    samples = tb.Samples(model, likelihood)
    with samples.collect(sampler):
        for _ in range(20):
            sampler.zero_grad()
            likelihood(model(x), y).backward()
            sampler.step()
    assert tb.convergence(samples, x, max_elements=2)["predictions"].rhat > 1.1


@every_case
def test_a_student_learns_its_teacher_and_is_saved(case, tmp_path):
    model, likelihood, x, y = problem(case)
    (teacher := tb.Samples(model, likelihood)).add()
    network = nn.Linear(2, case.student).double()
    optimizer = torch.optim.Adam(network.parameters(), 0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    options = {"student_scheduler": schedule, "seed": 0}
    distiller = tb.Distiller.from_posterior(teacher, network, optimizer, **options)
    many = x.repeat(100, 1)
    y = case.draw(model(many).detach())

    def divergence():
        own = distiller.posterior.predict(many).log_prob(y)
        return (case.log_probs(model(many), y) - own).mean().item()

    before = divergence()
    distiller.fit(x, steps=80)
    assert divergence() < min(0.05, before / 2)
    distiller.posterior.save(path := tmp_path / "student")
    fresh = nn.Linear(2, case.student).double()
    loaded = tb.Student.load(path, fresh, None if case.is_stored else case.make())
    assert_close(loaded.predict(many).log_prob(y), distiller.predict(many).log_prob(y))
