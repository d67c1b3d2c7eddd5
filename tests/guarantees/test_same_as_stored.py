"""What is loaded or resumed is what was stored."""

import collections
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import stored_cases
import torch_bayes as tb
from support import assert_same_bits, fixed_data, mlp
from torch_bayes.storage import digests

DATA = fixed_data()
FORMAT_1 = Path(stored_cases.__file__).parents[1] / "stored" / "format_1"


def sample(folder, data=DATA, model=None, steps=4, count=20, **options):
    def sampler(params):
        return tb.SGLD(params, 0.01, num_data=count, prior_precision=1.0)

    options |= {"sampler": sampler, "steps": steps, "seed": 0, "directory": folder}
    return tb.sample(model or mlp(), tb.Categorical(), data, **options)


def save_samples(path, model):
    sample(None, model=model).save(path)


def save_average(path, model):
    (average := tb.RunningAverage(model, DATA[0], tb.Categorical())).add()
    tb.save_checkpoint(average.state_dict(), path)


def load_average(path, model):
    tb.RunningAverage(model, DATA[0], tb.Categorical()).load_state_dict(tb.load_checkpoint(path))


def distiller(student):
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    return tb.Distiller.from_posterior(sample(None), student, optimizer)


STORED = {
    "samples": (save_samples, tb.Samples.load),
    "draws": (lambda p, m: sample(p, model=m), lambda p, m: tb.Samples.load(p, m).stack()),
    "run": (lambda p, m: sample(p, model=m), lambda p, m: sample(p, model=m)),
    "laplace": (lambda p, m: tb.Laplace(m, tb.Categorical()).fit(DATA).save(p), tb.Laplace.load),
    "draws in a checkpoint": (
        lambda p, m: tb.save_checkpoint(sample(None, model=m).state_dict(), p),
        lambda p, m: tb.Samples(m).load_state_dict(tb.load_checkpoint(p)),
    ),
    "average": (save_average, load_average),
    "distiller": (
        lambda p, m: tb.save_checkpoint(distiller(m).state_dict(), p),
        lambda p, m: distiller(m).load_state_dict(tb.load_checkpoint(p)),
    ),
}


def file_of(kind, path):
    return {
        "draws": path / "chain0-draw00000001.safetensors",
        "run": path / "chains.safetensors",
    }.get(kind, path)


@pytest.mark.parametrize("kind", STORED)
def test_damage_anywhere_in_a_file_is_named(kind, tmp_path):
    save, load = STORED[kind]
    save(path := tmp_path / "stored", mlp())
    whole, chance = (file := file_of(kind, path)).read_bytes(), random.Random(0)
    data_start = 8 + int.from_bytes(whole[:8], "little")
    text = [place for place in range(9, data_start) if whole[place : place + 1].isalnum()]
    for place in [*chance.sample(text, 25), *chance.sample(range(data_start, len(whole)), 10)]:
        for damage in (bytes([whole[place] ^ 1]), bytes(min(512, len(whole) - place))):
            if (changed := whole[:place] + damage + whole[place + len(damage) :]) != whole:
                file.write_bytes(changed)
                with pytest.raises(ValueError, match="damaged"):
                    load(path, mlp())
    file.write_bytes(whole)
    load(path, mlp())


def with_activation(layer):
    (model := mlp())[1] = layer
    return model


class Own(nn.Module):
    def forward(self, x):
        return x.tanh()


@pytest.mark.parametrize("kind", STORED)
def test_another_kind_of_layer_is_named(kind, tmp_path):
    save, load = STORED[kind]
    save(path := tmp_path / "stored", with_activation(nn.LeakyReLU(0.1)))
    with pytest.raises(ValueError, match="layer '1' is LeakyReLU there, and ReLU in this one"):
        load(path, with_activation(nn.ReLU()))
    load(path, with_activation(nn.LeakyReLU(0.1, inplace=True)))
    if kind == "run":  # It is stricter still.
        return
    for model, doubt in [
        (with_activation(nn.LeakyReLU(0.2)), "negative_slope=0.1 there, and 0.2"),
        (with_activation(Own()), "is LeakyReLU there, and a class of your own"),
        (with_activation(nn.LeakyReLU(0.1)).append(nn.Tanh()), "'3' is missing there, and Tanh"),
    ]:
        with pytest.warns(UserWarning, match=doubt):
            load(path, model)


