"""A recipe owns its --out, and the outputs there agree with each other."""

import gzip
import json
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch

import torch_bayes as tb
from torch_bayes.recipes import cli
from torch_bayes.recipes.common.output import CHECKPOINT, RESULTS, OutputFolder
from torch_bayes.recipes.finetune import recipe as finetune
from torch_bayes.recipes.mnist.data import download, read_folder
from torch_bayes.recipes.papers import cubic
from torch_bayes.recipes.tables import comparing, regression

QUICK = ("--methods", "sgd", "--effort", 0.001, "--splits", 1)
REFUSAL = "Another run is writing to {}. Let it finish, or give another --out."
STOPS_WHILE_WRITING = """
import pathlib, sys
from torch_bayes.recipes import cli

def stop(*_):
    print("writing", flush=True)
    sys.stdin.read()

pathlib.Path.replace = stop
cli.regression.Regressions.trial = lambda *_: {}
cli.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr(regression.Regressions, "plot", lambda *_: None)
    monkeypatch.setattr(comparing, "png", lambda _: b"plot")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def table(tmp_path):
    rows = "".join(f"{x},{x * x % 7}\n" for x in range(20))
    (path := tmp_path / "table.csv").write_text(f"x,y\n{rows}")
    return path


@pytest.fixture
def digits(tmp_path):
    write_digits(tmp_path / "digits")
    return tmp_path / "digits"


def write_digits(folder, midway=lambda: None):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, shape in (("images-idx3", (12, 28, 28)), ("labels-idx1", (12,))):
            header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
            content = gzip.compress(header + bytes(torch.Size(shape).numel()))
            with (folder / f"{part}-{kind}-ubyte.gz").open("wb") as file:
                if (part, kind) == ("t10k", "labels-idx1"):
                    midway()
                file.write(content)


def run(recipe, out, *flags):
    return cli.main([recipe, "--out", str(out), *map(str, flags)])


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def outputs(folder):
    return {path.name for path in folder.glob("[!.]*") if path.is_file()}


def only_prepares(monkeypatch, recipe, names):
    def prepare(flags):
        OutputFolder(flags["out"], names).prepare(resuming=False)

    monkeypatch.setattr(recipe, "run", prepare)


@pytest.mark.parametrize("recipe", cli.RECIPES)
def test_a_second_run_is_refused_before_it_touches_anything(recipe, out, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    out.mkdir()
    for name in (RESULTS, CHECKPOINT, f".{RESULTS}.tmp", f".{CHECKPOINT}.0123abcd.tmp"):
        (out / name).write_text("the first run's")
    before, resume = contents(out), ["--resume"] * (recipe in ("mnist", "regression"))
    files = ["model", "new.csv"] * (recipe == "predict")
    with filelock.FileLock(out / ".run.lock"):
        assert run(recipe, out, *files, *resume) == 1
    assert capsys.readouterr() == ("", f"torch-bayes {recipe}: error: {REFUSAL.format(out)}\n")
    assert contents(out) == before


def test_of_two_runs_that_start_on_a_new_folder_one_is_refused(out, table, monkeypatch, capsys):
    rival, read_sheet = filelock.FileLock(out / ".run.lock"), comparing.read_sheet

    def read_while_the_rival_starts(path):
        out.mkdir()
        rival.acquire()
        (out / CHECKPOINT).write_text("the rival's")
        return read_sheet(path)

    monkeypatch.setattr(comparing, "read_sheet", read_while_the_rival_starts)
    assert run("regression", out, table, *QUICK, "--resume") == 1
    rival.release()
    assert REFUSAL.format(out) in capsys.readouterr().err
    assert contents(out) == {CHECKPOINT: b"the rival's"}


def test_a_run_in_another_process_blocks_until_it_is_killed(out, table, capsys):
    flags = map(str, ("regression", "--out", out, table, *QUICK))
    command = [sys.executable, "-c", STOPS_WHILE_WRITING, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            assert b"writing\n" in first.stdout
            before = contents(out)
            assert run("regression", out, table, *QUICK) == 1
            assert REFUSAL.format(out) in capsys.readouterr().err
            assert contents(out) == before
        finally:
            first.kill()
    assert len(list(out.glob(".*.tmp"))) == 1
    assert run("regression", out, table, *QUICK) == 0
    assert list(out.glob(".*.tmp")) == []


@pytest.mark.parametrize("place", ["", "draws"])
def test_the_librarys_writers_keep_a_recipe_out(place, out, monkeypatch, capsys):
    only_prepares(monkeypatch, finetune, [finetune.DRAWS])
    model = torch.nn.Linear(1, 1)
    samples = tb.Samples(model, tb.Gaussian(1.0), directory=out / place)
    with samples.collect(tb.SGLD(model.parameters(), 0.1, num_data=10, prior_precision=1.0)):
        assert run("finetune", out) == 1
    assert REFUSAL.format(out / place) in capsys.readouterr().err
    assert run("finetune", out) == 0


def test_the_next_recipe_clears_what_another_left_and_spares_the_users(out, monkeypatch):
    only_prepares(monkeypatch, finetune, [finetune.PLOT, finetune.DRAWS])
    only_prepares(monkeypatch, cubic, [cubic.PLOT])
    assert run("finetune", out) == 0
    (out / "draws").mkdir()
    (out / "notes").mkdir()
    finished = [finetune.PLOT, "draws/chain0-draw0.safetensors"]
    unfinished = [f".{finetune.PLOT}.tmp", f".{RESULTS}.tmp", f".{CHECKPOINT}.0123abcd.tmp"]
    unfinished.append("draws/.chain0-draw1.safetensors.0123abcd.tmp")
    users = [".thesis.tmp", "mine.png", "notes/.today.tmp"]
    for name in (*finished, *unfinished, *users):
        (out / name).write_text(name)
    assert run("cubic", out) == 0
    assert set(contents(out)) == {
        ".torch-bayes-outputs",
        *users,
        *(f"earlier-1/{name}" for name in finished),
    }


@pytest.mark.parametrize("flags", [("regression", "none.csv"), ("mnist", "--data", "nowhere")])
def test_a_mistake_leaves_no_folder(flags, out):
    assert run(flags[0], out / "deeper", *flags[1:], "--resume") == 1
    assert not out.exists()


@pytest.mark.parametrize("renames_before_the_end", range(7))
def test_outputs_agree_wherever_a_resumed_run_ends(renames_before_the_end, out, table, monkeypatch):
    assert run("regression", out, table, *QUICK, "--predict", table) == 0
    first = {name: (out / name).read_bytes() for name in outputs(out) - {CHECKPOINT}}
    assert len(first) == 3
    renames = iter(range(renames_before_the_end))

    def or_end(rename):
        def counted(*paths):
            if next(renames, None) is None:
                raise KeyboardInterrupt
            return rename(*paths)

        return counted

    more = (table, *QUICK, "--splits", 2, "--resume")
    with monkeypatch.context() as patch:
        patch.setattr(comparing, "png", lambda _: b"another plot")
        for name in ("rename", "replace"):
            patch.setattr(Path, name, or_end(getattr(Path, name)))
        assert run("regression", out, *more) == (0 if renames_before_the_end == 6 else 130)
    now = {name: (out / name).read_bytes() for name in outputs(out) - {CHECKPOINT}}
    assert len({content == first[name] for name, content in now.items()}) <= 1

    assert run("regression", out, *more) == 0
    assert outputs(out) == {CHECKPOINT, RESULTS, "intervals.png"}
    assert json.loads((out / RESULTS).read_text())["settings"]["splits"] == 2
    for name, content in first.items():
        assert content in [path.read_bytes() for path in out.glob(f"earlier-*/{name}")]


def test_a_resumed_run_notices_each_changed_setting_and_value(out, table, capsys):
    assert run("regression", out, table, *QUICK) == 0
    before, lines = contents(out), table.read_text().splitlines()
    for flag, value in (("seed", 1), ("effort", 0.002)):
        assert run("regression", out, table, *QUICK, f"--{flag}", value, "--resume") == 1
        assert f"had another {flag}," in capsys.readouterr().err
    for row in range(1, len(lines)):
        for changed in (lines[row] + ".001", lines[row].replace(",", ".001,")):
            table.write_text("\n".join([*lines[:row], changed, *lines[row + 1 :]]))
            assert run("regression", out, table, *QUICK, "--resume") == 1
            assert "had another table" in capsys.readouterr().err
    assert contents(out) == before


@pytest.mark.parametrize("recipe", ["regression", "mnist"])
def test_a_checkpoint_that_lacks_a_key_is_called_damaged(recipe, out, table, digits, capsys):
    few_steps = ("--data", digits, "--steps", 10, "--methods", "sgd")
    flags = (table, *QUICK) if recipe == "regression" else few_steps
    with mock.patch.object(cli.mnist.report, "plots", return_value=[]):
        assert run(recipe, out, *flags) == 0
    state = tb.load_checkpoint(out / CHECKPOINT)
    inner = state["trials"].values() if recipe == "regression" else [state["curves"]]
    inner = [*inner, *state.get("parts", ()), *filter(None, [state.get("seconds")])]
    for part in (state, state["settings"], *inner):
        for key in {next(iter(part))} | (set(part) if part is state else set()):
            value = part.pop(key)
            tb.save_checkpoint(state, out / CHECKPOINT)
            assert run(recipe, out, *flags, "--resume") == 1, key
            assert "is damaged" in capsys.readouterr().err
            part[key] = value
    assert RESULTS in outputs(out)


def test_two_downloads_into_one_folder_fetch_once_and_show_only_whole_files(tmp_path, monkeypatch):
    midway, may_finish, fetches = threading.Event(), threading.Event(), []

    def fetch(root, download):
        fetches.append(root)
        write_digits(root / "MNIST" / "raw", lambda: midway.set() or may_finish.wait(30))

    def download_and_read():
        download(tmp_path)
        return [len(digits.labels) for digits in read_folder(tmp_path)]

    monkeypatch.setitem(sys.modules, "torchvision", mock.Mock(datasets=mock.Mock(MNIST=fetch)))
    write_digits(tmp_path / ".download.tmp" / "MNIST" / "raw" / "of a killed run")
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(download_and_read)
            assert midway.wait(30)
            second = pool.submit(download_and_read)
            with pytest.raises(TimeoutError):
                second.result(0.2)
            assert list(tmp_path.glob("MNIST/raw/*")) == []
        finally:
            may_finish.set()
    assert first.result() == second.result() == [12, 12]
    assert len(fetches) == 1
    assert len(contents(tmp_path)) == 4
