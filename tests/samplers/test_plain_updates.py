"""``tb.MinibatchSampler``. test_contract.py runs one too."""

import math

import pytest
import torch
from torch import nn

import torch_bayes as tb
from own_samplers import LeimkuhlerMatthews, Underdamped
from support import assert_same_bits, assert_within_error, flat, mlp, train

COMMON = {"num_data": 20, "prior_precision": 1.0, "seed": 0}


def gaussian_draws(kind):
    """Whitened. The likelihood has precision 30 about 1, and the prior 10 about 0."""
    theta = nn.Parameter(torch.zeros(20_000))
    sampler = kind([theta], 0.25, num_data=20, prior_precision=10.0, temperature=0.5, seed=0)
    for _ in range(30):
        theta.grad = 1.5 * (theta.detach() - 1)
        sampler.step()
    return (theta.detach() - 0.75) * math.sqrt(40 / 0.5)


def test_the_manuals_sampler_is_exact_on_a_gaussian_where_sgld_is_not():
    white = gaussian_draws(LeimkuhlerMatthews)
    assert_within_error(white, 0.0, resolves=0.1)
    assert_within_error(white.square(), 1.0, resolves=0.1)
    assert_within_error(gaussian_draws(tb.SGLD).square(), 4 / 3, resolves=0.15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sghmcs_equations_give_the_fused_chain_under_cycles(dtype):
    def run(kind):
        theta = nn.Parameter(torch.ones(5, 3, dtype=dtype))
        sampler, weights = kind([theta], 1e-4, 0.8, **COMMON), []
        cycles = tb.CyclicalSteps(sampler, 4)
        for step in range(8):
            if step == 5:
                theta.data[0] = 2  # A master copy follows.
            theta.grad = torch.ones_like(theta)
            sampler.step()
            weights.append(sampler.draw_weight)
            cycles.step()
        return theta, sampler.state[theta].get("master", theta), weights

    torch.testing.assert_close(run(Underdamped), run(tb.SGHMC))


def test_each_call_gives_other_noise_and_the_first_is_the_keyed_noise():
    class Twice(tb.MinibatchSampler):
        def update(self, move):
            move.position = move.noise() * move.noise()  # Not in place.

    model = mlp()
    train(model, sampler := Twice(model.parameters(), 0.1, **COMMON), 2)
    first, second = sampler.keyed_noise(2), sampler.keyed_noise(2, draw=1)
    assert_same_bits(flat(model), torch.cat([(first[p] * second[p]).flatten() for p in first]))
    assert (flat(model) < 0).any()


def test_buffers_start_as_declared_and_a_warmup_gives_no_draw():
    class Counting(tb.MinibatchSampler):
        buffer_names, buffer_starts = ("count",), {"count": 10.0}

        def update(self, move):
            move.position = move.state["count"].add_(1)

    model = mlp()
    sampler = Counting(model.parameters(), 0.1, {"warmup": 2}, **COMMON)
    with (samples := tb.Samples(model)).collect(sampler):
        train(model, sampler, 4)
    assert samples.stack()["2.bias"].tolist() == [[[13, 13], [14, 14]]]


def test_an_undeclared_tensor_is_refused_at_once():
    class Forgetful(tb.MinibatchSampler):
        def update(self, move):
            move.state["last"] = move.noise()

    with pytest.raises(ValueError, match="Name it in buffer_names"):
        train(model := mlp(), Forgetful(model.parameters(), 0.1, **COMMON), 1)


def test_a_padding_row_stays():
    model = nn.EmbeddingBag(3, 2, padding_idx=1).bfloat16()
    sampler = LeimkuhlerMatthews(model.parameters(), 0.1, **COMMON).keep_padding(model)
    before = model.weight.detach().clone()
    model(torch.tensor([[0, 1, 2]])).sum().backward()
    sampler.step()
    assert (model.weight != before).any(1).tolist() == [True, False, True]
    assert not sampler.state[model.weight]["master"][1].any()


def test_a_divergence_is_reported():
    theta = nn.Parameter(torch.ones(1))
    sampler, theta.grad = LeimkuhlerMatthews([theta], 0.1, **COMMON), torch.tensor([math.inf])
    with pytest.warns(RuntimeWarning, match="by step 1"):
        sampler.step()
    assert sampler.diverged_at == 1
