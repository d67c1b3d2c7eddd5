"""Advice from validation data: its figures, its wording, and that following it helps."""

import copy

import pytest
import torch
from torch import nn

import torch_bayes as tb


def examples(count):
    x = torch.randn(count, 4)
    return x, torch.bernoulli((4 * x[:, 0] * x[:, 1]).sigmoid()).long()


def run(data, *, steps=600, **settings):
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
    x, y = data
    settings = {"lr": 0.02, "weight_decay": 0.05, "num_data": len(x)} | settings
    sampler = tb.AdamSGHMC(model.parameters(), warmup=steps // 2, **settings)
    with tb.Samples(model, tb.Categorical()).collect(sampler, every=steps // 40) as samples:
        for rows in torch.randint(len(x), (steps, 100)):
            sampler.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            sampler.step()
    return samples, sampler


def loss(samples, data):
    return -samples.predict(data[0]).log_prob(data[1]).mean().item()


@pytest.mark.chaotic
@pytest.mark.parametrize(
    ("start", "kind"), [({"temperature": 30.0}, "temperature"), ({"temperature": 1e-4}, "spread")]
)
def test_following_the_advice_lowers_the_loss_on_other_data(start, kind):
    train, validation, test = examples(150), examples(2000), examples(2000)
    samples, sampler = run(train, **start)
    advice, before = (
        tb.diagnose(samples, validation=validation, sampler=sampler).advice,
        loss(samples, test),
    )
    assert advice.findings[0].kind == kind
    settings = start
    for _ in range(2):
        if advice.changes:
            samples, sampler = run(train, **(settings := settings | advice.changes))
            advice = tb.diagnose(samples, validation=validation, sampler=sampler).advice
    assert loss(samples, test) < 0.95 * before


def means(values, weights=None):
    """Draws that each predict one number, with unit noise."""
    samples = tb.Samples(model := nn.Linear(1, 1), tb.Gaussian(1.0))
    for index, value in enumerate(values):
        nn.init.constant_(model.bias, value)
        samples.add(weight=1.0 if weights is None else weights[index])
    return samples


def targets(std):
    """Exact quantiles, so that nothing rests on chance."""
    return torch.zeros(999, 1), std * torch.special.ndtri(torch.arange(1, 1000) / 1000)


# Normal quantiles, in an order that gives every half of the draws the same ones.
SPREAD = 2 * [sign * z for z in targets(1.0)[1][541::83].tolist() for sign in (1, -1, -1, 1)]


@pytest.mark.parametrize(
    ("scale", "std", "kinds"),
    [(1.0, 2**0.5, []), (3.0, 1.0, ["temperature"]), (0.5, 2.5, ["spread"])],
)
def test_the_spread_is_judged_against_the_truth(scale, std, kinds):
    samples, validation = means([scale * value for value in SPREAD]), targets(std)
    advice = tb.diagnose(samples, validation=validation).advice
    assert [finding.kind for finding in advice.findings] == kinds
    assert advice.loss == pytest.approx(loss(samples, validation), rel=1e-5)
    assert advice.average == ("worse" if scale == 3 else "better")


def test_a_run_that_still_learns_needs_steps_and_a_short_one_draws():
    def kinds(*arguments, std):
        advice = tb.diagnose(means(*arguments), validation=targets(std)).advice
        return {finding.kind: finding.text for finding in advice.findings}

    assert "steps" in kinds([2.0, 1.8, 1.6, 1.4, 1.2, 1.0], std=1)
    assert "draws" in kinds([-2.0, 2.0, -1.0, 1.0, -2.0, 2.0], std=2)
    assert "hold lr constant" in kinds([-0.5, 0.5] * 3, [1, 0.8, 0.6, 0.4, 0.2, 0.1], std=2.5)["lr"]


def test_minibatch_heat_asks_for_a_lower_lr_and_not_a_lower_temperature():
    samples = means([3 * value for value in SPREAD])
    sampler = tb.SGHMC(samples.model.parameters(), 0.3, num_data=10, weight_decay=0)
    for momentum, changes in ((1.0, {"temperature": 0.1}), (5.0, {"lr": 0.1})):
        sampler.state[samples.model.bias]["momentum"] = torch.tensor([momentum])
        verdict = tb.diagnose(samples, validation=targets(1.0), sampler=sampler)
        assert verdict.advice.changes == changes


def test_good_predictions_come_first_and_the_posterior_is_kept_apart():
    samples, data = means(SPREAD), targets(2**0.5)
    sampler = tb.SGLD(samples.model.parameters(), 0.1, num_data=10, prior_precision=1.0)
    baseline = copy.deepcopy(samples.model)
    nn.init.zeros_(baseline.bias)
    options = {"sampler": sampler, "validation": targets(2**0.5), "baseline": baseline}
    verdict = tb.diagnose(samples, data, **options)
    assert (verdict.status, verdict.advice.average) == ("bad", "better")
    plain = tb.predict(baseline, data[0], samples.likelihood)
    assert verdict.advice.loss_of_one == pytest.approx(-plain.log_prob(data[1]).mean().item())
    first, second = str(verdict).split("\n\n")
    assert first.startswith("The average predicts better than your baseline")
    assert "only if you need the posterior" in " ".join(second.split())
    assert "trust" not in str(verdict)
    assert "validation=" in str(tb.diagnose(samples, data, sampler=sampler))


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (torch.zeros(3, 1), "no labels"),
        ([], "empty"),
        ((torch.zeros(2, 1) / 0, torch.ones(2)), "NaN"),
    ],
)
def test_bad_validation_data_are_named(validation, message):
    with pytest.raises(ValueError, match=message):
        tb.diagnose(means([0.0, 1.0]), validation=validation)


def test_a_class_that_is_masked_out_is_no_fault():
    def forward(model, x):
        return model(x) + torch.tensor([0.0, 0.0, -torch.inf])

    samples, data = tb.Samples(nn.Linear(4, 3), tb.Categorical(), forward=forward), examples(50)
    samples.add(), samples.add()
    assert tb.diagnose(samples, validation=data).advice.loss == pytest.approx(loss(samples, data))