def test_layers_that_predict_alike_stay_quiet(tmp_path):
    def network(norm, last):
        return nn.Sequential(mlp(), norm(2), last)

    sample(None, model=network(nn.BatchNorm1d, nn.Dropout())).save(tmp_path / "file")
    for model in (network(nn.SyncBatchNorm, nn.Identity()), network(nn.BatchNorm1d, Own())[:2]):
        assert len(tb.Samples.load(tmp_path / "file", nn.DataParallel(model))) == 4


def rewrite_header(path, change):
    content = path.read_bytes()
    header = json.loads(content[8 : (end := 8 + int.from_bytes(content[:8], "little"))])
    change(metadata := json.loads(header["__metadata__"]["torch_bayes"]))
    header["__metadata__"]["torch_bayes"] = json.dumps(metadata)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    return metadata


@pytest.mark.parametrize(
    "name",
    [
        "samples.safetensors",
        "laplace_kron.safetensors",
        "SGLD.safetensors",
        "run_SGHMC/chain0-draw00000000.safetensors",
    ],
)
def test_a_key_that_a_header_of_format_1_lacks_is_named(name, tmp_path):
    folder, case = shutil.copytree(FORMAT_1, tmp_path / "copy"), name.partition("/")[0]
    whole, metadata = (folder / name).read_bytes(), rewrite_header(folder / name, len)
    inner = {"draw": ["draw"], "draws": ["draws", 0], "plan": ["plan"], "settings": ["settings"]}
    places = [[], *(place for key, place in inner.items() if key in metadata)]

    def at(place, value):
        return at(place[1:], value[place[0]]) if place else value

    for place, key in [(own, key) for own in places for key in at(own, metadata)]:
        (folder / name).write_bytes(whole)
        rewrite_header(folder / name, lambda own, place=place, key=key: at(place, own).pop(key))
        with pytest.raises(ValueError, match=f"damaged: its header lacks '{key}'"):
            stored_cases.CASES[case](folder / case)


def test_a_negative_weight_in_format_1_is_named(tmp_path):
    path = shutil.copy(FORMAT_1 / "samples.safetensors", tmp_path / "file")
    rewrite_header(path, lambda metadata: metadata["draws"][1].update(weight=-1.0))
    with pytest.raises(ValueError, match=r"damaged.*weight must be a finite number above 0"):
        stored_cases.samples_file(path)


@pytest.mark.parametrize("lost", [slice(5, None), slice(15), slice(2, 17)])
def test_deleted_draws_are_named(lost, tmp_path):
    sample(tmp_path / "run", steps=20)
    for path in sorted(tmp_path.glob("run/*draw*"))[lost]:
        path.unlink()
    with pytest.warns(UserWarning, match="15 of the 20 draws in .* are missing"):
        assert len(tb.Samples.load(tmp_path / "run", mlp(), directory=tmp_path / "rest")) == 5
    assert len(tb.Samples.load(tmp_path / "rest", mlp())) == 5


@pytest.mark.parametrize("old", [False, True])
def test_a_chain_that_is_gone_is_named_on_resuming(old, tmp_path):
    folder = tmp_path / "run"
    if old:
        shutil.copytree(FORMAT_1 / "run_SGHMC", folder)
    else:
        stored_cases.draw(tb.SGHMC, folder, steps=3)
    for path in folder.glob("chain1-*"):
        path.unlink()
    with pytest.warns(UserWarning, match="chain 1 had 1 by step 3, and has 0"):
        stored_cases.draw(tb.SGHMC, folder)


def test_a_directory_that_was_emptied_starts_afresh(tmp_path):
    sample(tmp_path, steps=6)
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    with pytest.warns(UserWarning, match="6 of the 6 draws"):
        sample(tmp_path, steps=3)
    assert len(tb.Samples.load(tmp_path, mlp())) == 3


def test_a_draw_of_another_run_is_named(tmp_path):
    sample(tmp_path / "own"), sample(tmp_path / "other", (DATA[0], 1 - DATA[1]))
    shutil.copy(tmp_path / "other" / "chain0-draw00000001.safetensors", tmp_path / "own")
    with pytest.raises(ValueError, match="some are from another run"):
        tb.Samples.load(tmp_path / "own", mlp())


