"""Tuning α and β, against the dense evidence's own slopes and a linear model's exact evidence."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_bayes as tb
from architectures import CASES
from dense import STRUCTURES, Dense, assert_matches_dense
from torch_bayes.laplace import fitting

every_structure = pytest.mark.parametrize("structure", STRUCTURES)
NAMES = ["0.weight", "0.bias", "2.weight", "2.bias"]
GROUPS = {
    "all": [NAMES],
    "layer": [NAMES[:2], NAMES[2:]],
    "tensor": [[name] for name in NAMES],
    "named": [["0.bias", "2.bias"], ["2.weight"]],
}


def problem(count=25):
    model, x = CASES["tanh"].model(), torch.randn(count, 3).double()
    return model, x, model(x).detach() + torch.randn(count, 4) * torch.tensor([0.1, 0.2, 0.4, 0.8])


def assert_is_a_peak(log_evidence):
    """``log_evidence`` takes the factor by which one hyperparameter is changed."""
    below, here, above = (log_evidence(factor) for factor in (1 / 1.001, 1, 1.001))
    assert here > max(below, above)
    assert abs(above - below) / 0.002 < 1e-4


@every_structure
@pytest.mark.parametrize("groups", GROUPS)
def test_each_alpha_ends_at_the_peak(structure, groups):
    model, x, y = problem()
    laplace = tb.Laplace(model, tb.Gaussian(5), structure=structure, prior_precision=0.01).fit(
        (x, y)
    )
    named = {"biases": "*.bias", "rest of the head": ["2"]}
    tuning = laplace.optimize_hyperparameters(groups=named if groups == "named" else groups)
    assert tuning.converged
    assert len(tuning.prior_precision) == len(GROUPS[groups])
    assert tuning.log_evidence == pytest.approx(laplace.log_evidence())

    prior = laplace.prior_precision
    prior = dict.fromkeys(NAMES, prior) if groups == "all" else prior
    assert (prior["0.weight"] == 0.01) == (groups == "named")
    dense = Dense(model, laplace.likelihood, x, y)
    curvature = dense.structured(structure)
    for group in GROUPS[groups]:
        assert len({prior[name] for name in group}) == 1
        assert_is_a_peak(
            lambda f, group=group: dense.log_evidence(
                curvature, prior | {n: f * prior[n] for n in group}
            )
        )


@every_structure
@pytest.mark.parametrize("std", [5.0, [1e-3, 1, 1, 30]], ids=["shared", "each"])
@pytest.mark.parametrize("count", [3, 20], ids=["few", "many"])
def test_the_noise_ends_at_the_peak(structure, std, count):
    model, x, y = problem(count)
    laplace = tb.Laplace(model, given := tb.Gaussian(std), structure=structure).fit((x, y))
    assert laplace.optimize_hyperparameters(max_iterations=3000, tolerance=1e-8).converged
    assert given.std.tolist() == std
    tuned = laplace.likelihood.std
    assert tuned.shape == given.std.shape

    def log_evidence(factor, output):
        changed = tuned.flatten().clone()
        changed[output] *= factor
        dense = Dense(model, tb.Gaussian(changed), x, y)
        return dense.log_evidence(dense.structured(structure), laplace.prior_precision)

    assert_is_a_peak(lambda factor: log_evidence(factor, output=-1))


@every_structure
def test_each_inputs_alpha_ends_at_the_peak(structure):
    model, x, y = problem()
    laplace = tb.Laplace(model, tb.Gaussian(0.3), structure=structure).fit((x, y))
    tuning = laplace.optimize_hyperparameters(relevance=True, noise=False)
    assert laplace.likelihood.std == 0.3
    assert list(tuning.prior_precision)[:4] == [
        "0.weight[0]",
        "0.weight[1]",
        "0.weight[2]",
        "0.bias",
    ]
    dense, prior = Dense(model, laplace.likelihood, x, y), laplace.prior_precision
    curvature = dense.structured(structure)
    for column in torch.eye(3).double():
        assert_is_a_peak(
            lambda f, column=column: dense.log_evidence(
                curvature, prior | {"0.weight": prior["0.weight"] * f**column}
            )
        )
    assert_matches_dense(laplace, dense, x[:2])


@given(
    st.integers(0, 999),
    st.sampled_from(["full", "gram", "kron"]),
    st.floats(-3, 3),
    st.floats(-2, 2),
)
def test_a_linear_models_evidence_is_exact(seed, structure, log_alpha, log_std):
    torch.manual_seed(seed)
    alpha, std, x, y = (
        10**log_alpha,
        10**log_std,
        torch.randn(7, 3).double(),
        torch.randn(7).double(),
    )
    features, model = torch.cat([x, x[:, :1] ** 0], 1), nn.Linear(3, 1).double()
    weights = torch.linalg.solve(
        features.T @ features + alpha * std**2 * torch.eye(4).double(), features.T @ y
    )
    model.load_state_dict({"weight": weights[None, :3], "bias": weights[3:]})
    covariance = features @ features.T / alpha + std**2 * torch.eye(7).double()
    marginal = torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y)
    laplace = tb.Laplace(model, tb.Gaussian(std), structure=structure, prior_precision=alpha)
    assert laplace.fit((x, y)).log_evidence() == pytest.approx(marginal.item(), rel=1e-7)


def test_a_curvature_far_below_the_prior_does_not_make_the_iteration_swing():
    model, x = nn.Linear(1, 1, False), torch.full((2, 1), 1e-3)
    laplace = tb.Laplace(model, tb.Gaussian(1)).fit((x, x))
    assert laplace.optimize_hyperparameters(noise=False).iterations < 30


def test_a_layer_that_the_data_never_reach_keeps_its_alpha():
    case = CASES["unused layer"]
    for structure in STRUCTURES:
        laplace = tb.Laplace(case.model(), tb.Categorical(), structure=structure, prior_precision=3)
        assert (
            laplace.fit((case.inputs(8), torch.arange(8) % 4)).optimize_hyperparameters().converged
        )
        assert laplace.prior_precision["b.weight"] == pytest.approx(3)


def test_not_converging_is_reported():
    model, x, y = problem()
    laplace = tb.Laplace(model, tb.Gaussian(5)).fit((x, y))
    before = laplace.log_evidence()
    with pytest.warns(match="not converged in 2 iterations"):
        assert not laplace.optimize_hyperparameters(max_iterations=2).converged
    assert laplace.log_evidence() > before

    perfect = tb.Laplace(model, tb.Gaussian(5)).fit((x, model(x).detach()))
    with pytest.warns(match="fits its data perfectly"):
        perfect.optimize_hyperparameters(max_iterations=30)
    assert perfect.likelihood.std == 5


def test_outputs_that_share_one_curvature_share_one_change_of_noise(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_BYTES_IN_PARTS", 0)
    model, x, y = problem()
    laplace = tb.Laplace(model, tb.Gaussian([1, 2, 4, 8])).fit((x, y))
    with pytest.warns(match="one common factor"):
        laplace.optimize_hyperparameters()
    assert (laplace.likelihood.std / laplace.likelihood.std[0]).tolist() == pytest.approx(
        [1, 2, 4, 8]
    )
    assert_matches_dense(laplace, Dense(model, laplace.likelihood, x, y), x[:2])
    laplace.likelihood.std[0] = 7
    with pytest.raises(ValueError, match="Call fit again"):
        laplace.log_evidence()
