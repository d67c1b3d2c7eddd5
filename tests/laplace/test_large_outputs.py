"""The structure, the link and the advice for vocabularies and pixels; and 16-bit models."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from architectures import CASES, Net
from dense import Dense, targets_for
from support import assert_within_error, mlp
from torch_bayes import progress
from torch_bayes.laplace.structures import kronecker


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("likelihood", [tb.Categorical(), tb.Gaussian([0.5, 1, 2, 3])], ids=str)
def test_unitwise_is_kronecker_without_the_units_couplings(subset, likelihood, monkeypatch):
    monkeypatch.setattr(kronecker, "SLICE", 8)
    model, x = mlp(outputs=4).double(), torch.randn(9, 3).double()
    y = targets_for(likelihood, model(x))
    laplace = tb.Laplace(model, likelihood, structure="unitwise", subset=subset).fit((x, y))
    dense = Dense(model, likelihood, x, y, laplace.parameter_names)
    units = torch.cat(
        [torch.arange(len(p)).repeat_interleave(p[0].numel()) for p in dense.params.values()]
    )
    curvature = dense.structured("kron") * (units == units.unsqueeze(1))
    assert laplace.log_evidence() == pytest.approx(dense.log_evidence(curvature, 1.0), rel=1e-10)
    output, covariance = dense.output_covariance(curvature, 1.0, x)
    variances = covariance.diagonal().view_as(output)
    if likelihood.squashing:
        expected = (output / (1 + torch.pi / 8 * variances).sqrt()).softmax(1)
        assert_close(laplace.predict(x).probs, expected)
    else:
        assert_close(laplace.predict(x).epistemic_variance, variances)


@pytest.mark.parametrize(
    ("case", "subset", "likelihood"),
    [
        ("mixed sequence", "all", tb.Categorical()),
        ("mixed sequence", "last_layer", tb.Categorical()),
        ("conv head", "all", tb.Categorical(class_dim=1)),
        ("lstm", "all", tb.Bernoulli()),
        ("sequence", "all", tb.Gaussian(0.5)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Kronecker factors are not")
def test_the_marginal_link_averages_each_position(case, subset, likelihood):
    model, x = CASES[case].model(), CASES[case].inputs(4)
    y = likelihood.predictive(model(x).detach()).sample(1)[0]
    y = y.squeeze(-1) if isinstance(likelihood, tb.Bernoulli) and y.ndim > model(x).ndim else y
    laplace = tb.Laplace(model, likelihood, subset=subset).fit((x, y))

    def summary(own):
        return own.probs if likelihood.squashing else own.variance

    expected = laplace.predict(x, link="monte_carlo", draws=20_000)
    each = [laplace.predict(x, link="marginal", draws=16, seed=seed) for seed in range(24)]
    assert_within_error(
        torch.stack([summary(own).sum(0) for own in each]), summary(expected).sum(0)
    )
    assert each[0].mutual_information.shape == expected.mutual_information.shape
    assert_close(
        summary(laplace.predict(x, link="marginal", draws=16, batch_size=1)), summary(each[0])
    )
    if isinstance(likelihood, tb.Categorical):
        picked = each[0].log_probs.movedim(likelihood.class_dim, -1).gather(-1, y.unsqueeze(-1))
        assert_close(each[0].log_prob(y), picked.flatten(1).sum(1))


def test_an_untied_head_is_a_layer_of_its_own(tmp_path):
    tied = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 6, bias=False)).double()
    tied[2].weight = tied[0].weight
    apart, tokens = copy.deepcopy(tied), torch.randint(6, (5, 4))
    apart[2].weight = nn.Parameter(tied[0].weight.detach().clone())
    options = {"subset": "last_layer", "structure": "unitwise"}
    expected = tb.Laplace(apart, tb.NextToken(), **options).fit((tokens, tokens))
    untied = tb.Laplace(tied, tb.NextToken(), untie=True, **options).fit((tokens, tokens))
    untied.save(tmp_path / "file")
    for own in (untied, tb.Laplace.load(tmp_path / "file", tied)):
        assert (own.parameter_names, own.log_evidence()) == (["2.weight"], expected.log_evidence())
        assert_close(own.predict(tokens).probs, expected.predict(tokens).probs)
        assert_close(*(each.sample(2, seed=0).predict(tokens).probs for each in (own, expected)))
    assert tied[2].weight is tied[0].weight


def test_the_probe_checks_some_units_of_a_huge_layer(monkeypatch):
    monkeypatch.setattr("torch_bayes.laplace.probe.SLICE", 7)
    case = CASES["scaled subclass"]
    model, x = case.model(), case.inputs(5)
    y = targets_for(tb.Categorical(), model(x))
    dense, laplace = (
        Dense(model, tb.Categorical(), x, y),
        tb.Laplace(model, tb.Categorical(), structure="full"),
    )
    assert laplace.fit((x, y)).log_evidence() == pytest.approx(
        dense.log_evidence(dense.curvature, 1)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("converts", [False, True])
def test_sixteen_bits_give_what_their_float32_copy_gives(dtype, converts, tmp_path):
    wide, x, y = mlp().to(dtype).float(), torch.randn(8, 3).to(dtype), torch.randint(2, (8,))
    model = Net(lambda m, x: m.a(x.to(dtype) if converts else x), a=copy.deepcopy(wide).to(dtype))
    expected = tb.Laplace(wide, tb.Categorical()).fit((x.float(), y)).predict(x.float()).probs
    (laplace := tb.Laplace(model, tb.Categorical()).fit((x, y))).save(tmp_path / "file")
    for own in (laplace, tb.Laplace.load(tmp_path / "file", model)):
        assert_close(own.predict(x).probs, expected)
    assert laplace.sample(2).predict(x).probs.shape == (8, 2)
    assert {param.dtype for param in model.parameters()} == {dtype}


@pytest.mark.parametrize("seconds_a_look", [0.001, 30])
def test_a_long_job_says_so_once_with_the_cheaper_choice(seconds_a_look, monkeypatch, capsys):
    ticks = itertools.count()
    monkeypatch.setattr(progress.time, "perf_counter", lambda: seconds_a_look * next(ticks))
    model, x, y = mlp(outputs=40), torch.randn(10, 3), torch.randint(40, (10,))
    tb.Laplace(model, tb.Categorical()).fit((x, y), batch_size=1).predict(x, batch_size=2)
    said = capsys.readouterr().err.splitlines()
    expected = [
        "Fitting and factorising the curvature will take about 4 min more. mc_samples=1 takes one "
        "backward pass in place of 40.",
        'Predicting will take about 2 min more. link="marginal" with draws=16 takes about 20 '
        "forward passes.",
    ]
    assert said == (expected if seconds_a_look > 1 else [])


def test_a_long_decomposition_is_announced_before_it_starts(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_seconds_a_cube", lambda: 1e-8)
    data = torch.randn(2, 1), torch.tensor([0, 1])
    tb.Laplace(nn.Linear(1, 3000), tb.Categorical()).fit(data)
    assert 'about 5 min more. structure="unitwise"' in capsys.readouterr().err
