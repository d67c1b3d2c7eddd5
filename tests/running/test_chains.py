"""Each way of running chains, against the loop that a user would write and a closed form."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, fixed_data, mlp, needs_cuda
from torch_bayes.compiling import effort, replay, tracing
from torch_bayes.data import minibatches
from torch_bayes.running.shuffling import Shuffle

X, Y = fixed_data()
CPU = torch.device("cpu")


def by_hand(model, batches, chains=2, sampler_class=tb.SGHMC, scheduler=None, **settings):
    """Twelve steps of each chain in an ordinary loop. ``batches(chain)`` lists its minibatches."""
    parts = []
    for chain in range(chains):
        own = copy.deepcopy(model)
        device = next(own.parameters()).device
        settings = {"num_data": 20, "prior_precision": 1.0, "seed": 5} | settings
        sampler = sampler_class(own.parameters(), 0.01, chain=chain, **settings)
        schedule = scheduler and scheduler(sampler)
        with tb.Samples(own, tb.Categorical()).collect(sampler, every=3) as samples:
            for x, y in batches(chain)[:12]:
                sampler.zero_grad()
                samples.likelihood.loss(own(x.to(device)), y.to(device)).backward()
                sampler.step()
                if schedule:
                    schedule.step()
        parts.append(samples)
    return tb.Samples.merge(parts)


def whole(chain):
    return [(X, Y)] * 12


def shuffled(chain):
    return [(X[rows], Y[rows]) for rows in Shuffle(1, 3, 20, 6, CPU).rows(0, 12)[:, chain]]


def assert_same_draws(actual, expected, tolerance=1e-5):
    assert (actual.chains, actual.steps) == (expected.chains, expected.steps)
    assert_close(actual.weights, expected.weights)
    assert_close(actual.stack(), expected.stack(), rtol=0, atol=tolerance)


class Counting(nn.Module):
    """Replaces its buffer, where BatchNorm changes its own in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x + 0.01 * self.calls


