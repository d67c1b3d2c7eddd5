"""Draws of part of a model, and BatchNorm's statistics for each draw."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from support import assert_same_bits, fixed_data, flat, mlp, sgld, through_torch_save, train

X, Y = fixed_data()
HEAD = ["2.weight", "2.bias"]


def head_draws(model, *, freeze=True, chain=0, **options):
    model[0].requires_grad_(not freeze)
    samples = tb.Samples(model, tb.Categorical(), **options)
    with samples.collect(sampler := sgld(model if freeze else model[2], chain=chain), every=2):
        train(model, sampler, 6)
    return samples


@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "not in the sampler"])
def test_only_the_head_is_stored_and_nothing_is_lost(freeze, tmp_path):
    samples = head_draws(mlp(), freeze=freeze, directory=tmp_path / "draws")
    whole = head_draws(mlp(), freeze=freeze, keep="all")
    samples.save(tmp_path / "file")
    for path in (tmp_path / "file", *(tmp_path / "draws").glob("*.safetensors")):
        assert safetensors.torch.load_file(path).keys() == {f"model.{name}" for name in HEAD}
    assert (list(samples.stack()), len(whole.stack())) == (HEAD, 4)
    restored = tb.Samples(mlp())
    restored.load_state_dict(through_torch_save(head_draws(mlp(), freeze=freeze).state_dict()))
    loaded = [tb.Samples.load(tmp_path / source, mlp()) for source in ("file", "draws")]
    for each in (samples, restored, tb.Samples.merge([samples]), *loaded):
        assert_same_bits([each.outputs(X), each[0]], [whole.outputs(X), whole[0]])
    assert list(samples.subset(2).stack()) == HEAD
    assert_close(
        tb.Samples.load(tmp_path / "file", mlp().double())[0]["0.bias"].float(), mlp()[0].bias
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[3, 1].copy_(weight[3, 1].nextafter(torch.tensor(9.0))),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: weight.neg_(),
    ],
    ids=["one bit", "order", "signs"],
)
def test_other_fixed_weights_are_refused_until_the_right_ones_are_back(change, tmp_path):
    samples = head_draws(model := mlp(), directory=tmp_path / "draws")
    samples.save(tmp_path / "file")
    expected = samples.outputs(X)
    change(model[0].weight.data)
    for call in (
        lambda: samples.predict(X),
        lambda: samples[0],
        samples.add,
        lambda: tb.Samples.load(tmp_path / "file", model),
        lambda: tb.Samples.load(tmp_path / "draws", model),
        lambda: head_draws(model, directory=tmp_path / "draws"),
    ):
        with pytest.raises(ValueError, match=r"0\.weight is not what it was.*keep=\"all\""):
            call()
    model.load_state_dict(mlp().state_dict())
    assert_same_bits(samples.outputs(X), expected)


def test_weights_that_another_optimizer_moves_are_stored():
    model = mlp()
    sampler, optimizer = sgld(model[2]), torch.optim.SGD(model[0].parameters(), 0.1)
    with (samples := tb.Samples(model)).collect(sampler, every=2):
        for _ in range(4):
            train(model, sampler, 1)
            optimizer.step()
    assert samples.stack()["0.bias"].diff(dim=1).all()


def test_a_model_that_is_all_frozen_is_stored_whole():
    (samples := tb.Samples(mlp().requires_grad_(False))).add()
    assert len(samples.stack()) == 4
    with pytest.raises(ValueError, match="keep must be"):
        tb.Samples(mlp(), keep="head")


def test_merging_heads_on_different_bodies_stores_the_bodies():
    parts = [head_draws(mlp(seed=chain), chain=chain) for chain in (0, 1)]
    expected = torch.cat([part.outputs(X) for part in parts])
    assert_same_bits(tb.Samples.merge(parts).outputs(X), expected)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Linear(3, 4), nn.Dropout(), nn.BatchNorm1d(4)
        self.layers = nn.Sequential(*first, nn.Tanh(), nn.Linear(4, 2), nn.BatchNorm1d(2))

    def forward(self, x):
        return self.layers(x)


def normalised_draws():
    samples = tb.Samples(model := Normalised(), tb.Categorical())
    with samples.collect(sampler := sgld(model), every=3):
        train(model, sampler, 9)
    return samples


BATCHES = {
    "tensor": lambda: X,
    "mappings": lambda: [
        {"x": x, "labels": y} for x, y in zip(X.split(7), Y.split(7), strict=True)
    ],
    "loader": lambda: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 19),
    "sorted iterator": lambda: iter(X[X[:, 0].argsort()].split(3)),
}


@pytest.mark.parametrize("data", BATCHES.values(), ids=BATCHES)
def test_each_draw_gets_the_exact_statistics_of_its_own_weights_without_dropout(data):
    samples = normalised_draws()
    before = copy.deepcopy([samples.stack(), samples.model.state_dict()])
    result = samples.with_batch_norm_from(data())
    for draw in result:
        inputs = X @ draw["layers.0.weight"].T + draw["layers.0.bias"]
        assert_close(draw["layers.2.running_mean"], inputs.mean(0))
        assert_close(draw["layers.2.running_var"], inputs.var(0))
    assert_same_bits([samples.stack(), samples.model.state_dict()], before)
    assert_same_bits(result.weights, samples.weights)
    assert all(module.training for module in samples.model.modules())


def test_on_one_batch_deeper_layers_match_torchs_own_estimate(tmp_path):
    samples, twin = normalised_draws(), Normalised()
    twin.layers[1].p = 0
    samples.with_batch_norm_from(X, directory=tmp_path)
    for draw, actual in zip(samples, tb.Samples.load(tmp_path, twin), strict=True):
        twin.load_state_dict(draw)
        torch.optim.swa_utils.update_bn([X], twin)
        assert_close(actual, twin.state_dict())


def test_images_are_pooled_over_their_pixels():
    images = torch.randn(5, 2, 3, 3).contiguous(memory_format=torch.channels_last)
    (samples := tb.Samples(nn.BatchNorm2d(2))).add()
    draw = samples.with_batch_norm_from(images, batch_size=2)[0]
    assert_close(draw["running_var"], images.var((0, 2, 3)))


def test_mistakes_in_estimating_statistics_change_nothing():
    samples = normalised_draws()
    before = flat(samples.model)
    for data, message in [(X[:1], "more than one value"), ([], "no inputs"), (X / 0, "NaN")]:
        with pytest.raises(ValueError, match=message):
            samples.with_batch_norm_from(data)
    assert_same_bits(flat(samples.model), before)
    with pytest.raises(ValueError, match="no BatchNorm"):
        head_draws(mlp()).with_batch_norm_from(X)
