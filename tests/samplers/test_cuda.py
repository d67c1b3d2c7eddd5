"""Samplers on a GPU: the CPU's chain, no waiting for the device, and CUDA graphs."""

import contextlib
import copy
import functools
import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from support import (
    assert_same_bits,
    assert_within_error,
    fixed_data,
    flat,
    mlp,
    needs_cuda,
    run_python,
    train,
)
from torch_bayes.kernels import choose_kernel, stream_key
from torch_bayes.kernels.noise import keyed_normal

pytestmark = needs_cuda


@pytest.fixture(params=[tb.SGLD, tb.SGHMC])
def make(request):
    return functools.partial(request.param, lr=0.02, num_data=20, prior_precision=1.0, seed=3)


def on_gpu(lr):
    return torch.tensor(lr, dtype=torch.float64, device="cuda")


@contextlib.contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def whole_step(model, sampler):
    x, y = (tensor.cuda() for tensor in fixed_data())
    x = x.to(next(model.parameters()))

    def step():
        sampler.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        sampler.step()

    return step


def test_triton_is_the_default():
    assert choose_kernel("cuda", None).__module__ == "torch_bayes.kernels.cuda"


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("prior", [1.0, torch.tensor([2.0])], ids=["number", "tensor"])
def test_the_chain_is_the_cpus(make, fused, prior):
    models = [mlp(), mlp().cuda()]
    for model in models:
        train(model, make(model.parameters(), fused=fused, prior_precision=prior), 20)
    assert_close(flat(models[1]).cpu(), flat(models[0]), rtol=0, atol=1e-5)


def test_one_sampler_may_span_devices_and_layouts(make):
    values = torch.randn(2, 2, 3, 4, 5)
    plain = [nn.Parameter(each.clone()) for each in values]
    mixed = [nn.Parameter(values[0].clone())]
    mixed.append(nn.Parameter(values[1].cuda().contiguous(memory_format=torch.channels_last)))
    for params in (plain, mixed):
        sum(param.square().sum().cpu() for param in params).backward()
        make(params).step()
    assert_close(mixed, plain, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gaussian_is_sampled_with_its_variance(make, dtype):
    theta = nn.Parameter(torch.full((100_000,), 0.5, dtype=dtype, device="cuda"))
    theta.grad = torch.zeros_like(theta)
    sampler = make([theta], lr=0.01, num_data=100, prior_precision=25.0)
    for _ in range(4000):
        sampler.step()
    assert_within_error(theta, 0)
    assert_within_error(25 * theta.double() ** 2, 1, resolves=0.05)


@pytest.mark.real_gpu
def test_elements_past_two_billion_get_their_own_noise():
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")
    size = 2**31 + 5000
    theta = nn.Parameter(torch.zeros(size, device="cuda"))
    theta.grad = torch.zeros_like(theta)
    tb.SGLD([theta], 0.5, num_data=1, weight_decay=0, seed=1).step()
    expected = keyed_normal(stream_key(1, 0, 0), 1, 10_000, start=size - 10_000)
    assert_close(theta[-10_000:].detach().cpu(), expected, rtol=0, atol=3e-6)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("lr", [float, on_gpu])
def test_steps_after_the_first_never_wait_for_the_device(make, fused, lr):
    model = mlp().cuda()
    step = whole_step(model, sampler := make(model.parameters(), lr=lr(0.02), fused=fused))
    step()
    with waiting_is_an_error():
        step()
    assert sampler.steps_taken == 2


@pytest.mark.parametrize(
    ("dtype", "fused"), [(torch.float32, True), (torch.float32, False), (torch.bfloat16, True)]
)
def test_each_replay_draws_new_noise_and_follows_the_schedule(make, dtype, fused):
    model, twin = mlp().to("cuda", dtype), mlp().to("cuda", dtype)
    sampler = make(model.parameters(), lr=on_gpu(0.02), fused=fused)
    scheduler, step = tb.PolynomialDecay(sampler, 2.0), whole_step(model, sampler)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(9):
        scheduler.step()
        graph.replay()
    eager = make(twin.parameters(), fused=fused)
    train(twin, eager, 10, tb.PolynomialDecay(eager, 2.0))
    assert_close(flat(model), flat(twin))
    assert sampler.steps_taken == 10


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_that_would_repeat_its_noise_is_refused(make):
    model = mlp().cuda()
    train(model, sampler := make(model.parameters()), 1)
    with pytest.raises(RuntimeError, match="same noise"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        sampler.step()


@pytest.mark.parametrize("lr", [float, on_gpu])
def test_checkpoints_and_copies_resume_bit_for_bit(make, lr, tmp_path):
    model, resumed = mlp().cuda(), mlp(seed=9).cuda()
    train(model, sampler := make(model.parameters(), lr=lr(0.02)), 5)
    tb.save_checkpoint({"model": model.state_dict(), "own": sampler.state_dict()}, tmp_path / "c")
    twin, twin_sampler = copy.deepcopy((model, sampler))
    saved, loaded = tb.load_checkpoint(tmp_path / "c"), make(resumed.parameters(), lr=lr(0.5))
    resumed.load_state_dict(saved["model"])
    loaded.load_state_dict(saved["own"])
    for pair in [(model, sampler), (twin, twin_sampler), (resumed, loaded)]:
        train(*pair, 5)
    assert_same_bits([flat(twin), flat(resumed)], [flat(model)] * 2)
    assert loaded.steps_taken == twin_sampler.steps_taken == 10
    assert_same_bits(loaded.param_groups[0]["lr"], lr(0.02))  # Still where a graph can read it.


def test_autograd_notices_the_update(make):
    theta = nn.Parameter(torch.ones(3, device="cuda"))
    stale, theta.grad = theta.square().sum(), torch.ones_like(theta)
    make([theta]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.real_gpu
def test_without_a_c_compiler_the_default_falls_back_and_says_so_once(tmp_path):
    code = """
import warnings, torch, torch_bayes as tb
theta = torch.zeros(100_000, device="cuda", requires_grad=True)
theta.grad = torch.zeros_like(theta)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for seed in range(2):
        tb.SGLD([theta], 0.5, num_data=1, weight_decay=0, seed=seed).step()
print(sum("Using plain torch" in str(w.message) for w in caught), round(theta.var().item(), 1))
"""
    broken = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path)}
    assert run_python(code, env=os.environ | broken).split() == ["1", "2.0"]