class Wrapped(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.net, self.call = mlp(), call

    def forward(self, x):
        return self.call(self.net, x)


def awkward_model():
    """Buffers of both kinds, a layer used twice, and a frozen one."""
    twice, frozen = nn.Linear(2, 2), nn.Linear(3, 3).requires_grad_(False)
    return nn.Sequential(frozen, mlp(), nn.Tanh(), nn.BatchNorm1d(2), twice, Counting(), twice)


@pytest.mark.parametrize("compile", [False, None], ids=["eager", "traced"])
@pytest.mark.parametrize("chains", [1, 3])
def test_each_chain_is_the_loop_that_a_user_would_write(run, traced, device, chains, compile):
    model = awkward_model().to(device)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"chains": chains, "scheduler": tb.PolynomialDecay}
    samples = run(model, batch_size=6, compile=compile, **options)
    assert_same_bits(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(param.grad is None for param in model.parameters())
    assert_same_draws(samples, by_hand(model, shuffled, **options), 1e-4)


@pytest.mark.parametrize(
    ("device", "chains"),
    [
        pytest.param("cpu", 1, marks=pytest.mark.slow),
        pytest.param("cpu", 3, marks=pytest.mark.slow),
        pytest.param("cuda", 1, marks=needs_cuda),
        pytest.param("cuda", 3, marks=needs_cuda),
    ],
)
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_compiled_chains_are_that_loop_too(run, device, chains):
    model, options = awkward_model().to(device), {"chains": chains, "scheduler": tb.PolynomialDecay}
    samples = run(model, batch_size=6, compile=True, **options)
    assert_same_draws(samples, by_hand(model, shuffled, **options), 1e-4)


@pytest.mark.parametrize("fused", [None, False])
def test_a_tensor_prior_and_plain_torch_are_batched_too(run, traced, device, fused):
    model = nn.Linear(3, 2, bias=False).to(device)
    settings = {"prior_precision": torch.tensor([1.0, 30.0, 200.0]), "fused": fused}
    samples = run(model, sampler=lambda p: tb.SGLD(p, 0.01, num_data=20, seed=5, **settings))
    assert_same_draws(samples, by_hand(model, whole, sampler_class=tb.SGLD, **settings))


def test_16_bit_weights_keep_their_master_copy(run, traced, device):
    model = nn.Linear(1, 1, bias=False).to(device, torch.bfloat16)
    model.weight.data.fill_(1.5)
    ones = torch.ones(4, 1, dtype=torch.bfloat16)
    samples = run(
        model,
        (ones, ones),
        tb.Gaussian(1.0),
        sampler=lambda params: tb.SGLD(params, 1e-3, num_data=1, weight_decay=0, temperature=0),
        steps=200,
        every=200,
    )
    expected = torch.full((2,), 1 + 0.5 * 0.999**200)  # Each step is less than half a rounding.
    assert_close(samples.stack()["weight"].flatten().float(), expected, rtol=0, atol=2**-7)


def test_batches_of_unlike_shapes_and_mappings(run, traced, device):
    model, parts = mlp().to(device), list(zip(X.split(6), Y.split(6), strict=True))
    expected = by_hand(model, lambda chain: 3 * parts)
    assert_same_draws(run(model, parts), expected)
    mappings = [{"features": x, "mask": None, "labels": y} for x, y in parts]
    assert_same_draws(run(model, mappings, forward=lambda net, x: net(x["features"])), expected)


def test_one_chain_reads_an_iterator_from_its_first_batch(run):
    samples = run(mlp(), iter(shuffled(0)), chains=1)
    assert_same_draws(samples, by_hand(mlp(), shuffled, chains=1))


@pytest.mark.parametrize("source", ["tensors", "loader"])
def test_at_temperature_zero_only_their_own_minibatches_part_the_chains(run, source):
    def final(data, **options):
        def sampler(params):
            return tb.SGLD(params, 0.1, num_data=20, weight_decay=0, temperature=0)

        return run(mlp(), data, sampler=sampler, **options).stack()["0.bias"][:, -1]

    assert_close(*final((X, Y)))
    loader = DataLoader(TensorDataset(X, Y), 5, shuffle=True)
    first, second = final(loader) if source == "loader" else final((X, Y), batch_size=5)
    assert (first != second).all()


def test_dropout_differs_between_chains_and_steps_and_follows_the_seed(run, traced, device):
    model = nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout(0.5)).to(device)

    def masks(seed):
        samples = run(
            model,
            (torch.ones(1, 1), torch.full((1, 64), 1e3)),
            tb.Gaussian(1.0),
            sampler=lambda params: tb.SGLD(params, 1e-3, num_data=1, weight_decay=0, temperature=0),
            every=1,
            seed=seed,
        )
        return samples.stack()["0.weight"].diff(dim=1).flatten(0, 1) != 0

    first = masks(1)
    assert len(first.unique(dim=0)) == 22
    assert torch.equal(masks(1), first)
    assert not torch.equal(masks(2), first)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


# Whether torch can batch or trace an LSTM depends on the device and the version.
@pytest.mark.filterwarnings("ignore:.*(performance drop|which is slower|contiguous chunk)")
@pytest.mark.parametrize("chains", [1, 2])
def test_an_lstm(run, traced, device, chains):
    model = Recurrent().to(device)
    assert_same_draws(run(model, chains=chains), by_hand(model, whole, chains=chains), 1e-4)


def branching(net, x):
    return net(x) if net(x).abs().max() < 100 else -net(x)


def checkpointed(net, x):
    return checkpoint(net, x, use_reentrant=False)


@pytest.mark.parametrize("call", [branching, checkpointed])
def test_a_model_that_cannot_be_batched_runs_in_turn_and_says_why(run, traced, device, call):
    model = Wrapped(call).to(device)
    with pytest.warns(UserWarning, match=r"cannot be batched.*\(.+\)\. Its chains run in turn"):
        samples = run(model, batch_size=6)
    assert_same_draws(samples, by_hand(model, shuffled))
    with pytest.raises(RuntimeError, match=r"cannot be batched.*compile=None"):
        run(model, compile=True)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (branching, "."),
        (lambda net, x: net(x) * (random.random() < 2), "Python's or NumPy's generator"),
        (lambda net, x: net(x) + net(x)[x[:, 0] > 0].sum(), "depends on the data"),
    ],
)
def test_what_a_trace_would_freeze_runs_eagerly_and_says_why(run, traced, device, call, reason):
    model = Wrapped(call).to(device)
    with pytest.warns(UserWarning, match=f"cannot be traced.*{reason}.*runs eagerly"):
        samples = run(model, batch_size=6, chains=1)
    assert_same_draws(samples, by_hand(model, shuffled, chains=1))


@pytest.mark.parametrize("values", [range(1000), torch.arange(1000.0).unbind()])
def test_a_model_that_counts_in_python_is_not_traced(run, traced, values):
    calls = iter(values)
    with pytest.warns(UserWarning, match="does not do the same at each call"):
        run(Wrapped(lambda net, x: net(x) + next(calls)), chains=1)


