"""Steps taken in blocks, traced and on a GPU replayed, against those taken one by one."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_bayes as tb
from support import assert_same_bits, fixed_data, flat, mlp, needs_cuda
from torch_bayes.compiling import tracing
from torch_bayes.distillation.blocks import Blocks

X, Y = fixed_data()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture
def no_compiler(monkeypatch):
    """``compile=True`` stops at the trace, which is much quicker to make."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def build(device, optimizer=torch.optim.Adam, outputs=2, fused=True, **options):
    teacher = nn.Sequential(nn.BatchNorm1d(3), mlp()).to(device)
    student = nn.Sequential(nn.BatchNorm1d(3), mlp(outputs=outputs, seed=1)).to(device)
    sampler = tb.SGHMC(teacher.parameters(), 0.01, num_data=20, prior_precision=1.0, seed=2)
    optimizer = optimizer(student.parameters(), 0.01, fused=fused)
    defaults = {
        "likelihood": tb.Categorical(),
        "burn_in": 7,
        "every": 5,
        "sampler_scheduler": tb.PolynomialDecay(sampler, 20.0),
        "student_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8),
        "seed": 3,
    }
    return tb.Distiller(teacher, sampler, student, optimizer, **defaults | options)


def assert_same_run(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    for state in (actual, expected):
        for name in ("sampler", "student_optimizer"):
            state[name]["lr"] = state[name].pop("param_groups")[0]["lr"]
        del state["sampler_scheduler"], state["student_scheduler"]
    assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "data", "batch_size"),
    [
        ({}, (X, Y), 5),
        ({"optimizer": torch.optim.SGD}, list(zip(X.split(6), Y.split(6), strict=True)), None),
        ({"likelihood": tb.Gaussian([1.0, 2.0]), "outputs": 4}, (X, X[:, :2]), None),
        ({"epistemic": True, "outputs": 3}, (X, Y), 5),
        ({"epistemic": True, "likelihood": tb.Gaussian(1.0), "outputs": 6}, (X, X[:, :2]), None),
    ],
    ids=["minibatches", "a short last batch", "regression", "information", "epistemic variance"],
)
def test_blocks_take_the_steps_that_are_taken_one_by_one(
    no_compiler, device, options, data, batch_size
):
    fast, plain = (
        build(device, **options).fit(data, steps=90, batch_size=batch_size, compile=compile)
        for compile in (True, False)
    )
    assert_same_run(fast, plain)
    assert len(fast.history["student_loss"]) == 16


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_cuda)]
)
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_compiled_blocks_do_too(device):
    data = (X.to(device), Y.to(device))
    assert_same_run(
        *(build(device).fit(data, steps=90, batch_size=5, compile=c) for c in (True, False))
    )


def test_traces_are_kept_until_what_they_hold_changes(no_compiler, device, monkeypatch):
    prepared, prepare = [], Blocks.prepare
    monkeypatch.setattr(Blocks, "prepare", lambda *a: prepared.append(None) or prepare(*a))
    fast, plain = build(device), build(device)
    for distiller, compile in [(fast, True), (plain, False)]:
        for _ in range(4):
            distiller.fit((X, Y), steps=15, compile=compile)
        assert len(prepared) == (1 if compile else 3)
        distiller.load_state_dict(distiller.state_dict())  # Replaces the optimizers' tensors.
        distiller.fit((X, Y), steps=15, compile=compile)
        distiller.student.eval()
        distiller.fit((X, Y), steps=15, compile=compile)
    assert_same_run(fast, plain)
    assert_same_run(copy.deepcopy(fast), plain)


@pytest.mark.parametrize("inputs", [tb.NoisyInputs(1.0), tb.MixedPairs()], ids=["noise", "pairs"])
def test_random_inputs_are_new_at_each_step_and_resume_exactly(no_compiler, device, inputs):
    def still():
        teacher, student = mlp().to(device), mlp(seed=1).to(device)
        sampler = tb.SGLD(teacher.parameters(), 1e-30, num_data=1, weight_decay=0, temperature=0)
        optimizer = torch.optim.SGD(student.parameters(), 0.0, fused=True)
        options = {"likelihood": tb.Categorical(), "student_inputs": inputs, "seed": 1}
        return tb.Distiller(teacher, sampler, student, optimizer, **options)

    first, resumed = still().fit((X, Y), steps=55, compile=True), still()
    resumed.load_state_dict(first.state_dict())
    for distiller in (first, resumed):
        distiller.fit((X, Y), steps=50, compile=True)
    assert len(set(first.history["teacher_loss"][1:])) == 1
    assert len(set(first.history["student_loss"])) > 100
    assert first.history == resumed.history