class Augmented:
    """Draws from all three generators."""

    def __init__(self, x, y):
        self.x, self.y = x.numpy(), y.tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        noise = torch.randn(()).item() + random.random() + np.random.rand()
        return self.x[row] + np.float32(noise), self.y[row]


FORMS = {
    "tensors": lambda x, y: (x, y),
    "mapping": lambda x, y: {"input": x, "labels": y},
    "list": lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 50, shuffle=True),
    "subset": lambda x, y: DataLoader(Subset(TensorDataset(x, y), range(len(y))), 50),
    "collated": lambda x, y: DataLoader(range(len(y)), 50, collate_fn=lambda i: (x[i], y[i])),
    "listed": lambda x, y: DataLoader(
        TensorDataset(x, y), batch_sampler=torch.arange(len(y)).view(-1, 50).tolist()
    ),
    "a class of one's own": lambda x, y: collections.deque(
        zip(x.split(50), y.split(50), strict=True)
    ),
    "dataset": lambda x, y: DataLoader(Augmented(x, y), 50),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_one_value_of_the_data_counts(form, tmp_path):
    count = 9000 if form is FORMS["tensors"] else 600
    x, y = torch.randn(count, 3), torch.randint(2, (count,))

    def run(x, y, steps):
        return sample(tmp_path, form(x, y), steps=steps, count=count)

    before, corrected, nudged = run(x, y, 2).stack(), y.clone(), x.clone()
    corrected[-2], nudged[-2, 1] = 1 - y[-2], x[-2, 1] + 1e-4
    for data in [(x, corrected), (nudged, y)]:
        with pytest.raises(ValueError, match="differs in: data"):
            run(*data, 3)
    assert_same_bits({n: t[:, :2] for n, t in run(x.clone(), y, 3).stack().items()}, before)


def test_a_loaders_choice_of_rows_counts_and_its_own_randomness_does_not(tmp_path):
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            return DATA[0][row] + generator.random(), DATA[1][row]

    def run(rows, steps):
        loader = DataLoader(Jittered(*DATA), 5, sampler=SubsetRandomSampler(rows))
        return sample(tmp_path, loader, steps=steps, count=10)

    generator = random.Random(0)
    run([*range(10)], 2)
    with pytest.raises(ValueError, match="differs in: data"):
        run([*range(10, 20)], 3)
    assert len(run([*range(10)], 3)) == 3


@pytest.mark.parametrize("kind", [LambdaLR, MultiplicativeLR])
def test_another_schedule_is_named(kind, tmp_path):
    def run(factors, steps, folder=tmp_path):
        return sample(folder, steps=steps, scheduler=lambda s: kind(s, lambda t: factors[t]))

    factors = [1, 0.5, 2, 1, 1, 0.5, 1]
    run(factors, 4)
    for other in ([1, 2, 0.5, 1, 1, 0.5, 1], [1, 0.5, 2, 1, 0.9, 0.5, 1]):
        with pytest.raises(ValueError, match="differs in: scheduler"):
            run(other, 6)
    assert_same_bits(run(factors, 6).stack(), run(factors, 6, None).stack())


def test_a_random_schedule_resumes(tmp_path):
    for steps in (3, 6):
        samples = sample(
            tmp_path,
            steps=steps,
            scheduler=lambda s: LambdaLR(s, lambda t: 1 - t * random.random() / 9),
        )
    assert len(samples) == 6


def test_an_average_resumes_on_the_same_inputs_alone():
    def average(x, **options):
        return tb.RunningAverage(mlp(), x, tb.Categorical(), **options)

    (first := average(DATA[0])).add()
    average(DATA[0], batch_size=7).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="of other inputs, or of these in another order"):
        average(DATA[0].flip(0)).load_state_dict(first.state_dict())


@given(shape=st.lists(st.integers(1, 5), max_size=3), place=st.integers(0, 124))
def test_a_digest_sees_each_value_whatever_the_layout_or_the_chunks(shape, place, monkeypatch):
    values = torch.randn(shape)
    expected, changed = digests.digest(values), values.clone()
    changed.view(-1).view(torch.int32)[place % values.numel()] ^= 1
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_VALUES_AT_ONCE", 3)
        assert digests.digest(torch.stack([values, changed], -1)[..., 0]) == expected
        assert digests.digest(changed) != expected
