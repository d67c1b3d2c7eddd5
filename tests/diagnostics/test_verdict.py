"""The verdict both ways: it names each planted fault, and leaves right chains in peace."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch_bayes as tb
from torch_bayes.diagnostics import findings

N, SIZE = 1000, 20
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


def judged(seed, sampler_class=tb.SGHMC, lr=0.05, *, rows=N, chains=2, readings=100, **changes):
    """Chains on a linear model, which start in its posterior unless ``offset`` moves them."""
    torch.manual_seed(seed)
    x = torch.randn(N, SIZE) * (torch.arange(SIZE) < changes.pop("informative", SIZE))
    y = x @ torch.randn(SIZE) + torch.randn(N)
    covariance = (x.T @ x + torch.eye(SIZE)).inverse()
    posterior = torch.distributions.MultivariateNormal(covariance @ x.T @ y, covariance)
    model = nn.Linear(SIZE, 1, bias=False)
    model.unused = nn.Parameter(torch.zeros(100))
    monitored = changes.pop("monitored", N)
    monitor, weight = tb.Monitor(model, tb.Gaussian(1.0), (x, y), rows=monitored), model.weight
    offset, every = changes.pop("offset", 0), changes.pop("every", 15)
    spoil, schedule = changes.pop("spoil", lambda weight: None), changes.pop("schedule", None)
    for chain in range(chains):
        weight.detach().copy_(posterior.sample() + offset)
        settings = {"num_data": N, "prior_precision": 1.0, "seed": seed, "chain": chain} | changes
        sampler = sampler_class(model.parameters(), lr, **settings)
        scheduler = schedule and schedule(sampler)
        with monitor.watch(sampler, every=every, chain=chain):
            for _ in range(every * readings):
                own = slice(None) if rows == N else torch.randint(N, (rows,))
                weight.grad = (weight.detach() @ x[own].T - y[own]) @ x[own] / rows
                spoil(weight)
                sampler.step()
                if scheduler:
                    scheduler.step()
    return tb.diagnose(monitor, batch_size=rows)


def kinds(verdict):
    return [finding.kind for finding in verdict.findings]


RIGHT = {
    "SGHMC": {},
    "SGLD": {"sampler_class": tb.SGLD, "lr": 0.1},
    "cold on purpose": {"temperature": 0.1},
    "minibatches": {"lr": 0.003, "rows": 200, "every": 50},
    "SGNHT": {"sampler_class": tb.SGNHT},
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", RIGHT)
@pytest.mark.chaotic
def test_a_right_run_is_called_good(case, seed):
    verdict = judged(seed, chains=3, readings=120, **RIGHT[case])
    assert verdict.status == "good", verdict


FAULTS = {
    "hot": {"lr": 0.04, "rows": 10},
    "hot, SGLD": {"sampler_class": tb.SGLD, "lr": 0.05, "rows": 10},
    "burn-in": {"sampler_class": tb.SGLD, "lr": 0.002, "offset": 1.0},
    "clipping": {"spoil": lambda weight: nn.utils.clip_grad_norm_(weight, 0.1)},
    "clipping, by value": {"spoil": lambda weight: nn.utils.clip_grad_value_(weight, 0.04)},
    "cold": {"spoil": lambda weight: weight.grad.mul_(4), "every": 30},
    "num_data": {"num_data": 100},
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.chaotic
def test_a_planted_fault_is_named_first(fault, seed):
    verdict = judged(seed, **FAULTS[fault])
    assert (verdict.status, kinds(verdict)[0]) == ("bad", fault.partition(",")[0]), verdict


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.chaotic
def test_the_heat_is_measured_and_the_advice_cures_it(seed):
    text = judged(seed, lr=0.05, rows=100, readings=50).findings[0].text
    times, lr = re.search(r"about ([\d.]+) times too hot: lower lr to ([\d.e-]+) ", text).groups()
    assert float(times) == pytest.approx(1 + 0.05 * N / (2 * 100 * 0.1), rel=0.25)
    assert judged(seed, lr=float(lr), rows=100, every=100, readings=60).status != "bad"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("doubt", "changes"),
    [
        ("one chain", {"chains": 1}),
        ("mixing", {"readings": 20}),
        ("threshold", {"sampler_class": tb.SGNHT, "lr": 0.04, "rows": 100, "readings": 60}),
        ("mixing", {"sampler_class": tb.SGLD, "lr": 0.01, "every": 10, "chains": 1}),
        ("mixing", {"sampler_class": tb.SGLD, "lr": 0.002, "readings": 30, "chains": 1}),
        # Weights that only the prior holds are slow, and are not cold for that.
        ("temperature", {"informative": 2, "readings": 60}),
    ],
)
@pytest.mark.chaotic
def test_too_little_evidence_is_neither_good_nor_bad(doubt, changes, seed):
    verdict = judged(seed, **changes)
    assert verdict.status == "unsure", verdict
    assert doubt in kinds(verdict)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.chaotic
def test_a_loss_of_the_wrong_scale_is_never_good_though_the_momenta_are_right(seed):
    verdict = judged(seed, spoil=lambda weight: weight.grad.mul_(0.5), monitored=5, readings=60)
    assert {"temperature", "hot"} & set(kinds(verdict)), verdict


def test_the_threshold_takes_the_lr_that_the_draws_had():
    def cycles(sampler):
        return tb.CyclicalSteps(sampler, 50, exploration=0.9)

    steady = judged(0, tb.SGLD, 0.1, rows=100, chains=1, readings=20, every=1)
    options = {"rows": 100, "chains": 1, "readings": 200, "every": 1, "schedule": cycles}
    rates = (1 + (torch.arange(45, 50) / 50 * torch.pi).cos()) / 2
    share = (rates.square().sum() / rates.sum()).item()
    found = judged(0, tb.SGLD, 0.1, **options).figures.threshold
    assert found == pytest.approx(share * steady.figures.threshold, rel=0.1)

    model, data = nn.Linear(1, 1), (torch.randn(100, 1), torch.randn(100))
    options = {"sampler": lambda params: tb.SGHMC(params, 0.1, num_data=100, weight_decay=0)}
    samples = tb.sample(model, tb.Gaussian(1.0), data, scheduler=cycles, steps=200, **options)
    readings = tb.diagnose(samples, data, **options).figures.readings[0]
    assert [r.lr["group 0"] for r in readings[:5]] == pytest.approx(0.1 * rates, rel=1e-4)


class Folded(nn.Linear):
    """The data at x = 0 fit w and −w alike, and predictions elsewhere tell them apart a little."""

    def forward(self, x):
        return self.weight.square() + x * self.weight


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.chaotic
def test_chains_in_different_modes_disagree(seed):
    torch.manual_seed(seed)
    model, data = Folded(1, 1, bias=False), (0.1 * torch.randn(200, 1), 4 + torch.randn(200))
    starts = [{"weight": torch.tensor([[value]])} for value in (2.0, -2.0)]

    def sgld(params):
        return tb.SGLD(params, 0.01, num_data=200, prior_precision=1.0)

    options = {"steps": 600, "burn_in": 100, "every": 10, "chains": 2, "compile": False}
    samples = tb.sample(model, tb.Gaussian(1.0), data, sampler=sgld, init=starts, **options)
    assert kinds(tb.diagnose(samples, data, sampler=sgld)) == ["disagreement"]


@pytest.mark.parametrize(
    ("slope", "status", "kind"), [(0, "unsure", "modes"), (20, "bad", "disagreement")]
)
@pytest.mark.chaotic
def test_several_chains_whose_modes_fit_alike_are_reported_as_that(slope, status, kind):
    x = (1 if slope else 0.1) * torch.randn(200, 1)
    model, data = Folded(1, 1, bias=False), (x, 4 + slope / 10 * x + torch.randn(200, 1))
    starts = [{"weight": torch.tensor([[value]])} for value in (2.0, -2.0, 2.0)]

    def sgld(params):
        return tb.SGLD(params, 0.01, num_data=200, prior_precision=1.0)

    options = {"steps": 300, "burn_in": 100, "every": 5, "chains": 3, "compile": False}
    samples = tb.sample(model, tb.Gaussian(1.0), data, sampler=sgld, init=starts, **options)
    verdict = tb.diagnose(samples, data, sampler=sgld)
    assert verdict.status == status
    assert kind in kinds(verdict)
    assert ("different modes, and each fits" in str(verdict)) == (kind == "modes")


@pytest.mark.filterwarnings("ignore:Chain .* trajectories diverged")
@pytest.mark.chaotic
def test_divergent_trajectories_are_a_fault():
    def walled(model, x):  # A cliff that the gradient does not show.
        return model(x) + 1e3 * (model.weight.detach() > 1)

    def hmc(params):
        return tb.HMC(params, 0.5, num_data=1, prior_precision=1.0, num_leapfrog=3, warmup=0)

    model, data = nn.Linear(1, 1, bias=False), (torch.zeros(1, 1), torch.zeros(1))
    options = {"sampler": hmc, "steps": 60, "chains": 2, "forward": walled}
    verdict = tb.diagnose(tb.sample(model, tb.Gaussian(1.0), data, **options), data, sampler=hmc)
    assert (verdict.status, kinds(verdict)[0]) == ("bad", "divergences")


# A few of so many chains reach a region where their step is too long, and rightly say so.
@pytest.mark.filterwarnings("ignore:Chain .* trajectories diverged")
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.chaotic
def test_hmc_on_a_network_with_gibbs_steps_is_good_though_its_weights_disagree(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    data = (x := torch.randn(30, 1)), (2 * x).sin() + 0.3 * torch.randn(30, 1)

    def hmc(params):
        # At the default acceptance, up to 3% of the trajectories diverge, which is not "good".
        settings = {"num_leapfrog": 40, "warmup": 200, "target_acceptance": 0.9}
        return tb.HMC(params, 0.05, num_data=30, prior_precision=1.0, **settings)

    # One chain's temperature has a standard error of 0.2. That of 32 is under 0.04, so a right
    # run is more than four standard errors inside the range that counts as pinned.
    options = {"sampler": hmc, "steps": 700, "every": 2, "chains": 32, "init": "prior"}
    samples = tb.sample(model, tb.Gaussian(0.3), data, gibbs=True, **options)
    verdict = tb.diagnose(samples, data, sampler=hmc)
    assert verdict.status == "good", verdict


@pytest.mark.parametrize(("start", "others", "drifts"), [(2, 2, 0), (4, 2, 1), (2, 0, 1)])
def test_a_calm_chains_drift_is_measured_in_the_usual_chains_spread(start, others, drifts):
    """Its second half has an sd of 0.1, and the others' 1."""
    losses = [[start] * 50 + [0.1, -0.1] * 25, *[[1, -1] * 50] * others]
    readings = {
        chain: [SimpleNamespace(loss=loss, weight_norm=1.0, step=100) for loss in own]
        for chain, own in enumerate(losses)
    }
    assert len(list(findings._drifts(SimpleNamespace(readings=readings)))) == drifts
