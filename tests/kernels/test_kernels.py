"""The fused kernel against the reference, and what it must leave alone."""

import os
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_bayes as tb
from kernel_cases import (
    BOUNDS,
    RULE,
    after_whole_and_shards,
    assert_adapts_and_reflects_as_reference,
    assert_converts_as_torch_does,
    assert_master_moves_as_float32,
)
from support import assert_same_bits, mlp, run_python, sgld, train
from torch_bayes import kernels
from torch_bayes.kernels import Rule, Update, cpu, reference, stream_key, stream_keys, threads


def run(kernel, sizes, dtype=torch.float32, momentum=True, rule=RULE, key=7, step=2):
    """Every tensor afterwards, with a margin on each side that the kernel must not touch."""
    generator = torch.Generator().manual_seed(0)
    blocks = [torch.randn(3, size + 10, dtype=dtype, generator=generator) for size in sizes]
    inner = [block[:, 5:-5] for block in blocks]
    updates = [Update(x, g, p if momentum else None, 0.1, rule, key) for x, g, p in inner]
    assert kernel.apply(updates, step)
    return blocks


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@given(
    sizes=st.lists(
        st.integers(0, 9) | st.sampled_from([255, 256, 257, 16_385, 70_001]), max_size=4
    ),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    momentum=st.booleans(),
    noise=st.sampled_from([0.0, 0.7]),
    key=st.integers(0, 2**64 - 1),
    step=st.integers(0, 2**63),
)
def test_fused_matches_reference(sizes, dtype, momentum, noise, key, step):
    arguments = (sizes, dtype, momentum, RULE._replace(noise=noise), key, step)
    tolerance = 1e-14 if dtype == torch.float64 and not noise else 3e-6
    torch.testing.assert_close(
        run(cpu, *arguments), run(reference, *arguments), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("momentum", [False, True])
@pytest.mark.parametrize("adapted", [False, True, "coupled", "decoupled"])
@pytest.mark.parametrize("bounds", BOUNDS)
def test_adapting_and_reflecting_match_the_reference(momentum, adapted, bounds):
    for step in (1, 2, 3, 4):
        assert_adapts_and_reflects_as_reference(cpu, momentum, adapted, bounds, step)


@pytest.mark.parametrize("kernel", [cpu, reference])
def test_a_step_bounces_as_often_as_it_needs(kernel):
    position, grad = torch.zeros(2, 6, dtype=torch.float64)
    momentum = torch.tensor([0.5, 1.25, 3.25, 5.5, -1.25, -3.25], dtype=torch.float64)
    rule = Rule(0.0, 0.0, glide=0.5, retain=1.0)
    kernel.apply([Update(position, grad, momentum, 0.0, rule, 1, bounds=(-1.0, 1.0))], 1)
    assert position.tolist() == [0.5, 0.75, -0.75, 0.5, -0.75, 0.75]
    assert momentum.tolist() == [0.5, -1.25, 3.25, -5.5, 1.25, -3.25]


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_bounds_do_not_hide_a_divergence(kernel, bad):
    update = Update(torch.zeros(1), torch.tensor([bad]), None, 0.0, RULE, 1, bounds=(-1.0, 1.0))
    assert not kernel.apply([update], 1)


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("momentum", [False, True])
def test_same_bits_at_any_thread_count(kernel, momentum, set_threads):
    results = []
    for count in (1, 2, 3, 7):
        set_threads(count)
        results.append(run(kernel, [300_001, 5, 40_000], momentum=momentum))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("size", [1, 10, 40_001])
def test_each_stacked_chain_moves_as_it_would_alone(kernel, size, set_threads):
    set_threads(3)
    stacked = torch.randn(3, 4, size)
    alone = stacked.clone()
    kernel.apply([Update(*stacked, 0.1, RULE, stream_keys(5, range(2, 6), 1, stacked.device))], 9)
    updates = [Update(*alone[:, row], 0.1, RULE, stream_key(5, 2 + row, 1)) for row in range(4)]
    kernel.apply(updates, 9)
    torch.testing.assert_close(stacked, alone, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("momentum", [False, True])
@given(sizes=st.lists(st.integers(0, 9) | st.sampled_from([255, 16_383]), min_size=1, max_size=5))
def test_shards_move_as_the_whole_does(kernel, momentum, sizes):
    whole, sharded = after_whole_and_shards(kernel, sizes, momentum)
    torch.testing.assert_close(sharded, whole, rtol=0, atol=0 if kernel is cpu else 1e-6)


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_read_and_rounded_as_torch_does(kernel, dtype):
    assert_converts_as_torch_does(kernel, dtype)


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("momentum", [False, True])
def test_a_master_copy_moves_as_a_float32_parameter_does(kernel, dtype, momentum):
    assert_master_moves_as_float32(kernel, dtype, momentum)


@pytest.mark.parametrize("kernel", [cpu, reference])
def test_the_step_and_the_rule_may_be_tensors(kernel):
    rule = Rule(*torch.tensor(RULE, dtype=torch.float64))
    as_tensors = run(kernel, [100], rule=rule, step=torch.tensor(2))
    torch.testing.assert_close(as_tensors, run(kernel, [100]), rtol=0, atol=1e-6)


def test_same_bits_without_openmp(monkeypatch, set_threads):
    set_threads(3)
    expected = run(cpu, [300_001])
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    assert_same_bits(run(cpu, [300_001]), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP runtime differs elsewhere")
def test_torchs_threads_are_found():
    assert threads._openmp_parallel() is not None


def test_reference_slices_do_not_show(monkeypatch):
    expected = run(reference, [1000])
    monkeypatch.setattr(reference, "_SLICE", 37)
    torch.testing.assert_close(run(reference, [1000]), expected)


@pytest.mark.parametrize("kernel", [cpu, reference])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("where", [0, 99_999, 100_002])
@pytest.mark.parametrize("momentum", [False, True])
def test_one_bad_element_is_seen(kernel, bad, where, momentum):
    position, grad, buffer = torch.zeros(3, 100_003)
    grad[where] = bad
    assert not kernel.apply([Update(position, grad, buffer if momentum else None, 0.0, RULE, 1)], 1)


@pytest.mark.parametrize("sampler_class", [tb.SGLD, tb.SGHMC, tb.PSGLD, tb.SGNHT])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_default_step_allocates_no_tensor(sampler_class, dtype):
    model = mlp().to(dtype)
    sampler = sampler_class(model.parameters(), 0.01, num_data=20, prior_precision=1.0)
    train(model, sampler, 1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True) as log:
        sampler.step()
    assert sum(max(event.cpu_memory_usage, 0) for event in log.events()) == 0


def test_without_numba_the_default_warns_and_fused_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_bayes.kernels.cpu", None)
    choose = kernels.choose_kernel.__wrapped__
    with pytest.warns(UserWarning, match="Using plain torch"):
        assert choose("cpu", None) is reference.apply
    with pytest.raises(RuntimeError, match="Reinstall numba"):
        choose("cpu", True)


def test_other_devices_get_the_reference_and_steps_wait_for_no_value():
    model = mlp().to("meta")  # Reading any value from this device raises.
    sampler = sgld(model)
    train(model, sampler, 2)
    assert sampler.steps_taken == 2
    with pytest.raises(RuntimeError, match="no fused kernel for meta"):
        sgld(model, fused=True)


def test_import_is_light():
    loaded = run_python("import sys, torch_bayes; print(*sys.modules)").split()
    assert {"numba", "triton", "matplotlib", "torchvision", "scipy"} & set(loaded) == set()


@pytest.mark.slow
def test_threads_forks_and_a_missing_cache_are_safe():
    code = """
import torch, torch_bayes as tb
torch.set_num_threads(3)
theta = torch.zeros(500_000, requires_grad=True)
sampler = tb.SGLD([theta], 0.5, num_data=1, weight_decay=0, fused=True)
theta.grad = torch.zeros_like(theta)
for _ in range(2):
    sampler.step()
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, timeout=60)
    assert sum(loader) == 6
print(torch.get_num_threads(), round(theta.var().item(), 1))
"""
    # This locator serves only notebooks, so numba finds no folder to cache in.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    assert run_python(code, env=environment).split() == ["3", "2.0"]
