"""The Metropolis family, priors and Gibbs steps in ``tb.sample``."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Cauchy, Gamma, Laplace, Normal, Uniform
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, fixed_data, mlp
from torch_bayes.compiling import rewrites
from torch_bayes.data import minibatches
from torch_bayes.running import exact_chains

X = fixed_data()[0].double()
Y = X[:, :2].sin()
COMMON = {"num_data": 20, "seed": 5}
SAMPLERS = {
    "hmc": (tb.HMC, {"num_leapfrog": 3, "warmup": 20, "persistence": 0.5, "temperature": 0.5}),
    "dense": (tb.MALA, {"warmup": 20, "mass": "dense"}),
    "nuts": (tb.NUTS, {"warmup": 20, "max_depth": 2}),
    "trees": (tb.NUTS, {"warmup": 20, "max_depth": 3, "mass": "dense", "temperature": 2.0}),
    "walk": (tb.RandomWalk, {"warmup": 20}),
    "mclmc": (tb.MCLMC, {"warmup": 20, "temperature": 0.5}),
    "adjusted": (tb.MCLMC, {"warmup": 20, "adjusted": True, "decoherence": 1.5}),
}


def hmc(params, **settings):
    return tb.HMC(params, 0.02, **COMMON | {"num_leapfrog": 3, "warmup": 4} | settings)


def sghmc(params, **settings):
    return tb.SGHMC(params, 0.01, **COMMON | settings)


def gaussian(make):
    return lambda params: make(params, prior_precision=1.0)


def by_hand(model, make, steps=12, prior=None, gibbs_every=None, scheduler=None):
    """Three chains in ordinary loops. ``make(model, chain)`` builds each one's sampler."""
    parts = []
    for chain in range(3):
        own, own_prior = copy.deepcopy((model, prior))
        sampler, likelihood = make(own, chain), tb.Gaussian(0.5)
        gibbs = gibbs_every and tb.Gibbs(sampler, likelihood)
        schedule, (x, y) = scheduler and scheduler(sampler), (t.to(own[0].weight) for t in (X, Y))

        def closure(own=own, prior=own_prior, likelihood=likelihood, x=x, y=y):
            own.zero_grad()
            loss = likelihood.loss(own(x), y) + (prior.penalty(20) if prior else 0)
            loss.backward()
            return loss

        with tb.Samples(own, likelihood).collect(sampler, every=3) as samples:
            for step in range(1, steps + 1):
                sampler.step(closure)
                if gibbs and step % gibbs_every == 0:
                    gibbs.step(own(x), y)
                if schedule:
                    schedule.step()
        parts.append(samples)
    return tb.Samples.merge(parts)


def everything(samples):
    """Weights, noise levels, precisions and statistics."""
    pytest.importorskip("arviz")
    data = samples.to_arviz()
    groups = (data.posterior, data.sample_stats)
    return {name: torch.tensor(each[name].values) for each in groups for name in each.data_vars}


def assert_same(actual, expected, tolerance=1e-7):
    assert (actual.chains, actual.steps) == (expected.chains, expected.steps)
    assert_close(everything(actual), everything(expected), rtol=tolerance, atol=tolerance)


@pytest.fixture
def regress(run):
    def regress(model, data=(X, Y), likelihood=None, **options):
        return run(model, data, likelihood or tb.Gaussian(0.5), **{"chains": 3} | options)

    return regress


@pytest.fixture
def model(device):
    # Noise agrees across devices only to float32's rounding, which a warm-up would amplify.
    return mlp().double().to(device)


@pytest.fixture(autouse=True)
def _noise_on_the_models_device(monkeypatch):
    monkeypatch.setattr(exact_chains, "_MOST_ON_HOST", 0)


@pytest.mark.parametrize(
    ("kind", "compile"),
    [
        *((kind, None) for kind in SAMPLERS),
        ("hmc", False),
        *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in SAMPLERS),
    ],
)
def test_each_chain_adapts_and_accepts_as_it_would_alone(regress, traced, model, kind, compile):
    sampler_class, settings = SAMPLERS[kind]

    def make(params, chain=0):
        return sampler_class(params, 0.1, prior_precision=2.0, chain=chain, **COMMON | settings)

    before = copy.deepcopy(model.state_dict())
    samples = regress(model, sampler=make, steps=30, compile=compile)
    assert_same_bits(model.state_dict(), before)
    assert_same(samples, by_hand(model, lambda m, c: make(m.parameters(), c), 30), 1e-5)
    assert len(everything(samples)["step_size"].unique()) == 3


