"""NaN and infinity in the data are named by their row, unless the model deals with them."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torch_bayes as tb
from torch_bayes.data import minibatches
from torch_bayes.screening.rows import check_data

X = torch.linspace(-1, 1, 180).view(60, 3)
Y = X.sum(1)


def spoilt(tensor, value=math.nan, row=37):
    tensor = tensor.clone()
    tensor.view(len(tensor), -1)[row, -1] = value
    return tensor


def cut(x, y):
    return list(zip(x.split(10), y.split(10), strict=True))


def sgld(params):
    return tb.SGLD(params, 1e-2, num_data=60, prior_precision=1.0)


def hmc(params):
    return tb.HMC(params, 1e-3, num_data=60, prior_precision=1.0, num_leapfrog=1, warmup=0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def run(data, likelihood=None, **options):
    options = {"sampler": sgld, "steps": 12, "every": 12} | options
    return tb.sample(network(), likelihood or tb.Gaussian(1.0), data, **options)


def masked(model, x):
    return model(x["x"]) * x["mask"].softmax(-1)[:, :1]


MASK = torch.tensor([0, 0, -math.inf]).repeat(60, 1)
BAD = spoilt(X), Y


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (BAD, {"batch_size": 5, "chains": 2}, r"inputs hold NaN in row 37\."),
        (BAD, {"sampler": hmc}, r"inputs hold NaN in row 37\."),
        # The tanh gives a finite loss, but no gradient.
        ((spoilt(X, math.inf), Y), {}, r"inputs hold infinity in row 37\."),
        ((X, spoilt(Y, -math.inf)), {"batch_size": 7}, r"targets hold infinity in row 37\."),
        ((X, spoilt(0 * Y)), {"likelihood": tb.Bernoulli()}, r"targets hold NaN in row 37\."),
        (cut(*BAD), {}, "row 7 of batch 3"),
        (DataLoader(Subset(TensorDataset(*BAD), range(60)), 5, True), {}, "row 37 of the loader's"),
        (DataLoader(list(zip(*BAD, strict=True)), 10), {"chains": 2}, "row 7 .* at step 4"),
        (DataLoader(list(zip(*BAD, strict=True)), 35), {}, "row 2 .* at step 2"),
        (
            {"x": BAD[0], "mask": MASK, "labels": Y},
            {"forward": masked, "batch_size": 5},
            r"NaN in row 37\.",
        ),
        (
            {"x": X, "mask": MASK.index_fill(0, torch.tensor(37), -math.inf), "labels": Y},
            {"forward": masked, "batch_size": 5},
            r"infinity in row 37\.",
        ),
    ],
)
def test_sampling_names_the_row(data, options, message):
    with pytest.raises(ValueError, match=message):
        run(data, **options)


def test_a_stream_is_searched_before_it_is_forgotten(monkeypatch):
    monkeypatch.setattr(minibatches, "_MOST_BYTES", 100)
    with pytest.raises(ValueError, match="row 7 of chain 0's batch at step 4"):
        run(itertools.cycle(cut(*BAD)), steps=10**6, every=10**6, compile=False)


class Censored(tb.Likelihood):
    def loss(self, output, target):
        return ((output[:, 0] - target.nan_to_num()) * target.isfinite()).square().mean()


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: itertools.cycle(cut(x, y))])
def test_what_the_model_deals_with_passes_and_is_not_blamed(form):
    options = {"forward": lambda model, x: model(x.nan_to_num()), "seed": 0}
    draws = run(form(spoilt(X), spoilt(Y, row=3)), Censored(), **options).stack()
    assert draws["0.weight"].isfinite().all()
    expected = run(form(spoilt(X, 0.0), spoilt(Y, row=3)), Censored(), seed=0).stack()
    assert torch.equal(draws["0.weight"], expected["0.weight"])
    with pytest.raises(tb.DivergenceError, match="Lower lr"):
        run(form(*BAD), sampler=lambda p: tb.SGLD(p, 1e6, num_data=60, weight_decay=1), **options)


def test_masks_and_rows_that_a_loader_leaves_out_pass():
    assert len(run({"x": X, "mask": MASK, "labels": Y}, forward=masked, batch_size=5)) == 1
    assert len(run(DataLoader(Subset(TensorDataset(*BAD), [*range(30)] * 2), 5))) == 1


def test_the_check_for_other_loops_names_the_row():
    model = network()
    with pytest.raises(ValueError, match=r"NaN in row 37\."):
        check_data(sgld(model.parameters()), model, tb.Gaussian(1.0), BAD, 10, None)
    assert all(param.grad is None for param in model.parameters())


def diagnose(data):
    samples = tb.Prior.width_scaled(network()).sample(20, tb.Gaussian(1.0))
    return tb.diagnose(samples, data, sampler=sgld)


def infinite(data):
    return tb.InfiniteNetwork(tb.Prior.width_scaled(network())).fit(data, tb.Gaussian(1.0))


FITS = {
    "laplace": lambda data: tb.Laplace(network(), tb.Gaussian(1.0)).fit(data, batch_size=8),
    "infinite": infinite,
    "diagnose": diagnose,
}


@pytest.mark.parametrize("method", FITS)
def test_other_methods_name_the_row(method):
    with pytest.raises(ValueError, match=r"inputs hold NaN in row 37\."):
        FITS[method](BAD)
    with pytest.raises(ValueError, match="targets hold infinity in row 7 of batch 3"):
        FITS[method](cut(X, spoilt(Y, math.inf)))
