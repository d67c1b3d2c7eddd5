"""Draws of a model on a GPU against those of its twin on the CPU."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from support import fixed_data, mlp, needs_cuda, sgld, through_torch_save, train

pytestmark = needs_cuda
X, Y = fixed_data()
likelihoods = pytest.mark.parametrize(
    ("likelihood", "targets"), [(tb.Categorical(), Y), (tb.Gaussian([0.5, 2.0]), X[:, :2])]
)


def network(device):
    return nn.Sequential(nn.BatchNorm1d(3), mlp()).to(device)


def collected(device, likelihood, **options):
    sampler = sgld(model := network(device))
    samples, average = (
        tb.Samples(model, likelihood, **options),
        tb.RunningAverage(model, X, likelihood),
    )
    with samples.collect(sampler, every=2), average.collect(sampler, every=2):
        train(model, sampler, 10)
    return samples, average


def assert_same(actual, expected, targets):
    assert_close(actual.log_prob(targets), expected.log_prob(targets), check_device=False)


@likelihoods
@pytest.mark.parametrize("on_disk", [False, True])
def test_predictions_are_the_cpus(likelihood, targets, on_disk, tmp_path):
    samples, average = collected("cuda", likelihood, directory=tmp_path if on_disk else None)
    expected, _ = collected("cpu", likelihood)
    assert all(tensor.is_cpu for tensor in samples.stack().values())
    assert samples.outputs(X).is_cuda
    for prediction in (
        samples.predict(X, batch_size=7),
        samples.predict(X.cuda()),
        average.predict(),
    ):
        assert_same(prediction, expected.predict(X), targets)


def test_intervals_functions_and_input_gradients():
    samples, expected = (collected(device, tb.Gaussian(0.5))[0] for device in ("cuda", "cpu"))
    ours, theirs = (each.predict(X, joint=True) for each in (samples, expected))
    assert_close(
        [*ours.interval(), ours.covariance],
        [*theirs.interval(), theirs.covariance],
        check_device=False,
    )
    assert ours.sample_functions(3).shape == (3, 20, 2)
    x = X.clone().requires_grad_()
    means = (each.predict(x, differentiable=True).mean.sum() for each in (samples, expected))
    assert_close(*(torch.autograd.grad(mean, x) for mean in means))


@likelihoods
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_files_load_on_either_device(likelihood, targets, device, tmp_path):
    samples, average = collected("cuda", likelihood)
    samples.save(tmp_path / "draws")
    loaded = tb.Samples.load(tmp_path / "draws", model := network(device))
    (restored := tb.RunningAverage(model, X, likelihood)).load_state_dict(
        through_torch_save(average.state_dict())
    )
    assert_same(loaded.predict(X), samples.predict(X), targets)
    assert_same(restored.predict(), samples.predict(X), targets)


def test_a_diverged_chain_is_never_stored():
    model = mlp().cuda()
    sampler, samples = sgld(model), tb.Samples(model)
    model[0].bias.data[0] = math.nan
    with pytest.raises(tb.DivergenceError, match="by step 2"), samples.collect(sampler, every=2):
        train(model, sampler, 2)
    assert len(samples) == 0