def test_long_trajectories_taken_in_strides_end_where_single_steps_do(regress, model, monkeypatch):
    def make(params, chain=0):
        settings = COMMON | {"num_leapfrog": 22, "warmup": 0}
        return tb.HMC(params, 0.02, prior_precision=2.0, chain=chain, **settings)

    monkeypatch.setattr(torch, "compile", lambda traced, **options: traced)
    samples = regress(model, sampler=make, steps=6, compile=True)
    assert_same(samples, by_hand(model, lambda m, c: make(m.parameters(), c), 6), 1e-5)


def test_groups_in_any_order_with_a_schedule_and_one_chain(regress, model):
    def make(model, chain=0):
        last = {"params": model[2].parameters(), "lr": 0.05}
        first = {"params": [model[0].weight], "prior_precision": 1.0}
        return hmc([last | {"prior_precision": torch.tensor([9.0])}, first], chain=chain, warmup=0)

    options = {"sampler": lambda _: make(model), "scheduler": tb.PolynomialDecay}
    samples = regress(model, **options)
    assert_same(samples, by_hand(model, make, scheduler=tb.PolynomialDecay))
    assert_close(regress(model, chains=1, **options)[-1], samples[3])


@pytest.mark.parametrize("make", [hmc, sghmc])
def test_any_prior_counts_once(regress, traced, model, make):
    prior = tb.Prior(model, {"*.bias": Laplace(0.1, 0.3), "*": Cauchy(0, 0.2)})
    expected = by_hand(model, lambda m, c: make(m.parameters(), weight_decay=0, chain=c), 12, prior)
    assert_same(regress(model, sampler=make, prior=prior), expected)
    with pytest.raises(ValueError, match="scale"):  # torch's checks are back on.
        Normal(0, -1)


@pytest.mark.parametrize(("make", "every"), [(hmc, 1), (sghmc, 2)])
def test_gibbs_steps_give_each_chain_its_own_precisions_and_noise(
    regress, traced, model, make, every, tmp_path
):
    def build(model, chain=0):
        return make(tb.Prior.width_scaled(model).param_groups(relevance="0"), chain=chain)

    likelihood = tb.Gaussian(0.5)
    options = {"sampler": lambda _: build(model), "gibbs": True, "gibbs_every": every}
    samples = regress(model, likelihood=likelihood, **options)
    assert likelihood.std == 0.5
    assert_same(samples, by_hand(model, build, gibbs_every=every))
    assert everything(samples)["0.weight by input.precision"].shape[::2] == (3, 3)

    regress(model, steps=7, directory=tmp_path, **options)
    assert_same_bits(everything(regress(model, directory=tmp_path, **options)), everything(samples))


def test_gibbs_samples_a_gaussian_priors_patterns_and_leaves_other_priors_fixed(regress):
    def names(prior, **options):
        found = everything(
            regress(prior.model, sampler=sghmc, prior=prior, gibbs_every=2, **options)
        )
        return {name for name in found if name.endswith(("precision", "std"))}

    model = mlp().double()
    normal = tb.Prior(model, {"*.bias": Normal(0, 1), "*": Normal(0, 0.5)})
    assert names(normal, gibbs=tb.Gibbs) == {"*.bias.precision", "*.precision"}
    mixed = tb.Prior(model, {"*.bias": Cauchy(0, 1), "*": Normal(0, 1e-3)})
    assert names(mixed, gibbs=True, init="prior") == {"*.precision", "likelihood.std"}
    tight = regress(model, sampler=hmc, prior=mixed, gibbs=True, init="prior").stack()
    assert tight["0.weight"].std() < 0.01
    loader = DataLoader(TensorDataset(X, Y), 6)
    assert names(tb.Prior(model, {"*": Cauchy(0, 1)}), gibbs=True, data=loader) == {
        "likelihood.std"
    }


