"""What a changed sampler is called when a run resumes, and what is no change."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import torch_bayes as tb
from support import assert_same_bits

DATA = torch.linspace(-1, 1, 8)[:, None], torch.linspace(0, 2, 8)
COMMON = {"num_data": 8, "prior_precision": 1.0}


def run(sampler, steps, **options):
    torch.manual_seed(0)
    options = {"steps": steps, "chains": 2, "seed": 0} | options
    return tb.sample(nn.Linear(1, 1), tb.Gaussian(1.0), DATA, sampler=sampler, **options)


def plain(params):
    return tb.SGLD(params, 0.1, **COMMON)


def hooked(params):
    (sampler := plain(params)).register_step_pre_hook(lambda *_: None)
    return sampler


def decay(sampler):
    return ExponentialLR(sampler, 0.9)


@pytest.mark.parametrize("scheduler", [None, decay])
@pytest.mark.parametrize(("first", "second"), [(plain, hooked), (hooked, plain)])
def test_a_change_of_step_hooks_is_called_that(first, second, scheduler, tmp_path):
    run(first, 1, scheduler=scheduler, directory=tmp_path)
    with pytest.raises(ValueError, match="differs in: the sampler's step hooks"):
        run(second, 2, scheduler=scheduler, directory=tmp_path)
    with pytest.raises(ValueError, match="differs in: scheduler, the sampler's step hooks"):
        run(second, 2, scheduler=tb.PolynomialDecay, directory=tmp_path)


def test_an_unchanged_scheduler_is_never_blamed(tmp_path):
    run(hooked, 1, scheduler=decay, directory=tmp_path)
    with pytest.raises(ValueError, match=r"differs in: chains\."):
        run(hooked, 2, scheduler=decay, chains=3, directory=tmp_path)


def hmc(**settings):
    return lambda params: tb.HMC(params, 0.3, **COMMON, num_leapfrog=2, warmup=0, **settings)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"mass": "diag", "integrator": "leapfrog"}),
        ({"mass": "dense"}, {"mass": "full"}),
        ({"integrator": "minimal_norm"}, {"integrator": "minimal_norm"}),
    ],
)
def test_the_same_settings_resume_in_either_spelling(first, second, tmp_path):
    run(hmc(**first), 2, directory=tmp_path)
    resumed = run(hmc(**second), 4, directory=tmp_path)
    assert_same_bits(resumed.stack(), run(hmc(**first), 4).stack())
    with pytest.raises(ValueError, match=r"differs in: sampler\."):
        run(hmc(**first | {"integrator": (0.25, 0.5, 0.5, 0.5, 0.25)}), 5, directory=tmp_path)


@pytest.mark.parametrize(("given", "kept"), [("diag", "diagonal"), ("dense", "full")])
def test_sgfs_takes_either_spelling(given, kept):
    one, other = (
        tb.SGFS(nn.Linear(1, 1).parameters(), **COMMON, seed=0, fisher=name).state_dict()
        for name in (given, kept)
    )
    assert one == other
