"""Lightning's Trainer against the same chain in a plain loop."""

import doctest
import inspect
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from own_samplers import PlainWalk
from ranks import launch, needs_fork
from support import assert_same_bits, fixed_data, flat, mlp, needs_cuda, train

pl = pytest.importorskip("lightning.pytorch")
from torch_bayes.integrations.lightning import CollectSamples  # noqa: E402

X, Y = fixed_data()
SETTINGS = {"num_data": 20, "prior_precision": 1.0, "seed": 5}


def sghmc(params):
    return tb.SGHMC(params, 0.02, **SETTINGS)


def adam(params):
    return tb.AdamSGHMC(params, 0.02, num_data=20, weight_decay=0.1, warmup=3, seed=5)


def hmc(params):
    return tb.HMC(params, 0.05, num_leapfrog=3, warmup=2, **SETTINGS)


class Classifier(pl.LightningModule):
    def __init__(self, make=sghmc, dropout=0.0):
        super().__init__()
        self.network, self.make = nn.Sequential(nn.Dropout(dropout), mlp()), make

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make(self.parameters())


class Validated(Classifier):
    def validation_step(self, batch):
        return self.training_step(batch)

    def val_dataloader(self):
        return DataLoader(TensorDataset(X, Y), 20)


class ResumableLoader:
    """Like torch's own, it draws from the global generator whenever it starts."""

    place = 0

    def __len__(self):
        return 4

    def __iter__(self):
        torch.rand(())
        return self.batches()

    def batches(self):
        for place in range(self.place, 4):
            self.place = (place + 1) % 4
            yield X[place::4], Y[place::4]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def fit(
    module, batch_size=20, *, shuffle=False, directory=None, resume=None, strict=True, **options
):
    samples = tb.Samples(module.network, tb.Categorical(), directory=directory)
    callback = CollectSamples(samples, burn_in=2, every=2, strict=strict)
    callback = options.pop("callback", callback)
    loader = options.pop("loader", lambda: DataLoader(TensorDataset(X, Y), batch_size, shuffle))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 8, "accelerator": "cpu", "enable_checkpointing": False}
    trainer = pl.Trainer(
        callbacks=[callback, *options.pop("also", ())], **quiet | defaults | options
    )
    trainer.fit(module, loader(), ckpt_path=resume)
    return samples


def by_hand(make=sghmc, dtype=torch.float32):
    samples = tb.Samples(model := Classifier().network.to(dtype))
    with samples.collect(sampler := make(model.parameters()), burn_in=2, every=2):
        train(model, sampler, 8)
    return samples


@pytest.mark.parametrize("make", [sghmc, adam, hmc])
def test_the_draws_are_those_of_a_plain_loop(make):
    assert_same_bits(fit(Classifier(make)).stack(), by_hand(make).stack())


def test_accumulation_and_true_bfloat16_give_the_plain_loops_draws():
    assert_close(fit(Classifier(), 5, accumulate_grad_batches=4).stack(), by_hand().stack())
    expected = by_hand(dtype=torch.bfloat16).stack()
    assert_same_bits(fit(Classifier(), precision="bf16-true").stack(), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_grad_scaler_changes_only_the_rounding(device):
    plugin = pl.plugins.MixedPrecision("16-mixed", device, torch.GradScaler(device, 1024.0))
    scaled = fit(Classifier(), plugins=[plugin], accelerator=device, devices=1)
    assert_close(scaled.stack(), by_hand().stack(), rtol=0, atol=torch.finfo(torch.float16).eps)


def broken_and_unbroken(folder, on_disk, kind=Classifier, step=8, when=(), **options):
    def run(name, seed, **own):
        torch.manual_seed(seed)
        directory = folder / name if on_disk else None
        return fit(kind(dropout=0.3), 5, shuffle=True, directory=directory, **options | own)

    unbroken = run("unbroken", 0, max_epochs=4)
    saving = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **dict(when))
    run("broken", 0, max_epochs=3, also=[saving], enable_checkpointing=True)
    resumed = run("broken", 9, max_epochs=4, resume=folder / f"step={step}.ckpt")
    return [[each.stack(), each.weights, flat(each.model)] for each in (resumed, unbroken)]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_checkpoint_resumes_exactly_with_dropout_and_shuffling(tmp_path, on_disk):
    assert_same_bits(*broken_and_unbroken(tmp_path, on_disk))
    assert torch.load(tmp_path / "step=8.ckpt", weights_only=True)["global_step"] == 8


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="the epoch's end"),
        pytest.param({"check_val_every_n_epoch": 2}, id="the end of validation"),
        pytest.param({"when": {"every_n_train_steps": 4}}, id="the last batch"),
        pytest.param(
            {"when": {"every_n_train_steps": 3}, "step": 6, "loader": ResumableLoader},
            id="mid-epoch",
        ),
        pytest.param(
            {"val_check_interval": 2, "step": 6, "loader": ResumableLoader},
            id="validation in mid-epoch",
        ),
    ],
)
def test_a_validated_run_resumes_exactly_from_wherever_it_was_saved(tmp_path, options):
    assert_same_bits(*broken_and_unbroken(tmp_path, False, Validated, **options))