def test_a_checkpoint_in_the_warm_up_resumes_to_the_same_bits(regress, traced, model, tmp_path):
    calls = iter(range(10**6))

    def forward(model, x):
        return model(x) if next(calls) != 40 else 1 / 0

    def sampler(params):
        return hmc(params, prior_precision=1.0, warmup=20)

    options = {"sampler": sampler, "steps": 24, "compile": False, "chains": 1, "forward": forward}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr("torch_bayes.running.loop._SECONDS_BETWEEN_CHECKPOINTS", -1)
        regress(model, directory=tmp_path, **options)
    assert 0 < tb.load_checkpoint(tmp_path / "chains.safetensors")["chains"]["steps_taken"] < 20
    assert_same_bits(
        regress(model, directory=tmp_path, **options)[-1], regress(model, **options)[-1]
    )


def test_a_model_that_cannot_be_batched_runs_in_turn(regress, model):
    def branching(model, x):
        return model(x) if model(x).abs().max() < 1e9 else 0 * model(x)

    with pytest.warns(UserWarning, match="Its chains run in turn"):
        samples = regress(model, sampler=gaussian(hmc), forward=branching)
    assert_same(samples, regress(model, sampler=gaussian(hmc)))


@pytest.mark.parametrize("compile", [False, None, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.chaotic
def test_independent_chains_reach_a_truncated_posterior(run, traced, device, compile, monkeypatch):
    """w ~ N(0, 1) on (0, 100): trajectories that leave the support must be rejected."""
    monkeypatch.setattr(exact_chains, "_MOST_ON_HOST", 1)
    model = nn.Linear(1, 1, bias=False).to(device)
    model.weight.data.fill_(1.0)
    samples = run(
        model,
        (torch.ones(1, 1), torch.zeros(1, 1)),
        tb.Gaussian(1.0),
        sampler=lambda params: tb.HMC(params, 0.3, num_data=1, num_leapfrog=3, warmup=0),
        prior=tb.Prior(model, {"*": Uniform(0, 100)}),
        steps=24,
        burn_in=12,
        chains=250,
        compile=compile,
    )
    draws = samples.stack()["weight"].view(250, 4)
    assert draws.min() > 0
    assert_within_error(draws.mean(1), math.sqrt(2 / math.pi), resolves=0.3)
    assert_within_error(draws.square().mean(1), 1, resolves=0.7)
    centred = draws - math.sqrt(2 / math.pi)
    assert_within_error((centred[::2] * centred[1::2]).mean(1), 0, resolves=0.25)


def test_each_chain_can_start_at_its_own_draw_from_the_prior(run):
    def starts(**options):
        def still(params):
            precision = None if options else 4.0
            return tb.SGLD(params, 1e-30, num_data=20, prior_precision=precision, temperature=0)

        samples = run(model, sampler=still, init="prior", chains=100, steps=3, **options)
        return samples.stack()["0.weight"].flatten()

    model = mlp()
    assert_within_error(starts().square(), 0.25, resolves=0.1)
    drawn = starts(prior=tb.Prior(model, {"*": Laplace(3, 1)}))
    assert_within_error((drawn - 3).abs(), 1, resolves=0.2)
    assert len(drawn.unique()) > 0.99 * len(drawn)


def test_a_chain_that_diverges_is_dropped_at_its_gibbs_step(run):
    with pytest.warns(RuntimeWarning, match="chain 1 by"):
        samples = run(
            nn.Linear(1, 1, bias=False),
            (torch.ones(1, 1), torch.zeros(1, 1)),
            tb.Gaussian(1.0),
            sampler=lambda params: tb.SGLD(params, 0.01, num_data=1, prior_precision=1.0),
            forward=lambda model, x: model(x) ** 3,
            init=[{"weight": torch.tensor([[start]])} for start in (0.1, 40.0)],
            gibbs=tb.Gibbs,
            gibbs_every=1,
        )
    assert samples.chains == [0] * 4


def test_features_with_a_history_keep_none(regress):
    features = X.clone().requires_grad_() * 1
    assert not minibatches.on_device((features, Y), None, X.device).inputs.requires_grad
    assert len(regress(mlp().double(), (features, Y), sampler=gaussian(hmc))) == 9


def test_a_stuck_chain_is_named(regress):
    def leaping(params):
        return tb.MALA(params, 10.0, prior_precision=1.0, warmup=0, **COMMON)

    with pytest.warns(UserWarning, match="accepted nothing") as seen:
        regress(mlp().double(), sampler=leaping, steps=25)
    assert [str(each.message)[:7] for each in seen] == ["Chain 0", "Chain 1", "Chain 2"]


def test_another_prior_or_gibbs_step_does_not_resume(regress, tmp_path):
    def go(scale=1, rate=1):
        prior, likelihood = tb.Prior(model, {"*": Cauchy(0, scale)}), tb.Gaussian(0.5)
        options = {"sampler": sghmc, "gibbs": lambda s: tb.Gibbs(s, likelihood, rate=rate)}
        return regress(model, likelihood=likelihood, prior=prior, directory=tmp_path, **options)

    model = mlp().double()
    assert len(go()) == len(go()) == 12
    with pytest.raises(ValueError, match="differs in: prior, gibbs"):
        go(2, 2)


MODEL = mlp().double()
PRIOR = tb.Prior.width_scaled(MODEL)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 5}, ValueError, "HMC needs all the data"),
        ({"data": [(X, Y)]}, ValueError, "HMC needs all the data"),
        ({"steps": 5}, ValueError, "warmup=4.*raise it to 6"),
        ({"scheduler": tb.PolynomialDecay}, ValueError, "pass warmup=0"),
        ({"forward": lambda m, x: m(nn.functional.dropout(x))}, ValueError, "not deterministic"),
        ({"forward": lambda m, x: m(x) * math.nan}, ValueError, "where chain 0 starts"),
        ({"prior": PRIOR}, ValueError, "count twice"),
        ({"prior": tb.Prior.width_scaled(mlp())}, TypeError, "this same model"),
        ({"prior": tb.Prior(MODEL, {"*": Gamma(2, 1)}), "sampler": sghmc}, ValueError, "bounded"),
        ({"sampler": lambda p: hmc(p, weight_decay=0), "init": "prior"}, ValueError, "flat prior"),
        ({"gibbs": "yes"}, TypeError, "gibbs must be True"),
        ({"gibbs_every": 2}, ValueError, "without gibbs"),
        ({"gibbs": lambda s: tb.Gibbs(s, tb.Gaussian(1))}, ValueError, "same likelihood"),
        ({"gibbs": True, "data": (X[:9], Y[:9])}, ValueError, "all num_data=20"),
        (
            {"gibbs": True, "sampler": gaussian(sghmc), "data": iter([(X, Y)]), "chains": 1},
            ValueError,
            "an iterator does not",
        ),
        (
            {"sampler": lambda p: tb.SubsampledMetropolis(p, 1, weight_decay=0, **COMMON)},
            TypeError,
            "reads other rows",
        ),
        (
            {"sampler": lambda p: tb.HMC(p, 0, weight_decay=0, warmup=0, **COMMON)},
            ValueError,
            "lr above 0",
        ),
    ],
)
def test_mistakes_are_named(regress, options, error, message):
    with pytest.raises(error, match=message):
        regress(MODEL, **{"sampler": gaussian(hmc)} | options)


