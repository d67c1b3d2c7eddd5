"""``torch-bayes regression``, as a user runs it."""

import csv
import math
import os
from pathlib import Path

import pytest
import torch

from support import run_recipe
from torch_bayes.recipes import cli
from torch_bayes.recipes.tables import comparing, methods, regression

METHODS = regression.Regressions.methods
UCI = Path(os.environ.get("TORCH_BAYES_DATA", "")) / "uci"
SCORES = ("rmse", "log_likelihood", "coverage")
NOISE = 20.0
QUICK = ("--methods", "sgd", "--effort", 0.005)


def truth(size, is_large):
    return 5000 + 100 * size + 150 * is_large


def write_table(path, rows, scale=1):
    generator = torch.Generator().manual_seed(0)
    size, noise = torch.randn(2, rows, generator=generator, dtype=torch.float64)
    is_large = torch.arange(rows) % 2
    prices = scale * (truth(size, is_large) + NOISE * noise)
    cells = zip(size.tolist(), is_large.tolist(), prices.tolist(), strict=True)
    lines = (f"{size},{('flat', 'house')[kind]},{price}\n" for size, kind, price in cells)
    path.write_text("size,kind,price\n" + "".join(lines))
    return path


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv", 40)


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than a quick fit."""
    monkeypatch.setattr(regression.Regressions, "plot", lambda *_: None)
    monkeypatch.setattr(comparing, "png", lambda _: b".PNG")


def refusal(capsys, *flags):
    assert cli.main(["regression", *map(str, flags)]) == 1
    return capsys.readouterr().err


@pytest.mark.chaotic
def test_every_method_learns_and_reports(tmp_path, table, capsys, monkeypatch):
    # So little effort would leave Laplace two steps, and it learns nothing in those at times.
    steps = methods.Methods._steps
    monkeypatch.setattr(methods.Methods, "_steps", lambda *own: max(12, steps(*own)))
    flags = (table, "--methods", "all", "--splits", 1, "--effort", 0.02)
    results = run_recipe("regression", tmp_path / "out", *flags, plots=1)
    printed = capsys.readouterr().out
    for method in METHODS:
        assert results[method]["rmse"] < 80  # The prices' own spread is 130.
        assert f"{results[method]['log_likelihood']:.3f}" in printed
    assert results["best"] == max(METHODS, key=lambda name: results[name]["log_likelihood"])


def scores_on_many_rows(folder, method, training_rows=400):
    """Over 2,000 test rows, the truth's own scores have standard errors of 1.6%, 0.016, 0.005."""
    table = write_table(folder / "table.csv", 2000 + training_rows)
    (folder / "test_indices.csv").write_text(",".join(map(str, range(2000))))
    return run_recipe("regression", folder, table, "--methods", method, plots=1)[method]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.chaotic
def test_each_method_comes_near_the_true_noise(tmp_path, method):
    # SGD takes its noise level from a tenth of the rows, and 40 would leave that to chance.
    result = scores_on_many_rows(tmp_path, method, 4000 if method == "sgd" else 400)
    assert result["rmse"] == pytest.approx(NOISE, rel=0.1)
    ideal = -math.log(NOISE * math.sqrt(2 * math.pi * math.e))
    assert result["log_likelihood"] == pytest.approx(ideal, abs=0.15)
    assert result["coverage"] == pytest.approx(0.95, abs=0.05 if method == "sgd" else 0.04)


@pytest.mark.slow
@pytest.mark.chaotic
def test_sgds_rmse_is_that_of_the_true_noise(tmp_path):
    assert scores_on_many_rows(tmp_path, "sgd")["rmse"] == pytest.approx(NOISE, rel=4.5 * 0.016)


@pytest.mark.slow
@pytest.mark.skipif(not UCI.is_dir(), reason="set TORCH_BAYES_DATA to a folder that holds uci")
@pytest.mark.chaotic
def test_sghmc_beats_the_published_hmc_on_yachts(tmp_path):
    flags = (UCI / "yacht" / "data.csv", "--methods", "sghmc", "--splits", 2)
    assert run_recipe("regression", tmp_path, *flags, plots=1)["sghmc"]["log_likelihood"] > -1.62


def test_scores_are_in_the_targets_own_units(tmp_path, no_plot):
    one, other = (
        run_recipe("regression", tmp_path, path, *QUICK, "--splits", 2, plots=1)["sgd"]
        for path in (write_table(tmp_path / f"{scale}.csv", 40, scale) for scale in (1, 1024))
    )
    assert other["rmse"] == pytest.approx(1024 * one["rmse"])
    assert other["log_likelihood"] == pytest.approx(one["log_likelihood"] - math.log(1024))
    assert other["coverage"] == one["coverage"]
    first, second = one["by_split"]["rmse"]
    assert one["standard_error"]["rmse"] == pytest.approx(abs(first - second) / 2)