def test_resuming_one_chain_keeps_those_that_were_run_after_it(tmp_path):
    def run(chain, **options):
        module.make = lambda params: tb.SGHMC(params, 0.02, chain=chain, **SETTINGS)
        fit(module, callback=CollectSamples(samples, every=2, chain=chain), **options)

    samples = tb.Samples((module := Classifier()).network)
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "first")
    run(0, max_epochs=2, also=[saving], enable_checkpointing=True)
    run(1, max_epochs=4)
    run(0, max_epochs=4, resume=tmp_path / "first.ckpt")
    assert (samples.chains, samples.steps) == ([0, 0, 1, 1], [2, 4, 2, 4])


def test_draws_that_a_spawned_process_would_take_with_it_are_refused(tmp_path):
    def from_another_process(**options):
        with mock.patch("os.getpid", return_value=0):
            return CollectSamples(tb.Samples(module.network, **options))

    module = Classifier()
    with pytest.raises(ValueError, match="Give Samples a directory="):
        fit(module, callback=from_another_process())
    fit(module, callback=from_another_process(directory=tmp_path))
    assert len(tb.Samples.load(tmp_path, module.network)) == 8


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (sghmc, {"gradient_clip_val": 1.0}, "Clipping makes the posterior too wide"),
        (sghmc, {"batch_size": 4, "accumulate_grad_batches": 2}, "last 1 of an epoch's 5 batches"),
        (hmc, {"batch_size": 10}, "one batch of several"),
        (hmc, {"batch_size": 10, "accumulate_grad_batches": 2}, "only the last accumulated"),
        (hmc, {"precision": "bf16-mixed"}, "too coarse"),
        (lambda params: PlainWalk(params, 0.1, 20), {"batch_size": 10}, "one batch of several"),
        (torch.optim.SGD, {}, "found SGD. Return it from configure_optimizers"),
    ],
)
def test_what_would_spoil_the_chain_is_refused_before_it_moves(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(module := Classifier(make), **options)
    assert_same_bits(flat(module), flat(mlp()))


def test_a_lenient_callback_warns_and_goes_on():
    with pytest.warns(UserWarning, match="Clipping"):
        assert len(fit(Classifier(), gradient_clip_val=1.0, strict=False)) == 3


def test_an_error_frees_the_directory(tmp_path):
    module = Classifier()
    module.on_train_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError) as held_on_to:
        fit(module, directory=tmp_path)
    assert_same_bits(fit(Classifier(), directory=tmp_path).stack(), by_hand().stack())
    assert held_on_to.traceback


def on_ranks_ddp(rank, folder):
    ddp = {"strategy": "ddp", "devices": 2}
    samples = fit(module := Classifier(), 10, directory=folder / "draws", **ddp)
    exact = fit(Classifier(lambda params: hmc(params).spread_over(local_data=10)), 10, **ddp)
    resumed = broken_and_unbroken(folder, False, step=4, **ddp)
    return flat(module), samples.stack(), exact.stack(), resumed


@needs_fork
@pytest.mark.slow
def test_two_ranks_run_the_plain_loops_chain(tmp_path):
    first, second = launch([__file__], 2, tmp_path)[on_ranks_ddp]
    assert_same_bits(first, second)
    assert_close(first[1], by_hand().stack())
    assert_close(first[2], by_hand(hmc).stack(), rtol=0, atol=1e-4)
    assert_same_bits(*first[3])


def test_the_docstrings_example_holds():
    result = doctest.testmod(inspect.getmodule(CollectSamples), extraglobs={"tb": tb, "nn": nn})
    assert (result.attempted > 0, result.failed) == (True, 0)
