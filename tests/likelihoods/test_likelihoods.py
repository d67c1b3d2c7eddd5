import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions
from torch.nn import functional
from torch.testing import assert_close

import torch_bayes as tb

leading_shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3)


def cases(shape, size):
    """Each likelihood with an output, a target and torch's own log-probability of each token."""
    output, target, log_variance = torch.randn(3, *shape, size, dtype=torch.float64)
    std, bits = torch.rand(size).double() + 0.1, (target > 0).double()
    logits, labels = torch.randn(*shape, size + 1).double(), torch.randint(size + 1, shape)
    yield (
        tb.Categorical(),
        logits,
        labels,
        distributions.Categorical(logits=logits).log_prob(labels),
    )
    yield (
        tb.Bernoulli(),
        output,
        bits,
        distributions.Bernoulli(logits=output).log_prob(bits).sum(-1),
    )
    yield (
        tb.Gaussian(std),
        output,
        target,
        distributions.Normal(output, std).log_prob(target).sum(-1),
    )
    expected = distributions.Normal(output, (log_variance / 2).exp()).log_prob(target).sum(-1)
    yield tb.HeteroscedasticGaussian(), torch.cat([output, log_variance], -1), target, expected


@given(shape=leading_shapes, size=st.integers(1, 3))
def test_loss_and_log_prob_match_torch_distributions(shape, size):
    for likelihood, output, target, expected in cases(shape, size):
        assert_close(likelihood.loss(output, target), -expected.mean())
        assert_close(likelihood(output, target), -expected.mean())
        by_example = expected.reshape(shape[0], -1).sum(1)
        assert_close(likelihood.predictive(output).log_prob(target), by_example)


def test_a_column_and_a_vector_of_targets_are_the_same():
    for likelihood, output, target, expected in cases([5], 1):
        for shaped in (target.view(5), target.view(5, 1)):
            assert_close(likelihood.loss(output, shaped), -expected.mean())
            assert_close(likelihood.predictive(output).log_prob(shaped), expected)
            if output.shape[1] == 1:
                assert_close(likelihood.loss(output[:, 0], shaped), -expected.mean())


@pytest.mark.parametrize("shape", [(), (1,), (4,), (1, 2), (2, 5), (5, 3), (5, 5)])
def test_no_other_shape_is_broadcast(shape):
    for likelihood, output, target, _ in cases([5], 2):
        with pytest.raises(ValueError, match="targets have shape"):
            likelihood.loss(output, target.new_zeros(shape))
        with pytest.raises(ValueError, match="targets have shape"):
            likelihood.predictive(output).log_prob(target.new_zeros(shape))


def test_ignored_tokens_count_for_nothing():
    logits, labels = torch.randn(2, 3, 4), torch.tensor([[0, -100, 2], [-100, -100, 1]])
    losses = functional.cross_entropy(logits.mT, labels, reduction="none")
    assert_close(tb.Categorical().loss(logits, labels), losses.sum() / 3)
    assert_close(tb.Categorical().predictive(logits).log_prob(labels), -losses.sum(1))
    assert tb.Categorical().loss(logits, torch.full((2, 3), -100)) == 0
    assert tb.Bernoulli().loss(torch.zeros(2), torch.tensor([1, -100])) == pytest.approx(
        math.log(2)
    )


def test_mse_loss_implies_a_noise_sd_of_root_half_d():
    output, target = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3)
    losses = functional.mse_loss(output, target), tb.Gaussian(math.sqrt(1.5)).loss(output, target)
    assert_close(*(torch.autograd.grad(loss, output) for loss in losses))


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_one_bernoulli_logit_gives_two_classes(shape):
    logits = torch.tensor([-200.0, 0.0, 1.0])
    prediction = tb.Bernoulli().predictive(logits.view(shape))
    assert_close(prediction.probs, torch.stack([1 - logits.sigmoid(), logits.sigmoid()], 1))
    assert prediction.log_prob(torch.ones(3, dtype=torch.bool))[0] == -200


@pytest.mark.parametrize(
    ("likelihood", "output", "target", "message"),
    [
        (tb.Categorical(), (2, 1), [0, 0], "use tb.Bernoulli"),
        (tb.Categorical(), (2, 3), [0, 3], "label 3 is not one of the 3 classes"),
        (tb.Categorical(), (2, 3), [0, -1], "label -1"),
        (tb.Categorical(), (2, 3), [0.5, 1], "whole numbers"),
        (tb.Bernoulli(), (2, 1), [-1, 1], "labels of ±1"),
        (tb.Gaussian([1, 2]), (2, 1), [0, 0], "std has 2 values"),
        (tb.Gaussian(1), (), [0], "one row for each example"),
        (tb.HeteroscedasticGaussian(), (2, 3), [0, 0], "D means and then D log variances"),
    ],
)
def test_bad_outputs_and_targets(likelihood, output, target, message):
    with pytest.raises(ValueError, match=message):
        likelihood.loss(torch.zeros(output), torch.tensor(target))


@pytest.mark.parametrize("std", [0, -1, math.nan, [], [[1.0]], torch.ones(1, requires_grad=True)])
def test_bad_std(std):
    with pytest.raises(ValueError, match="std"):
        tb.Gaussian(std)