def test_running_statistics_are_refused(regress):
    with pytest.raises(ValueError, match=r"model\.eval"):
        regress(nn.Sequential(mlp(), nn.BatchNorm1d(2)).double(), sampler=gaussian(hmc))


def test_the_compilers_tanh_is_right_to_four_roundings():
    x = torch.cat([torch.linspace(0, 12, 10**6), torch.logspace(-37, 38, 10**4)])
    x = torch.cat([x, -x, torch.tensor([math.inf, -math.inf, math.nan])])
    assert_close(rewrites.tanh(x).double(), x.double().tanh(), rtol=2**-21, atol=0, equal_nan=True)
    assert rewrites.tanh(x[:-1]).abs().max() == 1


@given(st.lists(st.integers(1, 4), min_size=3, max_size=3), st.lists(st.booleans(), min_size=4))
def test_the_compilers_products_are_products(sizes, flags):
    def factor(rows, columns, is_transposed, is_shared):
        count = 1 if is_shared else 3
        values = (
            torch.randn(count, columns, rows).mT
            if is_transposed
            else torch.randn(count, rows, columns)
        )
        return values.expand(3, -1, -1)

    left, right = factor(*sizes[:2], *flags[:2]), factor(*sizes[1:], *flags[2:4])
    if (found := rewrites.batched_product(left, right)) is not NotImplemented:
        assert_close(found, left @ right)
        assert found.is_contiguous()