def test_compiling_leaves_the_validation_of_distributions_on(monkeypatch):
    def first_use(traced, **options):
        torch.distributions.Distribution.set_default_validate_args(False)
        return traced

    monkeypatch.setattr(torch, "compile", first_use)
    tracing.accelerated(lambda x: [x + 1], [torch.ones(1)], tracing.Level.COMPILED, required=True)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)


def test_a_compiler_that_fails_leaves_the_trace(run, monkeypatch):
    def fail(*_, **__):
        raise OSError("no C++ compiler")

    monkeypatch.setattr("torch_bayes.compiling.tracing._STEPS_TO_TRACE", 0)
    for name in ("_LEAST_SECONDS", "_COMPILE_SECONDS"):
        monkeypatch.setattr(effort, name, -math.inf)
    monkeypatch.setattr(effort, "_MARGIN", math.inf)
    monkeypatch.setattr(torch, "compile", fail)
    with pytest.warns(UserWarning, match=r"cannot be compiled \(no C\+\+ compiler\)"):
        assert_same_draws(run(mlp()), by_hand(mlp(), whole))


@pytest.mark.parametrize(
    "compile", [False, None, pytest.param(True, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_independent_chains_reach_the_posterior_of_a_linear_model(run, traced, device, compile):
    x = torch.randn(40, 2) @ torch.tensor([[1.0, 0.4], [0.0, 0.8]])
    y = x @ torch.tensor([0.5, -0.5]) + 0.5 * torch.randn(40)
    covariance = (x.T @ x / 0.25 + 20 * torch.eye(2)).inverse()
    # With exact gradients SGHMC has a Gaussian's variance at any lr, and here mixes in 20 steps.
    samples = run(
        nn.Linear(2, 1, bias=False).to(device),
        (x, y),
        tb.Gaussian(0.5),
        sampler=lambda params: tb.SGHMC(params, 0.05, 0.5, num_data=40, prior_precision=20.0),
        steps=150,
        every=150,
        chains=4000,
        compile=compile,
    )
    centred = samples.stack()["weight"].view(-1, 2) - covariance @ x.T @ y / 0.25
    white = centred @ torch.linalg.cholesky(covariance).inverse().T
    assert_within_error(white, 0, resolves=0.15)
    assert_within_error(white[:, None] * white[:, :, None], torch.eye(2), resolves=0.22)
    assert_within_error(white[::2] * white[1::2], 0, resolves=0.22)


@needs_cuda
def test_blocks_are_replayed_and_give_the_bits_of_launched_ones(run, traced, monkeypatch):
    replays, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(original(g)))
    model = nn.Sequential(nn.Dropout(0.2), mlp()).cuda()
    options = {"steps": 240, "every": 60, "batch_size": 6, "scheduler": tb.PolynomialDecay}
    replayed = run(model, **options).stack()
    assert len(replays) == 10  # Blocks of 25, 25 and 10 steps, but for the first of each length.
    monkeypatch.setattr(replay.Replay, "_capture", lambda *_: None)
    assert_same_bits(replayed, run(model, **options).stack())


@needs_cuda
def test_a_step_that_cannot_be_captured_is_launched_and_says_so(run, traced):
    shift = torch.ones(2)
    model = Wrapped(lambda net, x: net(x) + shift.to(x.device)).cuda()
    with pytest.warns(UserWarning, match="cannot be captured"):
        samples = run(model)
    assert_same_draws(samples, by_hand(model, whole))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device="cuda").isfinite().all()


@needs_cuda
def test_data_too_large_for_the_gpu_stay_on_the_host(run, traced, monkeypatch):
    monkeypatch.setattr(minibatches, "_SHARE_FOR_DATA", 0)
    assert minibatches.on_device((X, Y), 20, torch.device("cuda", 0)) is None
    assert_same_draws(run(mlp().cuda(), batch_size=20), by_hand(mlp(), whole))


@needs_cuda
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("chains", [1, 2])
def test_convolutions_and_attention_are_replayed(run, traced, chains):
    attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    front = nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 2, padding=3, bias=False), nn.BatchNorm1d(4)
    model = nn.Sequential(*front, attention, nn.Flatten(), nn.Linear(32, 2)).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_draws(run(model, chains=chains), by_hand(model, whole, chains=chains), 1e-3)
