"""``torch-bayes priors`` and ``gp-vs-network``, as a user runs them."""

import pytest

from support import run_recipe


@pytest.mark.chaotic
def test_the_gallery_turns_brownian_and_gaussian(tmp_path):
    results = run_recipe("priors", tmp_path, "--max-width", 100, "--draws", 2000, plots=4)
    roughness = [results["roughness"][name] for name in ("brownian", "fractional", "smooth")]
    assert roughness == sorted(roughness)
    gaps = [row["gap_to_step_kernel"] for row in results["tanh_to_brownian"]]
    assert gaps == sorted(gaps, reverse=True)
    assert gaps[-1] < 0.02
    kurtosis = [row["excess_kurtosis"] for row in results["joint_law"]]
    assert kurtosis[0] > 0.5 > abs(kurtosis[-1])


@pytest.mark.slow
@pytest.mark.chaotic
def test_a_wide_network_is_near_to_the_process_and_does_not_overfit(tmp_path):
    results = run_recipe("gp-vs-network", tmp_path, "--widths", 1, 100, plots=2)
    (narrow, wide), process = results["networks"], results["process"]
    assert wide["gap_to_process"] < 0.1 < narrow["gap_to_process"]  # The functions' sd is about 1.
    assert wide["test_rmse"] < min(wide["least_squares_test_rmse"], narrow["test_rmse"])
    assert wide["log_evidence"] == pytest.approx(process["log_evidence"], abs=1)
