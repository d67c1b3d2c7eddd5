"""What is drawn at random: weights, class probabilities, functions and the curvature's estimate."""

import pytest
import torch
from torch import nn

import torch_bayes as tb
from architectures import CASES
from dense import STRUCTURES, Dense, targets_for
from support import assert_same_bits, assert_within_error
from torch_bayes.laplace import gaussian

every_structure = pytest.mark.parametrize("structure", STRUCTURES)


def fitted(case, likelihood, **options):
    case = CASES[case]
    model, x = case.model(), case.inputs(8)
    y = targets_for(likelihood, model(x))
    laplace = tb.Laplace(model, likelihood, **options).fit((x, y))
    return laplace, Dense(model, likelihood, x, y, laplace.parameter_names), x, y


@every_structure
def test_drawn_weights_have_the_posteriors_mean_and_covariance(structure):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)).double()
    x, y = torch.randn(6, 2).double() + 1, torch.randn(6)
    prior = {"0.weight": torch.tensor([1.0, 3]), "0.bias": 0.5, "2.weight": 2.0, "2.bias": 2.0}
    laplace = tb.Laplace(model, tb.Gaussian(0.2), structure=structure, prior_precision=prior)
    dense = Dense(model, tb.Gaussian(0.2), x, y)
    stacks = laplace.fit((x, y)).sample(2000).stack()
    draws = torch.cat([stacks[name][0].flatten(1) for name in dense.params], 1)
    root = torch.linalg.cholesky(dense.structured(structure) + dense.alphas(prior).diag())
    white = (draws - dense.weights) @ root
    assert_within_error(white, 0, resolves=0.25)
    assert_within_error(white.unsqueeze(1) * white.unsqueeze(2), torch.eye(9), resolves=0.35)


def test_draws_keep_the_other_weights_and_leave_the_model_alone(tmp_path):
    laplace, _, x, _ = fitted("batch norm", tb.Gaussian(0.5), subset="last_layer")
    samples, state = laplace.sample(3, seed=1), laplace.model.state_dict()
    changed = [name for name, tensor in samples[2].items() if not torch.equal(tensor, state[name])]
    assert changed == laplace.parameter_names == ["3.weight", "3.bias"]
    on_disk = laplace.sample(3, seed=1, directory=tmp_path)
    assert_same_bits(on_disk.predict(x).variance, samples.predict(x).variance)
    assert not torch.equal(laplace.sample(1)[0]["3.bias"], laplace.sample(1)[0]["3.bias"])
    with pytest.raises(ValueError, match="already holds draws"):
        laplace.sample(1, directory=tmp_path)


@pytest.mark.parametrize("likelihood", [tb.Categorical(), tb.Bernoulli()], ids=str)
@pytest.mark.parametrize(
    ("case", "options", "most_outputs"),
    [
        ("tanh", {}, 512),
        ("tanh", {"subset": "last_layer"}, 512),
        ("tanh", {"subset": "last_layer", "structure": "full"}, 512),
        ("sequence", {"subset": "last_layer"}, 512),
        ("mixed sequence", {"structure": "diag"}, 512),
        ("sequence", {}, 1),
    ],
)
def test_monte_carlo_probabilities(likelihood, case, options, most_outputs, monkeypatch):
    monkeypatch.setattr(gaussian, "MOST_JOINT_OUTPUTS", most_outputs)
    laplace, dense, x, y = fitted(case, likelihood, **options)
    output, covariance = dense.output_covariance(dense.structured(laplace.structure), 1.0, x[:1])
    normal = torch.distributions.MultivariateNormal(output.flatten(), covariance)
    each = likelihood.predictive(normal.sample([100_000]).view(-1, *output.shape[1:]))
    joint = each.log_prob(y[:1].expand(100_000, *y.shape[1:])).exp()
    expected = torch.cat([each.probs.flatten(1), each.entropy.view(100_000, -1), joint[:, None]], 1)

    def estimate(seed):
        p = laplace.predict(
            x[:1], link="monte_carlo", draws=40 if most_outputs == 1 else 200, seed=seed
        )
        own_entropy = p.entropy - p.mutual_information
        return torch.cat([p.probs.flatten(), own_entropy.flatten(), p.log_prob(y[:1]).exp()])

    # Each replicate has its own share of the reference, so the error counts that of both.
    replicates = torch.stack([estimate(seed) for seed in range(40)])
    assert_within_error(replicates - expected.view(40, 2500, -1).mean(1), 0, resolves=0.07)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_the_probits_mutual_information_is_that_of_the_gaussian_logits(subset):
    laplace, _, x, _ = fitted("tanh", tb.Categorical(), subset=subset)
    probit, sampled = laplace.predict(x), laplace.predict(x, link="monte_carlo")
    torch.testing.assert_close(probit.mutual_information, sampled.mutual_information)
    torch.testing.assert_close(
        laplace.predict(x, batch_size=3).mutual_information, probit.mutual_information
    )
    assert (probit.mutual_information > 0.02).all()
    laplace.prior_precision = 1e12
    assert laplace.predict(x).mutual_information.max() < 1e-9


@pytest.mark.parametrize("likelihood", [tb.Gaussian(0.3), tb.HeteroscedasticGaussian()], ids=str)
def test_sampled_functions_and_intervals(likelihood):
    laplace, _, x, _ = fitted("linear", likelihood)
    prediction = laplace.predict(x[:6], joint=True)  # More inputs than the line has freedom for.
    functions = prediction.sample_functions(20_000)
    scaled = ((functions - prediction.mean) / prediction.epistemic_variance.sqrt()).flatten(1)
    stds = prediction.covariance.diagonal().sqrt()
    correlations = prediction.covariance / stds / stds[:, None]
    assert_within_error(scaled[:, :1] * scaled, correlations[0], resolves=0.1)
    noise = (prediction.variance - prediction.epistemic_variance).sqrt() * torch.randn_like(
        functions
    )
    lower, upper = prediction.interval(0.8)
    assert_within_error(
        (lower < functions + noise) & (functions + noise < upper), 0.8, resolves=0.03
    )


@every_structure
@pytest.mark.parametrize("likelihood", [tb.Categorical(), tb.Gaussian([1, 2, 3, 4])], ids=str)
def test_the_curvatures_estimate_is_unbiased(structure, likelihood):
    """Far below the prior, γ is linear in the curvature."""
    options = {"structure": structure, "prior_precision": 1e6}
    exact, _, x, y = fitted("mixed sequence", likelihood, subset=["a", "b"], **options)

    def gammas(laplace):
        return torch.tensor([*laplace.effective_parameters("tensor").values()], dtype=torch.float64)

    estimates = [
        gammas(
            tb.Laplace(
                exact.model, likelihood, subset=["a", "b"], mc_samples=5, seed=seed, **options
            ).fit((x, y))
        )
        for seed in range(25)
    ]
    assert not torch.equal(estimates[0], estimates[1])
    assert_within_error(torch.stack(estimates) / gammas(exact), 1, resolves=0.5)
