"""The Triton kernel against the reference: on a GPU, or else in Triton's interpreter."""

import importlib
import importlib.util
import os
import re
import subprocess
import sys

import pytest
import torch

from kernel_cases import (
    BOUNDS,
    RULE,
    after_whole_and_shards,
    assert_adapts_and_reflects_as_reference,
    assert_converts_as_torch_does,
    assert_master_moves_as_float32,
)
from support import assert_same_bits
from torch_bayes.kernels import Rule, Update, reference, stream_key, stream_keys

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()),
    reason="needs a CUDA device; test_in_the_interpreter runs this without one",
)
with_and_without_momentum = pytest.mark.parametrize("momentum", [False, True])


@pytest.fixture
def kernel():
    return importlib.import_module("torch_bayes.kernels.cuda")


def run(kernel, sizes, *, dtype=torch.float32, momentum=True, rule=RULE, key=7, step=2, margin=4):
    """Every tensor afterwards, with a margin on each side that the kernel must not touch."""
    generator = torch.Generator().manual_seed(0)
    blocks = [
        [torch.randn(size + 2 * margin, dtype=dtype, generator=generator).to(DEVICE) for _ in "xgp"]
        for size in sizes
    ]
    inner = [[tensor[margin:-margin] for tensor in block] for block in blocks]
    updates = [
        Update(x, g, p if momentum else None, 0.1, rule, key ^ index)
        for index, (x, g, p) in enumerate(inner)
    ]
    kernel.apply(updates, step)
    return blocks


def assert_matches_reference(kernel, sizes, tolerance=3e-6, **options):
    actual, expected = run(kernel, sizes, **options), run(reference, sizes, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.skipif(INTERPRETED, reason="this is the interpreted run")
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_in_the_interpreter():
    # Triton reads the variable when it is imported, so this takes a process of its own.
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed, 4 skipped" in done.stdout


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    ("momentum", "scaled", "planned"),
    [(False, True, False), (True, False, True), (True, True, False)],
)
def test_it_compiles_for_an_h100(kernel, momentum, scaled, planned, tmp_path, monkeypatch):
    """The interpreter takes much that the compiler refuses, and compiling needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"REAL": triton.language.float32, "STORED": kernel._TYPES[torch.bfloat16]}
    constants |= {"MOMENTUM": momentum, "ADAPTED": True, "BOUNDED": True}
    constants |= {"SCALED": scaled, "CENTRED": momentum}
    constants |= {"STACKED": planned, "QUADS": kernel._QUADS}
    signature = dict.fromkeys(kernel._update.arg_names, ("i64",) * 8)
    signature |= dict.fromkeys(kernel._NUMBERS.split(), "*fp64" if planned else "i64")
    signature |= {"step": "*i64" if planned else "i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel._update, signature, constants)
    compiled = triton.compile(
        source, target=GPUTarget("cuda", 90, 32), options={"enable_fp_fusion": True}
    )
    assert re.search(r"ld\.global\.v[24]", compiled.asm["ptx"])  # Several weights in one load.


@needs_triton
@with_and_without_momentum
@pytest.mark.parametrize("margin", [4, 5], ids=["aligned", "unaligned"])
def test_every_size_matches_the_reference(kernel, momentum, margin):
    sizes = [0, 1, 3, 4, 1023, 1024, 1028, 2051]
    assert_matches_reference(kernel, sizes, momentum=momentum, margin=margin)


@needs_triton
@pytest.mark.parametrize(("key", "step"), [(0, 1), (2**64 - 1, 2**63), (2**63 + 5, 2**32 + 3)])
def test_keys_and_steps_keep_all_their_bits(kernel, key, step):
    assert_matches_reference(kernel, [40], key=key, step=step)


@needs_triton
@with_and_without_momentum
def test_float64_keeps_its_precision(kernel, momentum):
    options = {"dtype": torch.float64, "momentum": momentum}
    assert_matches_reference(kernel, [1030], **options)
    assert_matches_reference(kernel, [1030], 1e-14, rule=RULE._replace(noise=0.0), **options)


@needs_triton
@with_and_without_momentum
@pytest.mark.parametrize(("step", "bounds"), list(enumerate(BOUNDS, 1)))
def test_adapting_and_reflecting_match_the_reference(kernel, momentum, step, bounds):
    assert_adapts_and_reflects_as_reference(kernel, momentum, step != 3, bounds, step, DEVICE)
    if momentum:
        decay = ["coupled", "decoupled"][step < 3]
        assert_adapts_and_reflects_as_reference(kernel, True, decay, bounds, step, DEVICE)


@needs_triton
def test_forty_tensors_take_two_launches(kernel, monkeypatch):
    launches, launch = [], kernel._launch
    monkeypatch.setattr(kernel, "_launch", lambda *job: launches.append(launch(*job)))
    assert_matches_reference(kernel, range(1, 41))
    assert len(launches) == 2


@needs_triton
def test_tensors_of_different_kinds_keep_their_own_settings(kernel):
    def moved(kernel):
        kinds = [(torch.float32, 0.1, RULE), (torch.float32, 0.5, RULE)]
        kinds += [(torch.float32, 0.1, Rule(0.1, 0.2, 0.3, 0.4)), (torch.float64, 0.1, RULE)]
        tensors = [torch.ones(3, 6, dtype=dtype, device=DEVICE) for dtype, _, _ in kinds]
        updates = [Update(*t, *kind[1:], 3) for t, kind in zip(tensors, kinds, strict=True)]
        kernel.apply(updates, 1)
        return tensors

    torch.testing.assert_close(moved(kernel), moved(reference), rtol=0, atol=3e-6)


@needs_triton
def test_the_step_and_the_rule_may_live_on_the_device(kernel):
    rule = Rule(*torch.tensor(RULE, dtype=torch.float64, device=DEVICE))
    on_device = run(kernel, [100], rule=rule, step=torch.tensor(2, device=DEVICE))
    assert_same_bits(on_device, run(kernel, [100]))


@needs_triton
@pytest.mark.parametrize("size", [10, 1028])
def test_each_stacked_chain_moves_as_it_would_alone(kernel, size):
    stacked = torch.randn(3, 3, size, device=DEVICE)
    alone = stacked.clone()
    kernel.apply([Update(*stacked, 0.1, RULE, stream_keys(5, range(2, 5), 1, DEVICE))], 9)
    updates = [Update(*alone[:, row], 0.1, RULE, stream_key(5, 2 + row, 1)) for row in range(3)]
    reference.apply(updates, 9)
    torch.testing.assert_close(stacked, alone, rtol=0, atol=3e-6)


@needs_triton
def test_shards_move_as_the_whole_does(kernel):
    assert_same_bits(*after_whole_and_shards(kernel, [1, 2, 0, 1023, 1025, 5], True, DEVICE))


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy, on overflow.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_parameter_follows_its_master_copy(kernel, dtype):
    assert_converts_as_torch_does(kernel, dtype, DEVICE, stride=97 if INTERPRETED else 1)
    assert_master_moves_as_float32(kernel, dtype, True, DEVICE)
