"""What goes wrong only on a GPU: TF32, cuDNN, spoilt graphs, NCCL, and Apple's slow update."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from journeys import SAMPLERS, Recurrent, X, Y, network, train
from pretend import pretend
from torch import nn

import torch_bayes as tb
from support import run_python
from torch_bayes.compiling.replay import Replay
from torch_bayes.devices import without_tf32
from torch_bayes.distributed import ranks
from torch_bayes.recipes.mnist import methods

CUDA, BACKENDS = torch.device("cuda"), torch.backends
OPERATIONS = BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn
GAUSSIAN = tb.Gaussian(0.3)


def precisions():
    return {operation.fp32_precision for operation in OPERATIONS}


class Noting(nn.Tanh):
    seen = set()  # noqa: RUF012 (shared with its replicas)

    def forward(self, x):
        self.seen.update(precisions())
        return super().forward(x)


@pytest.mark.parametrize("use", ["HMC", "MCLMC", "Laplace"])
def test_energies_and_curvature_are_free_of_tf32(use):
    before = precisions()
    assert "tf32" in before
    with pretend("cuda"):
        Noting.seen.clear()
        model = network("cuda", units=Noting())
        if use == "Laplace":
            tb.Laplace(model, GAUSSIAN).fit((X, Y))
        else:
            train(model, SAMPLERS[use](model.parameters()), GAUSSIAN, Y, 2)
    assert (Noting.seen, precisions()) == ({"ieee"}, before)


def test_the_setting_holds_until_the_last_thread_is_done():
    before, entered, done = precisions(), threading.Event(), threading.Event()

    def other():
        with without_tf32(CUDA):
            entered.set()
            done.wait()

    with without_tf32(CUDA):
        (thread := threading.Thread(target=other)).start()
        entered.wait()
    meanwhile = precisions()
    done.set()
    thread.join()
    assert (meanwhile, precisions()) == ({"ieee"}, before)


@pytest.mark.slow
def test_every_way_of_setting_tf32_comes_back():
    """In another process, as torch's own defaults cannot be set again."""
    script = """
import torch
from torch import backends as b
from torch_bayes.devices import without_tf32

def state():
    found = [own.fp32_precision for own in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.cudnn, b)]
    for older in ("b.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"):
        try:
            found.append(eval(older))
        except RuntimeError:
            found.append(None)
    return found

for setting in (
    "pass", "b.fp32_precision = 'tf32'", "b.fp32_precision = 'none'", "b.cudnn.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')", "b.cudnn.fp32_precision = 'tf32'",
):
    exec(setting)
    before = state()
    with without_tf32(torch.device("cuda")):
        inside = state()[:3]
    print("tf32" not in inside and state() == before)
"""
    assert run_python(script).split() == ["True"] * 6


@pytest.mark.slow
def test_a_model_that_reads_the_older_switches_gets_a_fix_that_works():
    def run(model):
        train(model, SAMPLERS["HMC"](model.parameters()), GAUSSIAN, Y, 1)

    with pretend("cuda"):
        model = network("cuda")
        model.register_forward_hook(lambda *_: Noting.seen.add(BACKENDS.cudnn.allow_tf32))
        with pytest.raises(RuntimeError, match="Turn those off first"):
            run(model)
    script = """
import torch
from torch_bayes.devices import without_tf32

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
with without_tf32(torch.device("cuda")), torch.backends.cudnn.flags(enabled=False):
    print(torch.backends.cuda.matmul.allow_tf32)
"""
    assert run_python(script).split() == ["False"]


def test_a_recurrent_layer_in_eval_mode_gets_the_fix():
    with pretend("cuda"):
        model = Recurrent().cuda().eval()
        with pytest.raises(RuntimeError, match="Keep that layer in train mode"):
            train(model, SAMPLERS["HMC"](model.parameters()), GAUSSIAN, Y, 1)


def test_a_step_that_waits_is_never_captured():
    with pretend("cuda"), mock.patch.object(torch.cuda, "graph") as graph:
        replay, x = Replay(CUDA, required=False), torch.ones(2).cuda()
        with pytest.warns(UserWarning, match="it waits for the GPU"):
            found = [replay(lambda own: [own * own.sum().item()], [x], 0)[0] for _ in range(4)]
        assert (graph.call_count, torch.stack(found).unique().tolist()) == (0, [2])


def test_a_failed_capture_is_followed_by_one_that_ends_well():
    ends = []

    @contextlib.contextmanager
    def graph(*_, **__):
        yield
        ends.append("well" if ends else "badly")
        if len(ends) == 1:
            raise RuntimeError("operation failed due to a previous error during capture")

    with pretend("cuda"), mock.patch.object(torch.cuda, "graph", graph):
        replay = Replay(CUDA, required=False)
        with pytest.warns(UserWarning, match="launched from Python"):
            found = [replay(lambda own: [2 * own], [torch.ones(())], 0)[0].item() for _ in range(3)]
    assert (ends, found) == (["badly", "well"], [2] * 3)


def test_ranks_send_from_the_device_of_their_weights():
    with (
        mock.patch.object(torch.cuda, "device") as device,
        mock.patch.object(ranks.dist, "get_world_size", return_value=1),
        mock.patch.object(ranks.dist, "all_gather_object") as gather,
    ):
        gather.side_effect = lambda parts, own, _: parts.__setitem__(0, own * device.call_count)
        assert ranks.Ranks(("group",), gpu=3).gather("x") == ["x"]
    device.assert_called_once_with(3)


def test_the_update_on_apples_gpus_takes_few_operations():
    def operations(fused):
        with pretend("mps") as device:
            param = nn.Parameter(torch.zeros(9).to("mps"))
            param.grad = torch.ones_like(param)
            sampler = tb.SGLD([param], 0.1, num_data=1, weight_decay=0.1, seed=0, fused=fused)
            for _ in range(2):
                sampler.step()
            before = device.operations
            sampler.step()
            return device.operations - before, param.cpu()

    (few, found), (many, expected) = operations(None), operations(False)
    assert few <= 20 < 100 < many
    torch.testing.assert_close(found, expected)


def test_the_mnist_recipe_goes_on_without_a_compiler(capsys):
    with mock.patch.object(torch, "compile", side_effect=RuntimeError("no Triton")):
        assert not methods._compiles(torch.device("cpu"))
    assert "run eagerly" in capsys.readouterr().out
