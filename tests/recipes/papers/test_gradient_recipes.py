"""Welling and Teh's three experiments."""

import gzip
import os
from pathlib import Path

import pytest
import torch

import torch_bayes as tb
from support import assert_same_bits, keep_data, run_recipe
from torch_bayes.recipes import cli
from torch_bayes.recipes.common.errors import UsageError
from torch_bayes.recipes.papers import ica, logistic_data

DATA = os.environ.get("TORCH_BAYES_DATA")
ROWS = [f"{(-1) ** row:+} 1:{row} {2 + row % 3}:0.5" for row in range(12)]


@pytest.mark.chaotic
def test_mixture_finds_both_modes_and_small_steps_are_rarely_rejected(tmp_path):
    results = run_recipe("mixture", tmp_path, "--steps", 2000, plots=2)
    # In so short a run, each of the 200 chains is worth about one draw.
    assert results["sgld"]["upper_mass"] == pytest.approx(
        results["exact"]["upper_mass"], abs=4.5 * 0.5 / 200**0.5
    )
    assert results["sgld"]["std"] == pytest.approx(results["exact"]["std"], rel=4.5 / 400**0.5)
    noise, rates = results["noise"], results["mala"]["rejection_rate"]
    assert noise["gradient"][0] > noise["injected"][0]
    assert noise["gradient"][-1] < noise["injected"][-1] / 5
    assert rates[0] > 0.1 > 1e-3 > rates[3] > rates[-1]


@pytest.mark.chaotic
@pytest.mark.slow
def test_ica_unmixes_the_heavy_sources(tmp_path, monkeypatch):
    keep_data(monkeypatch, ica, "mixed_sources")  # Some mixtures take more passes.
    results = run_recipe("ica", tmp_path, "--passes", 1000, plots=1)
    assert results["sgld"]["amari_distance"] < 0.1  # A random matrix has about 0.4.
    assert len(results["sgld"]["instability"]) == 6


@pytest.mark.chaotic
@pytest.mark.slow
def test_ica_finds_the_gaussian_sources_unstable():
    """Their rotation is a slow random walk, whose spread takes many chains to measure."""
    (x, mixing), model = ica.mixed_sources(), ica.Unmixing(6)
    model.weight.data = 1.8 * mixing.inverse()  # The logistic density has an sd of 1.8.
    samples = tb.sample(
        model,
        ica.OwnDensity(),
        (x, torch.zeros(len(x))),
        sampler=lambda params: tb.SGLD(params, ica.LR, num_data=len(x), prior_precision=1.0),
        **{"steps": 4000, "every": 400, "chains": 24, "batch_size": ica.BATCH},
    )
    draws = samples.stack()["weight"].transpose(0, 1).flatten(0, 1)
    instability = ica.judge(draws, torch.zeros(len(draws)), x, mixing)["instability"]
    assert min(instability[4:]) > max(instability[:4])


def test_amari_distance_of_known_matrices():
    scaled_permutation = torch.tensor([[0, 2.0, 0], [0, 0, -5], [1, 0, 0]])
    products = torch.stack([scaled_permutation, torch.ones(3, 3)])
    assert ica.amari_distance(products).tolist() == [0, 1]


@pytest.mark.chaotic
def test_logistic_on_the_bundled_set(tmp_path):
    results = run_recipe("logistic", tmp_path, plots=1)
    assert results["one_pass"]["passes"] == 1
    assert results["sgld"]["accuracy"] > 0.9  # The commoner class has 63%.


@pytest.mark.skipif(not DATA, reason="needs a9a in the folder TORCH_BAYES_DATA")
@pytest.mark.chaotic
@pytest.mark.slow
def test_a9a_reaches_85_percent_within_one_pass(tmp_path):
    results = run_recipe("logistic", tmp_path, "--data", Path(DATA), "--passes", 1, plots=1)
    assert results["one_pass"]["accuracy"] > 0.845


def read(folder, content, name="rows"):
    (folder / name).write_bytes(content)
    torch.manual_seed(0)
    return logistic_data.read(folder / name)


@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n"])
def test_files_as_people_save_them(tmp_path, newline):
    saved = gzip.compress(newline.join(ROWS).encode("utf-8-sig"))
    assert_same_bits(read(tmp_path, saved, "rows.gz"), read(tmp_path, "\n".join(ROWS).encode()))


def test_a_test_file_may_lack_a_feature_and_a_class(tmp_path):
    (tmp_path / "rows.t").write_text("+1 2:7\n")
    train, test = read(tmp_path, "\n".join(ROWS).encode())
    assert (train[0][1].tolist(), train[1][:2].tolist()) == ([1, 0, 0.5, 0], [1, 0])
    assert (test[0].tolist(), test[1].tolist()) == ([[0, 7, 0, 0]], [1])


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        (b"3 1:1", "must hold two classes"),
        (b"+1,0.5,2", "not in LIBSVM's format"),
        (b"+1 1:nan", "Example 13 .* holds NaN"),
        (b"+1 1000000000:1", "past the limit"),
        (b"\xff", "not UTF-8"),
    ],
)
def test_bad_files_are_named(tmp_path, last_line, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, "\n".join([*ROWS, ""]).encode() + last_line)


def test_a_missing_empty_or_cut_file_is_an_error_without_a_traceback(tmp_path, capsys):
    (tmp_path / "empty").touch()
    (tmp_path / "cut.gz").write_bytes(gzip.compress("\n".join(ROWS).encode())[:30])
    causes = {"": "holds no a9a", "none": "No such file", "empty": "no examples"}
    for name, cause in (causes | {"cut.gz": "damaged"}).items():
        assert cli.main(["logistic", "--data", str(tmp_path / name)]) == 1
        assert cause in capsys.readouterr().err
