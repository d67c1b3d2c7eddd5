"""``torch-bayes classification``, and ``predict`` with the models that the recipes save."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

from support import run_recipe
from torch_bayes.integrations.sklearn import BayesianRegressor
from torch_bayes.recipes import cli
from torch_bayes.recipes.tables.baselines import BASELINES, tuned
from torch_bayes.recipes.tables.splits import seeded_splits

pytestmark = pytest.mark.chaotic
CLASSES = ["@low", "high"]


def houses(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"size": random.normal(size=rows), "kind": ["flat", "house"] * (rows // 2)}
    )
    price = 100 * table["size"] + 150 * (table.kind == "house") + random.normal(0, 10, rows)
    table.loc[:1, "size"] = table.loc[2, "kind"] = None
    return table, price


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with both recipes' runs, and the new rows that each predicted."""
    folder, (table, price) = tmp_path_factory.mktemp("runs"), houses(120)
    table.assign(price=price).to_parquet(folder / "regression.parquet")
    table.assign(band=np.where(price < 75, *CLASSES)).to_excel(folder / "classification.xlsx")
    (folder / "new.csv").write_text("Kind;size\nflat;-1,5\nhouse;1\nhouse;\n")
    flags = ("--splits", 1, "--effort", 0.02, "--predict", folder / "new.csv")
    for path in (folder / "regression.parquet", folder / "classification.xlsx"):
        methods = ("--methods", "auto") * (path.stem == "regression")
        run_recipe(path.stem, folder / path.stem, path, *flags, *methods, plots=1)
    return folder


def predicted(model, new, out):
    assert cli.main(["predict", str(model), str(new), "--out", str(out)]) == 0
    return pd.read_csv(out / "predictions.csv", sep=";", decimal=",")


def test_saved_models_answer_as_their_runs_did_and_mistakes_are_named(runs, tmp_path, capsys):
    found = predicted(runs / "regression", runs / "new.csv", tmp_path)
    assert "Column 'size' of" in capsys.readouterr().out
    files = [folder / "predictions.csv" for folder in (tmp_path, runs / "regression")]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert found["mean"][:2].tolist() == pytest.approx([-150, 250], abs=35)
    assert ((found.lower < found["mean"]) & (found["mean"] < found.upper)).all()
    model = BayesianRegressor.load(path := runs / "regression" / "model.safetensors")
    frame = found.rename(columns={"Kind": "kind"})[["size", "kind"]]
    np.testing.assert_allclose(model.predict(frame), found["mean"], rtol=1e-6)

    found = predicted(runs / "classification" / "model.safetensors", runs / "new.csv", tmp_path)
    assert found["class"][:2].tolist() == ["'@low", "high"]
    np.testing.assert_allclose(found["p(@low)"] + found["p(high)"], 1, rtol=1e-5)
    assert found["p(@low)"][0] > 0.9
    results = json.loads((runs / "classification" / "results.json").read_text())
    assert all(results[name]["error_percent"] < 30 for name in ("auto", *BASELINES))
    assert "lacks 2 of its 120 values, imputed" in " ".join(results["notes"])

    (cut := runs / "cut").write_bytes(path.read_bytes()[:-9])
    for model, new, out, message in [
        (tmp_path, "new.csv", "other", "no model at .* if auto is among"),
        (path.with_stem("checkpoint"), "new.csv", "other", "not a model from a recipe"),
        (cut, "new.csv", "other", "Cannot open the model"),
        (path, "new.csv", "regression", "holds the model's own run"),
        (path, "regression/results.json", "other", "not a JSON object"),
    ]:
        assert cli.main(["predict", str(model), str(runs / new), "--out", str(runs / out)]) == 1
        assert re.search(message, capsys.readouterr().err)
    assert not (runs / "other").exists()


@pytest.mark.parametrize(
    ("labels", "indices", "message"),
    [
        (["a", "b"] * 6 + [""], None, "row 14, column 'y': the target is missing"),
        (["a", "b"] * 6 + ["c"], None, "'c' has 1"),
        (["a", "b", "A"] * 4, None, "'A' and 'a'"),
        (["a"] * 3 + ["b"] * 9, "0,1", "leaves 1 rows of the class 'a'"),
    ],
)
def test_doubtful_classes_are_refused(tmp_path, capsys, labels, indices, message):
    pd.DataFrame({"x": range(len(labels)), "y": labels}).to_csv(path := tmp_path / "t.csv")
    if indices:
        (tmp_path / "test_indices.csv").write_text(indices)
    assert cli.main(["classification", str(path), "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err


def test_a_rare_class_keeps_two_rows_to_train_on():
    labels = torch.tensor([0] * 3 + [1] * 27)
    held = torch.stack(seeded_splits(30, 300, 0, labels))
    assert (held.shape[1], (held < 3).sum(1).max(), len(held.unique())) == (3, 1, 30)


@pytest.mark.parametrize("method", BASELINES)
def test_a_tuned_baseline_finds_no_pattern_in_noise(method):
    x, y = np.random.default_rng(0).normal(size=(400, 5)), np.arange(100) % 2
    x[1:, 0] = np.nan
    probabilities = tuned(method, x[:100], y, 0.05, 0).predict_proba(x[100:])
    assert -np.log(probabilities).mean() == pytest.approx(np.log(2), abs=0.02)
