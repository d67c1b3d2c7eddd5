"""``refine``, against its fixed point and against the true posterior of logistic regression."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import torch_bayes as tb
from support import mlp

ALPHA = 0.1


def logistic(separable, inputs=2, rows=30):
    """A model at its mode, the data, and other inputs."""
    x, others = torch.randn(2, rows, inputs, dtype=torch.float64)
    y = (x[:, :1] > 0).double() if separable else torch.bernoulli((2 * x[:, :1]).sigmoid())
    model = nn.Linear(inputs, 1, bias=False).double()
    weights = model.weight.detach().zero_()[0]
    for _ in range(30):
        p = (x @ weights).sigmoid()
        hessian = x.T * (p * (1 - p)) @ x + ALPHA * torch.eye(inputs)
        weights -= torch.linalg.solve(hessian, x.T @ (p - y[:, 0]) + ALPHA * weights)
    return model, (x, y), others


def fitted(model, data, structure="full"):
    options = {"prior_precision": ALPHA, "link": "monte_carlo", "draws": 20_000}
    return tb.Laplace(model, tb.Bernoulli(), structure=structure, **options).fit(data)


def assert_refining_comes_closer(model, data, others, truth):
    def divergence():
        return functional.kl_div(laplace.predict(others).log_probs, truth, reduction="batchmean")

    laplace = fitted(model, data)
    plain = divergence()
    laplace.refine(data, rounds=10, tune_prior=False)
    assert divergence() < plain / 3


@pytest.mark.filterwarnings("ignore:On its own training examples")
@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.chaotic
def test_it_comes_closer_to_the_posterior_by_quadrature(separable):
    model, (x, y), others = logistic(separable)
    grid = torch.cartesian_prod(*[torch.linspace(-15, 15, 201, dtype=torch.float64)] * 2)
    log_masses = functional.logsigmoid(grid @ (x * (2 * y - 1)).T).sum(1)
    masses = (log_masses - ALPHA * grid.square().sum(1) / 2).softmax(0)
    truth = masses @ (grid @ others.T).sigmoid()
    assert_refining_comes_closer(model, (x, y), others, torch.stack([1 - truth, truth], 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:On its own training examples")
@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.chaotic
def test_it_comes_closer_to_nuts(separable):
    model, data, others = logistic(separable, inputs=6, rows=60)

    def nuts(params):
        return tb.NUTS(params, 0.3, num_data=60, prior_precision=ALPHA, warmup=300)

    samples = tb.sample(model, tb.Bernoulli(), data, sampler=nuts, steps=2300, chains=2)
    assert_refining_comes_closer(model, data, others, samples.predict(others).probs)


@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.chaotic
def test_it_ends_at_the_variational_bounds_maximum(structure):
    model, (x, y), _ = logistic(separable=True)
    nodes, masses = map(torch.tensor, np.polynomial.hermite_e.hermegauss(60))
    weights, masses = model.weight.detach()[0], masses / masses.sum()
    log_factor, root = torch.zeros((), dtype=torch.float64), torch.eye(2, dtype=torch.float64)
    optimizer = torch.optim.LBFGS([log_factor.requires_grad_(), root.requires_grad_()], 1, 200)
    optimizer.param_groups[0]["line_search_fn"] = "strong_wolfe"

    def negative_bound():
        optimizer.zero_grad()
        mean, stds = log_factor.exp() * weights, (x @ root).norm(dim=1, keepdim=True)
        margins = (2 * y - 1) * (x @ mean.unsqueeze(1)) + stds * nodes
        spread = ALPHA * (mean.square().sum() + root.square().sum()) / 2 - root.slogdet()[1]
        (total := spread - (functional.logsigmoid(margins) @ masses).sum()).backward()
        return total

    optimizer.step(negative_bound)
    laplace = fitted(model, (x, y), structure).refine((x, y), rounds=12, tune_prior=False)
    # The penalty's Hessian is the precision.
    slope = torch.autograd.grad(laplace.penalty(1), model.weight, create_graph=True)[0][0]
    rows = [torch.autograd.grad(own, model.weight, retain_graph=True)[0][0] for own in slope]
    white = root.T @ torch.stack(rows) @ root
    # Each Λ is a mean of 512 draws, and some ten of them count, for an error of about 3%.
    assert_close(white, torch.eye(2).double(), rtol=0, atol=4.5 * 0.03)
    assert laplace.adjustment.logits == pytest.approx(log_factor.exp().item(), rel=0.05)


@pytest.mark.chaotic
def test_an_update_moves_the_logits_factor_towards_that_of_all_the_rows():
    model, (x, y), others = logistic(separable=True)
    more = others, torch.bernoulli((2 * others[:, :1]).sigmoid())
    both = torch.cat([x, others]), torch.cat([y, more[1]])
    laplace = fitted(model, (x, y)).refine((x, y), rounds=8, tune_prior=False)
    before, after = laplace.adjustment.logits, laplace.update(more).adjustment.logits
    assert fitted(model, both).refine(both, rounds=8, tune_prior=False).adjustment.logits < after
    assert after < 0.8 * before


@pytest.mark.parametrize("structure", ["kron", "unitwise", "diag", "full"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("classes", [3, 40])
def test_without_variance_the_curvature_stays(structure, subset, classes):
    """So every way of summing the draws' Λ has the plain curvature's scale."""
    model, x = mlp(outputs=classes).double(), torch.randn(20, 3).double()
    data, options = (x, torch.randint(classes, (20,))), {"structure": structure, "subset": subset}
    laplace = tb.Laplace(model, tb.Categorical(), prior_precision=1e8, **options).fit(data)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    moved = {name: value + 1 for name, value in weights.items()}
    count = sum(model.get_parameter(name).numel() for name in laplace.parameter_names)

    def curvature():
        model.load_state_dict(moved)
        found = laplace.penalty(1).item() - 1e8 * count / 2
        model.load_state_dict(weights)
        return found

    plain = curvature()
    laplace.refine(data, rounds=1, tune_prior=False)
    assert curvature() == pytest.approx(plain, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("structure", ["kron", "gram"])
def test_the_steps_leave_the_evidence_and_are_saved(structure, subset, tmp_path):
    model, (x, others) = mlp(outputs=3), torch.randn(2, 40, 3)
    data, validation = ((own, model(own).argmax(1)) for own in (x, others))
    options = {"structure": structure, "subset": subset, "link": "monte_carlo", "draws": 32}
    laplace = tb.Laplace(model, tb.Categorical(), **options).fit(data)
    evidence, seen = laplace.log_evidence(), [laplace.predict(x).probs]
    for step in (lambda: laplace.refine(data), lambda: laplace.calibrate(validation)):
        step().save(path := tmp_path / "file")
        loaded, probs = tb.Laplace.load(path, model), laplace.predict(x).probs
        assert not torch.allclose(probs, seen[-1], atol=1e-3)
        assert laplace.log_evidence() == loaded.log_evidence() == evidence
        assert_close(loaded.predict(x).probs, probs)
        seen.append(probs)
    assert_close(laplace.fit(data).predict(x).probs, seen[0])
