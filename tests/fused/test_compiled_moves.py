"""Each compiled move against its twin in torch, and what a fused run promises."""

import _thread
import functools
import threading

import pytest
import torch
from torch.distributions import Cauchy, HalfNormal

import torch_bayes as tb
from support import assert_same_bits, fixed_data, mlp
from torch_bayes.running import crew

X = fixed_data()[0]
Y = X[:, :2].sin()
PRIOR = {"prior_precision": 2.0}
# Float32's rounding differs between the twins, and a chain amplifies it. So these runs are short.
SAMPLERS = {
    "hmc": (tb.HMC, 0.05, {"num_leapfrog": 4, "warmup": 0, "persistence": 0.5}),
    "two stages": (tb.HMC, 0.1, {"num_leapfrog": 2, "warmup": 0, "integrator": "minimal_norm"}),
    "dense": (tb.MALA, 0.05, {"warmup": 0, "mass": "dense", "temperature": 0.5}),
    "nuts": (tb.NUTS, 0.04, {"warmup": 0, "max_depth": 3, "prior_mean": "initial"}),
    "walk": (tb.RandomWalk, 0.02, {"warmup": 0}),
    "mclmc": (tb.MCLMC, 0.3, {"warmup": 0, "temperature": 2.0, "prior_mean": "initial"}),
    "adjusted": (tb.MCLMC, 0.5, {"warmup": 0, "adjusted": True, "decoherence": 2.0}),
    "sgld": (tb.SGLD, 0.01, {"bounds": (-0.6, 0.6)}),
    "sghmc": (tb.SGHMC, 0.01, {"prior_mean": "initial"}),
    "sgnht": (tb.SGNHT, 0.01, {}),
    "psgld": (tb.PSGLD, 0.01, {"warmup": 3}),
}


def run(kind, likelihood=None, model=None, settings=PRIOR, **options):
    sampler_class, lr, own = SAMPLERS[kind]
    sampler = functools.partial(sampler_class, num_data=20, **{"lr": lr} | own | settings)
    options = {"steps": 8, "chains": 3, "seed": 1, "init": "reset"} | options
    if sampler_class.closure_kind == "minibatch":
        options = {"batch_size": 6} | options
    return tb.sample(
        model or mlp(), likelihood or tb.Gaussian(0.5), (X, Y), sampler=sampler, **options
    )


def everything(samples):
    data = samples.to_arviz()
    groups = (data.posterior, data.sample_stats)
    return {name: torch.tensor(each[name].values) for each in groups for name in each.data_vars}


def assert_follows_torch(fused, *arguments, **options):
    found, expected = (everything(run(*arguments, **options, compile=c)) for c in (None, False))
    assert fused == [True]
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_each_step_is_that_of_the_sampler_in_torch(fused, kind):
    assert_follows_torch(fused, kind)


@pytest.mark.parametrize("kind", ["nuts", "mclmc", "sghmc"])
@pytest.mark.parametrize("case", ["gibbs", "priors", "schedule"])
def test_so_it_is_with_gibbs_steps_priors_and_schedules(fused, kind, case):
    model = mlp()
    options = {
        "gibbs": {"gibbs": True, "gibbs_every": 3, "settings": PRIOR | {"temperature": 1.0}},
        "priors": {
            "likelihood": tb.Gaussian(HalfNormal(1.0)),
            "prior": tb.Prior(model, {"*": Cauchy(0, 1)}),
            "settings": {"prior_mean": None},
        },
        "schedule": {"scheduler": tb.PolynomialDecay, "every": 2, "batch_size": None},
    }
    assert_follows_torch(fused, kind, model=model, **options[case])


@pytest.mark.parametrize("kind", ["hmc", "nuts", "mclmc", "adjusted"])
def test_so_it_is_where_steps_diverge(fused, kind):
    settings = {"prior_precision": 1e6, "lr": 3.0}
    found, expected = (everything(run(kind, settings=settings, compile=c)) for c in (None, False))
    assert fused == [True]
    assert expected["diverging"].any()
    assert_same_bits(found["diverging"], expected["diverging"])


