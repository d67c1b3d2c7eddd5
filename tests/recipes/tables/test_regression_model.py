"""The regression recipe's model, scaling and scores, against known answers."""

import math

import pytest
import torch
from scipy import stats

import torch_bayes as tb
from torch_bayes.recipes.common.scores import regression_scores
from torch_bayes.recipes.tables.model import NOISE, Networks, as_samples, summed_loss
from torch_bayes.recipes.tables.scaling import Scaling


def test_networks_side_by_side_have_the_gradients_that_they_have_alone():
    x, y, together, alone = torch.randn(7, 2), torch.randn(7, 1), Networks(2, 3), Networks(2)
    torch.nn.init.normal_(together.noise, std=0.1)
    summed_loss(together(x), y).backward()
    alone.load_state_dict(together.each()[1])
    summed_loss(alone(x), y).backward()
    for stack, own in zip(together.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(stack.grad[1:2], own.grad)


def test_the_loss_and_the_prediction_are_students_t():
    network, x, y = Networks(1), torch.zeros(25, 1), torch.linspace(1, 25, 25).unsqueeze(1)
    with torch.no_grad():
        network.mean.zero_(), network.mean_offset.fill_(1), network.noise_offset.fill_(math.log(4))
    truth = stats.t(8, loc=1, scale=2)
    expected = torch.tensor(truth.logpdf(y[:, 0].numpy())).float()

    losses = torch.stack([summed_loss(network(x[:1]), row[None]) for row in y])
    torch.testing.assert_close(-losses, expected)
    prediction = as_samples(network.each()).predict(x)
    torch.testing.assert_close(prediction.log_prob(y), expected)
    ends = [end[0].item() for end in prediction.interval(0.95)]
    assert ends == pytest.approx(truth.interval(0.95), rel=1e-5)


def test_the_chains_loss_is_the_likelihoods():
    output, y = torch.randn(7, 6), torch.randn(7, 1)
    torch.testing.assert_close(summed_loss(output, y), NOISE.loss(output, y.expand(7, 3)))


def test_the_scale_has_one_floor_in_the_loss_and_in_the_prediction():
    network, x, y = Networks(1), torch.zeros(1, 1), torch.full((1, 1), -50.0)
    with torch.no_grad():
        network.mean.zero_(), network.mean_offset.fill_(-50), network.noise_offset.fill_(-50)
    expected = pytest.approx(stats.t(8, scale=1e-3).logpdf(0), rel=1e-5)
    assert -summed_loss(network(x), y).item() == expected
    assert as_samples(network.each()).predict(x).log_prob(y).item() == expected


def test_scores_of_a_known_prediction():
    prediction, y = tb.Gaussian(1.0).predictive(torch.zeros(4, 1)), torch.tensor([0, 1.9, -2, 0.0])
    squares = (1.9**2 + 4) / 4
    assert regression_scores(prediction, y.unsqueeze(1), unit=10) == pytest.approx(
        {
            "rmse": 10 * squares**0.5,
            "log_likelihood": -squares / 2 - math.log(10 * math.sqrt(2 * math.pi)),
            "coverage": 0.75,
        }
    )


def test_scaling_forgets_units_and_keeps_far_rows_far():
    skewed, y = torch.randn(200, 1).double().mul(2).exp(), torch.randn(200).double()
    x = torch.cat([skewed, 32 + 1.8 * skewed, torch.ones_like(skewed)], 1)
    scaling = Scaling(x, y)
    seen, far = scaling.inputs(x), scaling.inputs(10 * x.amax(0, keepdim=True))[0]
    torch.testing.assert_close(seen[:, 0], seen[:, 1])
    assert (seen[:, 0].mean(), seen[:, 0].std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
    assert stats.iqr(seen[:, 0].numpy()) > 1
    assert far[0] > 3 * seen[:, 0].max()
    assert far[2] == 0
    plain = ((skewed - skewed.mean()) / skewed.std(correction=0)).float()
    expected = torch.cat([seen, plain, plain, 0 * plain], 1)
    torch.testing.assert_close(scaling.inputs(x, with_values=True), expected)
    torch.testing.assert_close(scaling.centre + scaling.unit * scaling.targets(y)[:, 0], y.float())
