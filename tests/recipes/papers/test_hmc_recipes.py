"""``torch-bayes exploration`` and ``toy-classification``, as a user runs them."""

import pytest

from support import run_recipe

pytestmark = pytest.mark.chaotic


@pytest.mark.slow
def test_hmc_moves_furthest_and_leapfrog_keeps_its_energy(tmp_path):
    results = run_recipe("exploration", tmp_path, "--rounds", 12, "--steps", 200, plots=3)
    moves = [results[name]["mean_move"] for name in ("random_walk", "langevin", "hmc")]
    assert moves[2] > 2 * max(moves[:2])
    spans = [results[name]["banana_span"] for name in ("random_walk", "langevin", "hmc")]
    assert spans[2] > max(spans[:2])
    assert results["energy_growth"]["euler"] == pytest.approx(1.09**20)
    assert results["energy_growth"]["leapfrog"] == pytest.approx(1, abs=0.3**2 / 4)


@pytest.mark.slow
def test_sgld_and_its_students_are_nearer_to_hmc_than_sgd_is(tmp_path):
    results = run_recipe("toy-classification", tmp_path, "--steps", 600, plots=1)
    for name in ("sgld", "student_100", "second_hmc_run"):
        assert results[name]["kl"] < results["sgd"]["kl"] / 2
