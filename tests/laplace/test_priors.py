"""A Gaussian ``tb.Prior`` is another spelling of the precisions."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Cauchy, Normal

import torch_bayes as tb
from dense import STRUCTURES

NOISE = tb.Gaussian(0.3)
BY_WIDTH = {"0.weight": 2 / 2**2, "2.weight": 4 / 2**2, "*.bias": 1 / 0.5**2}


def problem():
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    return model, (x := torch.randn(20, 2).double(), x[:, :1].sin())


def by_width(model):
    return tb.Prior.width_scaled(model, weight_std=2.0, bias_std=0.5)


def assert_same(one, other, x):
    assert one.log_evidence() == pytest.approx(other.log_evidence(), rel=1e-10)
    torch.testing.assert_close(one.predict(x).variance, other.predict(x).variance)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_prior_gives_what_its_precisions_give(structure, subset, tmp_path):
    model, data = problem()
    by_input = tb.Prior(model, {"0.weight": Normal(0, torch.tensor([0.5, 2])), "*": Normal(0, 4)})
    for prior, precision in [
        (by_width(model), BY_WIDTH),
        (by_input, {"0.weight": torch.tensor([4, 0.25]), "*": 1 / 16}),
    ]:
        one, other = (
            tb.Laplace(model, NOISE, structure=structure, subset=subset, **given).fit(data)
            for given in ({"prior": prior}, {"prior_precision": precision})
        )
        one.save(tmp_path / "fit")
        assert_same(one, other, data[0])
        assert_same(tb.Laplace.load(tmp_path / "fit", model), other, data[0])
    rows = tb.compare_models({"one": one, "other": other}) if subset == "all" else ()
    assert all(row.probability == pytest.approx(0.5) for row in rows)


@pytest.mark.parametrize("groups", ["tensor", {}], ids=str)
def test_training_starts_from_a_prior_or_keeps_it(groups):
    model, data = problem()
    twin, options = copy.deepcopy(model), {"groups": groups, "noise": False, "steps": 5, "seed": 0}
    one = tb.train_with_evidence(model, NOISE, data, prior=by_width(model), **options)
    other = tb.train_with_evidence(twin, NOISE, data, prior_precision=BY_WIDTH, **options)
    assert_same(one, other, data[0])
    assert (one.prior_precision["0.weight"] == pytest.approx(0.5)) == (not groups)


@pytest.mark.parametrize("trains", [False, True])
def test_other_priors_are_refused(trains):
    model, data = problem()
    for given, message in [
        ({"prior": by_width(model), "prior_precision": 1.0}, "give only one"),
        ({"prior": tb.Prior(model, {"*": Normal(1, 1)})}, "zero-mean Gaussians, but 0.weight"),
        ({"prior": tb.Prior.width_scaled(model, family=Cauchy(0, 1))}, "0.weight has Cauchy"),
        ({"prior": by_width(copy.deepcopy(model))}, "this same model"),
        ({"prior": Normal(0, 1)}, "must be a tb.Prior"),
    ]:
        call, arguments = (tb.train_with_evidence, [data]) if trains else (tb.Laplace, [])
        with pytest.raises((TypeError, ValueError), match=message):
            call(model, NOISE, *arguments, **given)


def test_only_the_subsets_prior_must_be_gaussian():
    model, _ = problem()
    prior = tb.Prior(model, {"0": Cauchy(0, 1), "*": Normal(0, 0.5)})
    found = tb.Laplace(model, NOISE, subset="2", prior=prior).prior_precision
    assert found == {"2.weight": 4, "2.bias": 4}