def test_divergence_is_blamed_on_the_right_network(no_compiler, device):
    distiller = build(device).fit((X, Y), steps=15, compile=True)
    saved = distiller.state_dict()
    distiller.student[1][0].bias.data[0] = math.nan
    with pytest.raises(tb.DivergenceError, match=r"student's loss .* by step 25"):
        distiller.fit((X, Y), steps=10, compile=True)
    distiller.load_state_dict(saved)
    with pytest.raises(tb.DivergenceError, match=r"chain has diverged.* by step 25"):
        distiller.fit((X * math.nan, Y), steps=10, compile=True)


def test_what_blocks_would_skip_is_refused():
    distiller = build("cpu")
    teacher = distiller._teacher
    with pytest.raises(RuntimeError, match="callback runs after each step"):
        distiller.fit((X, Y), steps=5, compile=True, callback=print)
    with (
        tb.Samples(teacher.model).collect(teacher.sampler),
        pytest.raises(RuntimeError, match="sampler has step hooks"),
    ):
        distiller.fit((X, Y), steps=5, compile=True)
    torch.optim.lr_scheduler.OneCycleLR(distiller.student_optimizer, 0.1, 10)
    with pytest.raises(RuntimeError, match="cycles the momentum"):
        distiller.fit((X, Y), steps=5, compile=True)
    assert distiller.steps_taken == 0


@needs_cuda
def test_on_a_gpu_the_default_replays_or_says_why_not(monkeypatch):
    monkeypatch.setattr(tracing, "_STEPS_TO_TRACE", 0)
    replays, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(original(g)))
    build("cuda", student_inputs=tb.MixedPairs(0.1)).fit((X, Y), steps=87)
    assert len(replays) == 2
    with pytest.warns(UserWarning, match="without fused=True"):
        build("cuda", fused=False).fit((X, Y), steps=15)
    with pytest.warns(UserWarning, match="may keep a state"):
        build("cuda", student_inputs=lambda x: x).fit((X, Y), steps=15)


@needs_cuda
@pytest.mark.parametrize("inputs", [None, tb.UniformBox(-1, 1), tb.UnlabelledInputs(X)])
def test_single_steps_on_a_gpu_resume_bit_for_bit(inputs, tmp_path):
    unbroken, resumed = (build("cuda", student_inputs=inputs) for _ in range(2))
    tb.save_checkpoint(unbroken.fit((X, Y), steps=13, batch_size=5).state_dict(), tmp_path / "c")
    resumed.load_state_dict(tb.load_checkpoint(tmp_path / "c"))
    for distiller in (unbroken, resumed):
        distiller.fit((X, Y), steps=12, batch_size=5)
    assert_same_bits(flat(resumed.student), flat(unbroken.student))
    assert resumed.predict(X).probs.is_cuda


@needs_cuda
def test_single_steps_on_a_gpu_are_the_cpus():
    gpu, cpu = (build(device).fit((X, Y), steps=40, batch_size=5) for device in ("cuda", "cpu"))
    assert_close(flat(gpu.student).cpu(), flat(cpu.student), rtol=0, atol=1e-4)


def test_a_changed_attribute_makes_a_new_trace(no_compiler):
    def last_loss(compile):
        distiller = build("cpu", student_inputs=(inputs := Shifted()))
        distiller.fit((X, Y), steps=17, compile=compile)
        inputs.shift = 5.0
        return distiller.fit((X, Y), steps=10, compile=compile).history["student_loss"][-1]

    class Shifted:
        shift = 0.0

        def __call__(self, x):
            return x.sin() + self.shift * x

    assert last_loss(True) == pytest.approx(last_loss(False), abs=1e-4)