@pytest.mark.chaotic
def test_with_no_file_it_takes_the_diabetes_data(tmp_path, no_plot, capsys):
    results = run_recipe("regression", tmp_path, *QUICK, plots=1)
    assert "442 rows, to predict 'progression' from 10 columns" in capsys.readouterr().out
    assert 45 < results["sgd"]["rmse"] < 70  # Linear regression gives 55, and the mean 77.


def test_the_listed_rows_are_held_out_and_never_seen(tmp_path, table, no_plot):
    lines = table.read_text().splitlines()
    lines[4] = lines[4].rpartition(",")[0] + ",1005000"
    table.write_text("\n".join(lines))
    (tmp_path / "test_indices.csv").write_text("3\r\n\r\n")
    result = run_recipe("regression", tmp_path / "out", table, *QUICK, plots=1)["sgd"]
    assert result["by_split"]["rmse"] == [pytest.approx(1e6, abs=500)]
    assert result["coverage"] == 0


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ("1,2\n3,40", "row 2, column 2: '40' is not a row from 0 to 39"),
        ("1,-2", "row 1, column 2: '-2' is not a row"),
        ("1;2;1", "row 1, column 3: '1' comes twice"),
        (",".join(map(str, range(38))), "leaves 2 rows to train on"),
        ("1,2", "--splits 2 is more than the 1 in"),
        ("\n", "is empty"),
    ],
)
def test_bad_splits_are_refused(tmp_path, table, capsys, indices, message):
    (tmp_path / "test_indices.csv").write_text(indices)
    assert message in refusal(capsys, table, "--splits", 2, "--out", tmp_path / "out")


@pytest.mark.chaotic
def test_new_rows_get_intervals_and_keep_their_text(tmp_path, table, no_plot):
    (new := tmp_path / "new.csv").write_text("mean;Kind;size\n=1+1;flat;-0,5\nb;house;1\nc;flat;30")
    flags = (table, "--methods", "gp", "--splits", 1, "--effort", 0.25, "--predict", new)
    run_recipe("regression", tmp_path, *flags, plots=1)
    lines = (tmp_path / "predictions.csv").read_text("utf-8-sig").splitlines()
    header, *rows = csv.reader(lines, delimiter=";")
    assert header[2:] == ["size", "predicted_mean", "predicted_lower", "predicted_upper"]
    assert rows[0][:3] == ["'=1+1", "flat", "-0,5"]
    values = torch.tensor([[float(cell.replace(",", ".")) for cell in row[3:]] for row in rows])
    assert values[:2, 0].tolist() == pytest.approx([truth(-0.5, 0), truth(1, 1)], abs=2 * NOISE)
    near, _, far = values[:, 2] - values[:, 1]
    assert near == pytest.approx(2 * 1.96 * NOISE, rel=0.5)
    assert far > 3 * near


def test_a_resumed_run_repeats_no_fit_and_equals_a_whole_one(
    tmp_path, table, no_plot, monkeypatch, capsys
):
    whole = run_recipe("regression", tmp_path / "whole", table, *QUICK, "--splits", 3, plots=1)
    run_recipe("regression", out := tmp_path / "out", table, *QUICK, "--splits", 2, plots=1)
    seeds, sgd = [], methods.Methods.sgd
    monkeypatch.setattr(methods.Methods, "sgd", lambda m: seeds.append(m.seed) or sgd(m))
    resumed = run_recipe("regression", out, table, *QUICK, "--splits", 3, "--resume", plots=1)
    assert [resumed["sgd"][name] for name in SCORES] == [whole["sgd"][name] for name in SCORES]
    assert seeds == [2]
    flags = (table, *QUICK, "--resume", "--out", out)
    assert "had another table" in refusal(capsys, *flags, "--ignore", "kind")


def test_a_default_method_that_cannot_take_the_table_is_left_out(
    tmp_path, table, no_plot, monkeypatch
):
    monkeypatch.setitem(methods.MOST_TRAINING_ROWS, "gp", 35)
    monkeypatch.setattr(regression.Regressions, "default_methods", ("sgd", "gp"))
    table.write_text(table.read_text() + ",flat,5000\n1,,5100\n")
    results = run_recipe("regression", tmp_path, table, "--effort", 0.005, "--splits", 1, plots=1)
    assert (results["settings"]["methods"], results["sgd"]["rmse"] < 200) == (["sgd"], True)
    assert results["notes"][-1].endswith("so it is left out.")


def test_a_refusal_comes_before_any_fit_or_file(tmp_path, table, capsys, monkeypatch):
    (new := tmp_path / "new.csv").write_text("size,kind\n1,flat\nx,flat\n")
    flags = (table, "--out", out := tmp_path / "out")
    assert "row 3, column 'size'" in refusal(capsys, *flags, "--predict", new)
    assert "Cannot read" in refusal(capsys, *flags, "--predict", tmp_path / "none.csv")
    monkeypatch.setitem(methods.MOST_TRAINING_ROWS, "gp", 35)
    assert "gp takes at most 35 training rows, and this table gives 36" in refusal(
        capsys, *flags, "--methods", "gp"
    )
    assert not out.exists()