@pytest.mark.filterwarnings("ignore:.*has not settled")
@pytest.mark.parametrize(("kind", "warmup"), [("mclmc", 400), ("nuts", 20), ("psgld", 5)])
def test_no_bit_depends_on_blocks_threads_or_resuming(fused, kind, warmup, tmp_path, monkeypatch):
    options = {
        "settings": PRIOR | {"warmup": warmup},
        "steps": warmup + 20,
        "every": 5,
        "chains": 2,
    }
    expected = everything(run(kind, **options))
    monkeypatch.setattr(crew, "_BLOCK_SECONDS", 0.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    run(kind, directory=tmp_path, **options | {"steps": warmup + 7})
    assert_same_bits(everything(run(kind, directory=tmp_path, **options)), expected)
    assert fused == [True] * 3


def test_a_sampler_that_is_told_to_use_plain_torch_does(fused):
    run("sgld", settings=PRIOR | {"fused": False})
    assert fused == []


def test_so_does_a_subclass_that_moves_in_its_own_way(fused, monkeypatch):
    class Clamped(tb.SGLD):
        def move(self, *arguments):
            super().move(*arguments)
            for param in self.param_groups[0]["params"]:
                param.clamp_(min=0)

    monkeypatch.setitem(SAMPLERS, "own", (Clamped, 0.01, {}))
    assert run("own").stack()["0.weight"].min() == 0


@pytest.mark.parametrize("are_alike", [True, False])
def test_each_chain_runs_on_the_buffers_that_it_starts_with(fused, are_alike):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, affine=False), mlp()).eval()
    means = [torch.full((3,), 1.0 if are_alike else chain + 1.0) for chain in range(3)]
    starts = [model.state_dict() | {"0.running_mean": mean} for mean in means]
    found, expected = (run("hmc", model=model, init=starts, compile=c) for c in (None, False))
    torch.testing.assert_close(found.stack(), expected.stack(), rtol=2e-4, atol=2e-4)
    assert fused == [are_alike]


def test_a_scheduler_may_change_the_decay(fused):
    class Tightening(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["prior_precision"] = 1.0 + self.last_epoch
            return self.base_lrs

    assert_follows_torch(fused, "sghmc", scheduler=Tightening, steps=60, every=60)


def test_a_proposal_that_uses_torchs_generator_repeats_at_any_speed(fused, monkeypatch):
    def proposal(values, _):
        return [value + 0.02 * torch.randn_like(value) for value in values], 0.0

    options = {"settings": PRIOR | {"proposal": proposal}, "steps": 12, "every": 12, "chains": 1}
    expected = run("walk", **options)[0]
    monkeypatch.setattr(crew, "_BLOCK_SECONDS", 0.0)
    assert_same_bits(run("walk", **options)[0], expected)


def test_a_lost_chain_is_named(fused):
    starts = [mlp().state_dict(), {name: 1e20 * t for name, t in mlp().state_dict().items()}]
    with pytest.warns(RuntimeWarning, match="chain 1 by"):
        assert set(run("sgnht", chains=2, init=starts).chains) == {0}
    with pytest.raises(ValueError, match="NaN or infinite where chain 1 starts"):
        run("mclmc", chains=2, init=starts)
    assert fused == [True] * 2


def test_ctrl_c_is_heard_in_a_trajectory_that_would_never_end(fused, monkeypatch):
    start = crew.Crew.start

    def interrupting(self, chain, work, *arguments):
        start(self, chain, work, *arguments)
        if getattr(arguments[-1], "steps", 0) > 1:
            threading.Timer(0.05, _thread.interrupt_main).start()

    run("hmc", steps=1)
    monkeypatch.setattr(crew.Crew, "start", interrupting)
    threads = set(threading.enumerate())
    with pytest.warns(UserWarning, match="Interrupted after 0 of 8 steps"):
        run("hmc", settings=PRIOR | {"num_leapfrog": 10**12}, chains=1)
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()
