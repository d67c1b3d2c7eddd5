"""Ctrl-C ends the ``torch-bayes`` command quietly, whenever it comes."""

import configparser
import functools
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import torch_bayes as tb
from torch_bayes.recipes import cli
from torch_bayes.recipes.papers import ica

ROOT = Path(__file__).parents[2]
SCRIPT = """
import pkgutil, signal, sys
signal.signal(signal.SIGINT, signal.{handler})
sys.path.insert(0, {folder!r})
sys.exit(pkgutil.resolve_name({entry!r})())
"""
INTERRUPTS = "import signal\nsignal.raise_signal(signal.SIGINT)\n"
HIDES_IT = f"try:\n    exec({INTERRUPTS!r})\nexcept KeyboardInterrupt:\n    raise ImportError\n"


def command_with(folder, modules, handler="default_int_handler"):
    """Runs the installed entry point, with these sources in place of slow imports."""
    for name, source in modules.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    entry = setup["options.entry_points"]["console_scripts"].partition("=")[2].strip()
    script = SCRIPT.format(handler=handler, folder=str(folder), entry=entry)
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stderr


def fake_cli(source):
    return {"torch_bayes/__init__.py": "", "torch_bayes/recipes/cli.py": source}


@pytest.mark.parametrize("source", [INTERRUPTS, HIDES_IT], ids=["plain", "as an ImportError"])
def test_during_the_imports(source, tmp_path):
    assert command_with(tmp_path, {"torch.py": source}) == (130, "")


def test_after_the_imports_the_recipe_sees_it(tmp_path):
    source = f"def main():\n    try: exec({INTERRUPTS!r})\n    except KeyboardInterrupt: return 7"
    assert command_with(tmp_path, fake_cli(source)) == (7, "")


def test_a_job_that_ignores_it_goes_on(tmp_path):
    modules = fake_cli(f"{INTERRUPTS}def main(): return 7")
    assert command_with(tmp_path, modules, "SIG_IGN") == (7, "")


@pytest.mark.filterwarnings("ignore:Interrupted")
def test_during_sampling_no_results_come_from_the_shortened_chain(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tb, "sample", functools.partial(tb.sample, compile=False))
    calls, forward = itertools.count(), ica.Unmixing.forward

    def interrupt_once(model, x):
        if next(calls) == 100:
            raise KeyboardInterrupt
        return forward(model, x)

    monkeypatch.setattr(ica.Unmixing, "forward", interrupt_once)
    assert cli.main(["ica", "--out", str(tmp_path), "--passes", "500"]) == 130
    assert capsys.readouterr().err.endswith("Interrupted.\n")
    assert not (tmp_path / "results.json").exists()
