"""The batch adapter, as ``tb.predict`` uses it."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import fixed_data, mlp

X, Y = fixed_data()


class Keywords(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.network, self.wrap = mlp(), wrap

    def forward(self, *, features, scale, names):
        assert len(names) == len(features)
        return self.wrap(logits=self.network(features * scale))


def probs(model, data, **options):
    return tb.predict(model, data, tb.Categorical(), **options).probs


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: X,
        lambda: (X, Y),
        lambda: (X,),
        lambda: list(X.split(7)),
        lambda: zip(X.split(7), Y.split(7), strict=True),
        lambda: DataLoader(TensorDataset(X, Y), 7),
        lambda: DataLoader(TensorDataset(X), 7),
    ],
)
def test_every_form_of_data_gives_the_same_prediction(make, batch_size):
    assert_close(probs(mlp(), make(), batch_size=batch_size), mlp()(X).softmax(1))


@pytest.mark.parametrize("wrap", [dict, types.SimpleNamespace])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_mapping_goes_in_as_keywords_without_its_labels(wrap, batch_size):
    batch = {"features": X, "scale": torch.tensor(2.0), "names": ["a"] * 20, "labels": Y}
    assert_close(probs(Keywords(wrap), batch, batch_size=batch_size), mlp()(2 * X).softmax(1))
    assert "labels" in batch


def test_forward_overrides_the_call():
    actual = probs(mlp(), ((X, X), Y), forward=lambda model, x: model(x[0] + x[1]), batch_size=6)
    assert_close(actual, mlp()(2 * X).softmax(1))


def test_batches_move_to_the_models_device():
    assert probs(mlp().to("meta"), (X, Y)).device.type == "meta"


def test_predicts_in_eval_mode_and_restores_each_mode_even_after_an_error():
    model = nn.Sequential(
        mlp(), nn.Dropout(), nn.BatchNorm1d(2).eval(), nn.Sequential(nn.Dropout())
    )
    model[3].eval()[0].train()
    modes = [module.training for module in model.modules()]
    actual = probs(model, X)
    with pytest.raises(RuntimeError):
        probs(model, X[:, :2])
    assert [module.training for module in model.modules()] == modes
    assert_close(actual, model.eval()(X).softmax(1))


def test_gradients_reach_x_only_on_request():
    x = X.clone().requires_grad_()
    assert not probs(mlp(), x).requires_grad
    both = probs(mlp(), x, differentiable=True), mlp()(x).softmax(1)
    assert_close(*(torch.autograd.grad(each[:, 0].sum(), x) for each in both))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TensorDataset(X, Y), {}, "wrap it in a DataLoader"),
        (np.zeros((2, 3)), {}, "torch.as_tensor"),
        ((X, Y.numpy()), {}, "torch.as_tensor"),
        (3, {}, "not int"),
        ([], {}, "no inputs"),
        ((X, X, Y), {}, "has 3 parts"),
        ((X, Y[:5]), {"batch_size": 2}, "one example a row"),
        (X, {"batch_size": 0}, "batch_size"),
        (X, {"forward": lambda model, x: (model(x), 0)}, "returned a tuple"),
        (X, {"joint": True}, "for regression"),
        ([X.view(2, 10, 3), X.view(4, 5, 3)], {}, "Pad them"),
    ],
)
def test_bad_data(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        probs(mlp(), data, **options)


def test_a_likelihood_class_in_place_of_an_instance():
    with pytest.raises(TypeError, match="must be an instance"):
        tb.predict(mlp(), X, tb.Categorical)
