"""Averages of a few known draws, against values worked out apart."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from support import assert_within_error


def scaled(scales, weights, likelihood):
    """Samples of the model x ↦ scale·x, elementwise."""
    scales = torch.as_tensor(scales, dtype=torch.float64)
    model = nn.Module()
    model.scale = nn.Parameter(scales[0].clone())
    model.forward = lambda x: model.scale * x
    samples = tb.Samples(model, likelihood)
    for scale, weight in zip(scales, weights, strict=True):
        model.scale.data = scale
        samples.add(weight=weight)
    return samples


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


def test_classification_averages_probabilities_not_logits():
    draws = torch.tensor([[0.9, 0.1], [0.3, 0.7]], dtype=torch.float64)
    prediction = scaled(draws.log(), [3, 1], tb.Categorical()).predict(ones(1, 1))
    entropy = stats.entropy([0.75, 0.25])
    expected = entropy - 0.75 * stats.entropy([0.9, 0.1]) - 0.25 * stats.entropy([0.3, 0.7])
    assert prediction.probs.tolist() == [pytest.approx([0.75, 0.25])]
    assert prediction.entropy.tolist() == pytest.approx([entropy])
    assert prediction.mutual_information.tolist() == pytest.approx([expected])
    assert prediction.log_prob(torch.tensor([1])).tolist() == pytest.approx([math.log(0.25)])


def test_tiny_and_zero_probabilities_stay_exact():
    samples = scaled([[0, -2000], [0, -3000]], [1, 1], tb.Categorical())
    assert samples.predict(ones(1, 1)).log_prob(torch.tensor([1])) == pytest.approx(
        -2000 - math.log(2)
    )
    masked = tb.Categorical().predictive(torch.tensor([[0, 0, -math.inf]]))
    assert masked.entropy.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_sequences_probability_is_joint_over_its_tokens(batch_size):
    draws = torch.tensor([[0.9, 0.1], [0.1, 0.9]], dtype=torch.float64)
    samples = scaled(draws.log(), [1, 1], tb.Categorical())
    prediction = samples.predict(ones(3, 2, 1), batch_size=batch_size)
    labels = torch.tensor([[0, 0], [0, 1], [0, -100]])
    assert prediction.log_prob(labels).exp().tolist() == pytest.approx([0.41, 0.09, 0.5])
    assert prediction.mutual_information.shape == (3, 2)


def test_regression_moments_and_density():
    prediction = scaled([[0, 0], [4, 8]], [3, 1], tb.Gaussian([1, 2])).predict(ones(1, 1))
    assert prediction.mean.tolist() == [[1, 2]]
    assert prediction.epistemic_variance.tolist() == [[3, 12]]
    assert prediction.variance.tolist() == [[4, 16]]
    density = sum(
        weight * stats.multivariate_normal(mean, [1, 4]).pdf([1, 1])
        for weight, mean in [(0.75, [0, 0]), (0.25, [4, 8])]
    )
    assert prediction.log_prob(ones(1, 2)).tolist() == pytest.approx([math.log(density)])


def test_a_small_variance_survives_a_large_mean():
    samples = scaled([[1e9 - 1], [1e9 + 1]], [1, 1], tb.Gaussian(1))
    assert samples.predict(ones(1, 1)).epistemic_variance.item() == 1


@given(
    draws=st.lists(
        st.tuples(st.floats(-50, 50), st.floats(-4, 4), st.floats(0.01, 1)), min_size=1, max_size=4
    ),
    level=st.floats(0.01, 0.999999),
)
def test_intervals_are_the_mixtures_own_quantiles(draws, level):
    weights = [weight for *_, weight in draws]
    samples = scaled([draw[:2] for draw in draws], weights, tb.HeteroscedasticGaussian())
    lower, upper = (end.item() for end in samples.predict(ones(1, 1)).interval(level))
    parts = [(w / sum(weights), stats.norm(m, math.exp(s / 2))) for m, s, w in draws]
    tails = [sum(w * p.cdf(lower) for w, p in parts), sum(w * p.sf(upper) for w, p in parts)]
    assert tails == pytest.approx([(1 - level) / 2] * 2, rel=1e-8)


def test_every_quantity_has_the_right_gradient():
    scales, x = torch.randn(3, 2), torch.randn(2, 2, dtype=torch.float64, requires_grad=True)
    classes, values = (
        scaled(scales, [1, 2, 3], each) for each in (tb.Categorical(), tb.Gaussian(1))
    )

    def quantities(x):
        a, b = classes.predict(x, differentiable=True), values.predict(x, differentiable=True)
        return a.probs, a.mutual_information, b.variance, b.log_prob(ones(2, 2)), *b.interval(0.9)

    assert all(each.requires_grad for each in quantities(x))
    assert torch.autograd.gradcheck(quantities, x)


def test_joint_covariance_and_functions():
    samples, x = scaled([[0], [4]], [3, 1], tb.Gaussian(1)), torch.tensor([[1.0], [-2.0]]).double()
    prediction = samples.predict(x, joint=True, batch_size=1)
    assert_close(prediction.covariance, 3 * x @ x.T)
    functions = prediction.sample_functions(4000)
    assert_close(functions[:, 1], -2 * functions[:, 0])
    assert_within_error(functions, x, resolves=0.6)
    with pytest.raises(AttributeError, match="joint=True"):
        samples.predict(x).sample_functions(1)


@pytest.mark.parametrize(
    ("likelihood", "lacking"),
    [
        (tb.Categorical(), "mutual_information mean variance epistemic_variance covariance"),
        (tb.Gaussian(1), "epistemic_variance covariance probs entropy mutual_information"),
    ],
)
def test_what_one_network_lacks_raises(likelihood, lacking):
    samples = scaled([[1, 2]], [1], likelihood)
    for prediction in (
        samples.predict(ones(1, 1)),
        tb.predict(samples.model, ones(1, 1), likelihood),
    ):
        for name in lacking.split():
            with pytest.raises(AttributeError, match="This prediction has no"):
                getattr(prediction, name)


@pytest.mark.parametrize("level", [0, 1, 95, math.nan])
def test_bad_level(level):
    with pytest.raises(ValueError, match=r"such as 0\.95"):
        tb.Gaussian(1).predictive(ones(1, 1)).interval(level)


@pytest.mark.usefixtures("small_memory")
def test_results_past_the_memory_limit_are_refused():
    samples = scaled([[0], [1]], [1, 1], tb.Gaussian(1))
    with pytest.raises(MemoryError, match="covariance would take"):
        _ = samples.predict(ones(200, 1), joint=True).covariance
    for call in (samples.predict, samples.outputs):
        with pytest.raises(MemoryError, match="fewer inputs"):
            call(ones(10_000, 1))
