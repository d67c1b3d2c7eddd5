import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_same_bits

QUICK = {"effort": 0.01, "seed": 0, "verbose": False, "verdict": False}


@pytest.mark.chaotic
def test_a_linear_model_gets_its_noise_and_error_bars_and_is_called_good(capsys):
    x = torch.randn(400, 3)
    y = x @ torch.tensor([[1.0, 0.5], [-1, 0], [0.5, 1]]) + torch.tensor([0.3, 1]) * torch.randn(
        400, 2
    )
    model = nn.Linear(3, 2)
    before = copy.deepcopy(model.state_dict())
    samples = tb.fit_posterior(model, tb.Gaussian(9.0), (x, y), effort=0.03)
    assert_same_bits(model.state_dict(), before)
    assert samples.verdict.status == "good", samples.verdict
    assert "chose MCLMC on all the rows" in capsys.readouterr().err
    noise = (y - x @ torch.linalg.lstsq(x, y).solution).std(0)
    found = samples.hyperparameters()["likelihood.std"].mean((0, 1))
    torch.testing.assert_close(found, noise, rtol=0.03, atol=0)
    expected = noise[:, None] * (x.T @ x).inverse().diagonal().sqrt()
    torch.testing.assert_close(samples.stack()["weight"].std((0, 1)), expected, rtol=0.25, atol=0)


def test_a_loader_and_a_resumed_run_give_the_draws_of_tensors(tmp_path):
    x, y = torch.randn(30, 2), torch.randint(2, (30,))
    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2))
    options = QUICK | {"effort": 0.005}
    expected = tb.fit_posterior(model, tb.Categorical(), (x, y), **options).stack()
    for _ in range(2):
        loader = DataLoader(TensorDataset(x, y), 7)
        found = tb.fit_posterior(model, tb.Categorical(), loader, directory=tmp_path, **options)
        assert_same_bits(found.stack(), expected)
    assert model.training


def test_a_loader_that_shuffles_resumes(tmp_path):
    loader = DataLoader(TensorDataset(torch.randn(30, 2), torch.randn(30)), 7, shuffle=True)
    arguments, options = (nn.Linear(2, 1), tb.Gaussian(1.0), loader), QUICK | {"effort": 0.001}
    runs = (tb.fit_posterior(*arguments, directory=tmp_path, **options) for _ in range(2))
    assert_same_bits(*(run.stack() for run in runs))


@pytest.mark.chaotic
@pytest.mark.slow
def test_a_model_that_keeps_statistics_learns_from_minibatches(capsys):
    x = torch.randn(300, 4)
    model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    options = QUICK | {"effort": 0.1, "verbose": True, "verdict": True}
    samples = tb.fit_posterior(model, tb.Categorical(), (x, y := (x[:, 0] > 0).long()), **options)
    assert "chose AdamSGHMC" in capsys.readouterr().err
    assert tb.score(samples.predict(x), y)["error"] < 0.1
    assert samples.verdict.status != "good"


def test_mistakes_are_named():
    model, x = nn.Linear(2, 1), torch.randn(9, 2)
    with pytest.raises(TypeError, match="read many times"):
        tb.fit_posterior(model, tb.Gaussian(1.0), iter([(x, x[:, 0])]))
    with pytest.raises(ValueError, match="effort"):
        tb.fit_posterior(model, tb.Gaussian(1.0), (x, x[:, 0]), effort=0)
    with pytest.raises(UserWarning, match="Standardise them"):
        tb.fit_posterior(model, tb.Gaussian(1.0), (2000 + x, x[:, 0]))
    with pytest.raises(UserWarning, match="Some targets are about 150"):
        tb.fit_posterior(model, tb.Gaussian(1.0), (x, torch.full((9,), 150.0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["diabetes", "boston"])
def test_one_hidden_layer_on_a_real_table_is_good_at_the_first_call(name, request):
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    path = Path(os.environ.get("TORCH_BAYES_DATA", ""), "uci/bostonHousing/data.csv")
    if name == "diabetes":
        from sklearn.datasets import load_diabetes

        table = np.column_stack(load_diabetes(return_X_y=True))
    elif path.exists():
        table = np.loadtxt(path, delimiter=",", skiprows=1)
    else:
        pytest.skip("needs uci/bostonHousing in TORCH_BAYES_DATA")
    table = torch.tensor((table - table.mean(0)) / table.std(0)).float()
    model = nn.Sequential(nn.Linear(table.shape[1] - 1, 50), nn.Tanh(), nn.Linear(50, 1))
    samples = tb.fit_posterior(model, tb.Gaussian(1.0), (table[:, :-1], table[:, -1]), seed=0)
    assert samples.verdict.status == "good", samples.verdict
