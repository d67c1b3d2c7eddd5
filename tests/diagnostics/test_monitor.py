"""Readings, R-hat, and the mistakes that diagnostics refuse."""

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Laplace

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, fixed_data, mlp, sgld, train
from torch_bayes.samples.exporting import arviz_module


def test_watching_changes_nothing_in_the_run():
    def run(watched):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        monitor = tb.Monitor(model, tb.Categorical(), fixed_data(), rows=8)
        with monitor.watch(sampler := sgld(model), every=2 if watched else 100):
            train(model, sampler, 6)
        assert len(monitor.readings[0]) == 3 * watched
        grads = [param.grad for param in model.parameters()]
        return model.state_dict(), grads, torch.get_rng_state(), model[2].training

    assert_same_bits(run(True), run(False))


@pytest.mark.chaotic
def test_each_group_has_its_own_temperatures_and_a_prior_in_the_loss_counts():
    # With inputs of zero the data say nothing, so the target is the prior.
    model = nn.Sequential(nn.Linear(1, 500, bias=False), nn.Linear(500, 1, bias=False))
    data, prior = (torch.zeros(10, 1), torch.zeros(10)), tb.Prior(model, {"*": Laplace(0, 1)})
    groups = [{"params": model[0].weight, "name": "warm"}]
    groups.append({"params": model[1].weight, "name": "cool", "temperature": 0.5})
    # Readings are centred on earlier ones, and come out cold unless θ has moved on since those.
    sampler = tb.SGHMC(groups, 0.08, num_data=10, weight_decay=0, seed=0)
    monitor = tb.Monitor(model, tb.Gaussian(1.0), data, prior=prior)
    with monitor.watch(sampler, burn_in=500, every=100):
        for _ in range(20_500):
            for param in model.parameters():
                param.grad = param.detach().sign() / 10
            sampler.step()
    late = monitor.readings[0][20:]
    for kind in ("kinetic", "configurational"):
        values = torch.tensor([list(getattr(reading, kind).values()) for reading in late])
        # Readings of θ that lie close in time are correlated, so they go in fours.
        assert_within_error(values.view(45, 4, 2).mean(1), torch.tensor([1, 0.5]))
    verdict = tb.diagnose(monitor)
    warm, cool = verdict.figures.temperatures["kinetic"].values()
    error = (2 / 500 / 160) ** 0.5
    margins = [each.expected[1] / each.target - 1 for each in (warm, cool)]
    assert sum(margins) / 2 == pytest.approx(2.58 * error, rel=0.5)
    assert sum(cool.expected) / 2 == pytest.approx(0.5)
    assert cool.estimate == pytest.approx(0.5, rel=4.5 * error)
    assert f"Kinetic temperature of cool: {cool.estimate:.3g}." in f"{verdict}"

    panels = tb.plot_traces(verdict, ax=Figure().subplots(3))
    assert list(panels[1].lines[0].get_ydata()) == [r.weight_norm for r in monitor.readings[0]]
    assert len(tb.plot_temperatures(verdict, ax=Figure().subplots()).patches) == 4


@pytest.mark.parametrize("prior", [{"prior_precision": 4.0}, {"weight_decay": 0.4}])
def test_the_samplers_own_prior_counts_in_the_configurational_temperature(prior):
    model = nn.Linear(1, 500, bias=False)
    monitor = tb.Monitor(model, tb.Gaussian(1.0), (torch.zeros(10, 1), torch.zeros(10, 500)))
    sampler = tb.SGHMC(model.parameters(), 0.05, num_data=10, temperature=0.5, seed=0, **prior)
    with monitor.watch(sampler, every=100):
        for _ in range(2500):
            model.weight.grad = torch.zeros(500, 1)
            sampler.step()
    values = [reading.configurational["group 0"] for reading in monitor.readings[0][5:]]
    assert_within_error(torch.tensor(values), torch.tensor(0.5))


def test_a_loaded_checkpoint_drops_the_readings_past_it():
    model = mlp()
    monitor = tb.Monitor(model, tb.Categorical(), fixed_data())
    with monitor.watch(sampler := sgld(model), every=2):
        train(model, sampler, 3)
        saved = sgld(mlp())
        saved.load_state_dict(sampler.state_dict())
        train(model, sampler, 4)
        sampler.load_state_dict(saved.state_dict())
        train(model, sampler, 2)
    assert [reading.step for reading in monitor.readings[0]] == [2, 4]


def draws_of(values, model=None):
    """Samples of a model whose first tensor takes these (chain, draw, …) values."""
    samples = tb.Samples(model := model or nn.Linear(2, 1, bias=False), tb.Gaussian(1.0))
    for chain, own in enumerate(values):
        for value in own:
            next(model.parameters()).detach().copy_(value)
            samples.add(chain=chain)
    return samples


def test_convergence_is_arvizs():
    samples = draws_of(torch.randn(3, 60, 2).cumsum(1))
    arviz, found = arviz_module(), tb.convergence(samples)["weight"]
    assert found.rhat == pytest.approx(arviz.rhat(samples.to_arviz())["weight"].values.max())
    assert found.ess == pytest.approx(arviz.ess(samples.to_arviz())["weight"].values.min())


def test_chains_that_differ_by_a_symmetry_agree_on_predictions():
    class Even(nn.Linear):
        def forward(self, x):
            return super().forward(x).square()

    values = (3 + 0.1 * torch.randn(2, 200, 2)) * torch.tensor([1.0, -1.0]).view(2, 1, 1)
    samples = draws_of(values, Even(2, 1, bias=False))
    assert tb.convergence(samples)["weight"].rhat > 1.5
    assert tb.convergence(samples, torch.rand(5, 2))["predictions"].rhat < 1.05


def test_a_chain_that_never_moves_has_not_converged():
    assert tb.convergence(draws_of(torch.ones(2, 20, 2)))["weight"] == (float("inf"), 0)


def watched(steps, **settings):
    model = mlp()
    monitor = tb.Monitor(model, tb.Categorical(), fixed_data())
    with monitor.watch(sampler := sgld(model, **settings), every=1):
        train(model, sampler, steps)
    return monitor


FEW, DATA = draws_of(torch.arange(10.0).view(1, 5, 2)), (torch.ones(4, 2), torch.ones(4))
MISTAKES = {
    "at least 20 draws in each chain, but one has 5": lambda: tb.convergence(FEW),
    "at least 20 draws": lambda: tb.diagnose(FEW, DATA, sampler=sgld(FEW.model)),
    "at least 20 readings.*has 3": lambda: tb.diagnose(watched(3)),
    "at least 20 readings.*has 0": lambda: tb.diagnose(tb.Monitor(FEW.model, FEW.likelihood, DATA)),
    r"diagnose\(samples, data, sampler=sampler\)": lambda: tb.diagnose(FEW),
    "holds none of this model's": lambda: tb.diagnose(
        draws_of(torch.randn(1, 20, 2)), DATA, sampler=sgld(mlp())
    ),
    "At temperature=0": lambda: tb.diagnose(watched(1, temperature=0)),
    "takes a tb.Monitor or tb.Samples": lambda: tb.diagnose(mlp()),
    "already has the data": lambda: tb.diagnose(watched(1), DATA),
    "had the same noise": lambda: (
        (own := watched(1)).watch(sgld(own.evaluator.subject.model), chain=1).__enter__()
    ),
    "pass another chain=": lambda: (
        (own := watched(1)).watch(sgld(own.evaluator.subject.model)).__enter__()
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
