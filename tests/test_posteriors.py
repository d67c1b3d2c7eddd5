"""The contract of ``tb.Posterior``, over every kind that ``torch_bayes`` exports."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from predictors import shaken
from support import assert_same_bits, flat, mlp

X = torch.linspace(-1, 1, 24).view(8, 3)
TASKS = {
    "values": (tb.Gaussian([0.5, 2.0]), X[:, :2].sin()),
    "classes": (tb.Categorical(), torch.arange(8) % 2),
}


def samples(model, likelihood, y):
    shaken(model, (draws := tb.Samples(model, likelihood)).add)
    return draws


def student(model, likelihood, y):
    return tb.Student(model, likelihood, epistemic=True)


BUILDERS = {
    tb.Samples: samples,
    tb.Laplace: lambda model, likelihood, y: tb.Laplace(model, likelihood).fit((X, y)),
    tb.InfiniteNetwork: lambda model, likelihood, y: tb.InfiniteNetwork(
        tb.Prior.width_scaled(model, weight_std=2.0)
    ).fit((X, y), likelihood),
    tb.Student: student,
}


@pytest.fixture(
    params=[(kind, task) for kind in BUILDERS for task in TASKS],
    ids=lambda p: f"{p[0].__name__}-{p[1]}",
)
def built(request):
    kind, task = request.param
    model = mlp(outputs={"values": 6, "classes": 3}[task] if kind is tb.Student else 2)
    return BUILDERS[kind](model, *TASKS[task]), model, TASKS[task][1]


def report(prediction, y):
    return prediction.log_prob(y), prediction.mutual_information


def test_every_exported_kind_is_here():
    members = [vars(tb)[name] for name in tb.__all__ if name != "Posterior"]
    assert {m for m in members if all(hasattr(m, n) for n in ("predict", "save"))} == set(BUILDERS)


def test_a_seed_fixes_the_prediction_whatever_the_batches(built):
    (posterior, model, y), state = built, torch.get_rng_state()
    before, expected = flat(model), report(posterior.predict(X, seed=3), y)
    assert isinstance(posterior, tb.Posterior)
    assert isinstance(posterior.likelihood, tb.Likelihood)
    assert_same_bits(report(posterior.predict(X, seed=3), y), expected)
    assert_close(report(posterior.predict(X, seed=3, batch_size=3), y), expected)
    assert_close(report(posterior.predict(list(X.split(5)), seed=3), y), expected)
    assert_same_bits([flat(model), torch.get_rng_state()], [before, state])


def test_forward_replaces_the_call(built):
    posterior, _, y = built
    found = posterior.predict({"half": X / 2}, forward=lambda model, x: model(2 * x["half"]))
    assert_close(report(found, y), report(posterior.predict(X), y))


def test_gradients_pass_to_the_inputs_only_on_request(built):
    posterior, _, y = built
    x = X.clone().requires_grad_()
    assert not posterior.predict(x).log_prob(y).requires_grad
    total = posterior.predict(x, differentiable=True).log_prob(y).sum()
    ends = [posterior.predict(X + step).log_prob(y).sum() for step in (0.01, -0.01)]
    slope = torch.autograd.grad(total, x)[0].sum()
    assert_close(slope, (ends[0] - ends[1]) / 0.02, rtol=0.01, atol=0.01)


def test_what_is_loaded_is_what_was_saved(built, tmp_path):
    posterior, model, y = built
    posterior.save(path := tmp_path / "posterior.safetensors")
    kind, given = type(posterior), copy.deepcopy(model)
    if kind is not tb.Laplace:  # Its file leaves the weights with the user.
        nn.init.zeros_(given[0].weight)
    before = flat(given)
    assert_close(report(kind.load(path, given).predict(X), y), report(posterior.predict(X), y))
    assert_same_bits(flat(given), before)
    given[1] = nn.ReLU()
    for wrong in (given, mlp(outputs=5)):
        with pytest.raises(ValueError, match="another model"):
            kind.load(path, wrong)
    with pytest.raises(ValueError, match="with the likelihood"):
        kind.load(path, model, tb.Bernoulli())
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(ValueError, match="damaged"):
        kind.load(path, model)


def test_it_teaches_a_student(built):
    posterior, _, y = built
    if isinstance(posterior, tb.Student):
        posterior = tb.Student(mlp(outputs=4 if y.ndim == 2 else 2), posterior.likelihood.plain)
    optimizer = torch.optim.Adam(
        (network := mlp(outputs=4 if y.ndim == 2 else 2, seed=1)).parameters(), 0.03
    )
    distiller = tb.Distiller.from_posterior(
        posterior=posterior, student=network, student_optimizer=optimizer
    )
    losses = distiller.fit(X, steps=10).history["student_loss"]
    assert losses[-1] < losses[0]


def test_a_process_refuses_a_forward_that_it_cannot_follow():
    process = BUILDERS[tb.InfiniteNetwork](mlp(), *TASKS["values"])
    with pytest.raises(ValueError, match="can only prepare the inputs"):
        process.predict(X, forward=lambda model, x: 2 * model(x))


def test_the_older_spellings_give_the_same():
    draws = samples(mlp(), *TASKS["values"])
    prediction = draws.predict(X, joint=True)
    for draw in (
        prediction.sample_functions,
        lambda k, **given: draws.subset(k, **given).outputs(X),
    ):
        assert_same_bits(draw(2, seed=5), draw(2, generator=torch.Generator().manual_seed(5)))
    optimizer = torch.optim.SGD((network := mlp(outputs=4)).parameters(), 0.1)
    options = {"samples_or_laplace": draws, "student": network, "student_optimizer": optimizer}
    assert tb.Distiller.from_posterior(**options).step(X).keys() == {"student_loss"}
