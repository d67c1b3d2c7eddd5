"""The library goes by what a user's sampler declares."""

import pytest
import torch
from torch import nn
from torch.distributions import Uniform

import torch_bayes as tb
from own_samplers import LeimkuhlerMatthews, PlainWalk, Underdamped
from support import assert_same_bits, assert_within_error

X = torch.tensor([[1.0], [-1.0]]).repeat(10, 1)
Y = 2 * X + torch.linspace(-1, 1, 20)[:, None]
MEAN = (X * Y).sum().item() / 40  # The posterior's precision is 40.
COMMON = {"num_data": 20, "prior_precision": 20.0}


def run(sampler, model=None, **options):
    torch.manual_seed(0)
    model = nn.Linear(1, 1, bias=False) if model is None else model
    options = {"steps": 6, "chains": 2, "seed": 0} | options
    return tb.sample(model, tb.Gaussian(1.0), (X, Y), sampler=sampler, **options)


def averaged(params):
    return LeimkuhlerMatthews(params, 0.5, **COMMON)


def walk(params):
    return PlainWalk(params, 0.5, num_data=20)


@pytest.mark.chaotic
def test_the_manuals_sampler_finds_a_gaussian():
    draws = run(averaged, steps=40, burn_in=3, chains=16).stack()["weight"].flatten(1)
    assert_within_error(draws.mean(1), MEAN, resolves=0.15)
    assert_within_error(40 * (draws - MEAN).square().mean(1), 1.0, resolves=0.95)


@pytest.mark.chaotic
def test_the_manuals_sampler_teaches_a_student():
    teacher, student = nn.Linear(1, 1, bias=False), nn.Linear(1, 2)
    optimizer = torch.optim.Adam(student.parameters(), 0.05)
    distiller = tb.Distiller(
        teacher,
        averaged(teacher.parameters()),
        student,
        optimizer,
        likelihood=tb.Gaussian(1.0),
        student_scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300),
        burn_in=0,
        every=1,
    )
    distiller.fit((X, Y), steps=300)
    prediction = distiller.predict(X[:2])
    assert prediction.mean.flatten().tolist() == pytest.approx([MEAN, -MEAN], abs=0.1)
    assert prediction.variance.flatten().tolist() == pytest.approx([1.025, 1.025], abs=0.1)


def test_each_chain_has_the_noise_and_the_fresh_momenta_of_the_fused_ones():
    def draws(kind):
        options = {"batch_size": 5, "init": "prior", "gibbs": True, "gibbs_every": 2}
        samples = run(lambda params: kind(params, 0.05, **COMMON), **options)
        return samples.weights, samples.stack()

    torch.testing.assert_close(draws(Underdamped), draws(tb.SGHMC))


@pytest.mark.parametrize("sampler", [averaged, walk])
def test_a_run_resumes_to_the_same_bits(sampler, tmp_path):
    run(sampler, steps=3, directory=tmp_path)
    assert_same_bits(run(sampler, directory=tmp_path).stack(), run(sampler).stack())


def test_declared_memory_is_checked():
    class Greedy(LeimkuhlerMatthews):
        def copies_held(self, num_weights):
            return 10**15

    with pytest.raises(MemoryError, match="Pass chains=1 "):
        run(lambda params: Greedy(params, 0.1, **COMMON))


def test_the_kind_of_closure_is_honoured():
    with pytest.raises(ValueError, match="PlainWalk needs all the data"):
        run(walk, batch_size=5)
    scoring = type("Scoring", (PlainWalk,), {"closure_kind": "per_example"})
    with pytest.raises(TypeError, match="Scoring needs each example's gradient"):
        run(lambda params: scoring(params, 0.5, num_data=20))


def test_only_one_that_rejects_may_have_a_bounded_prior_and_no_running_statistics():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 0.5)
    prior = tb.Prior(model, {"*": Uniform(0.0, 1.0)})
    draws = run(walk, model, prior=prior, steps=30).stack()["weight"]
    assert 0 <= draws.min() < draws.max() <= 1
    with pytest.raises(ValueError, match=r"is bounded.*Use tb\.SGLD with bounds="):
        run(lambda params: LeimkuhlerMatthews(params, 0.1, num_data=20), model, prior=prior)
    with pytest.raises(ValueError, match="rejected proposals"):
        run(walk, nn.Sequential(model, nn.BatchNorm1d(1)))


def test_the_diagnostics_read_declared_momenta_and_heat():
    def figures(kind):
        model, likelihood = nn.Linear(1, 1, bias=False), tb.Gaussian(1.0)
        nn.init.ones_(model.weight)
        sampler = kind(model.parameters(), 0.05, **COMMON, seed=0)
        with (monitor := tb.Monitor(model, likelihood, (X, Y))).watch(sampler, every=1):
            for _ in range(20):
                sampler.zero_grad()
                likelihood.loss(model(X), Y).backward()
                sampler.step()
        found = tb.diagnose(monitor, batch_size=5).figures
        return [*found.temperatures["kinetic"]["group 0"], found.threshold]

    assert figures(Underdamped) == pytest.approx(figures(tb.SGHMC), rel=1e-3)
