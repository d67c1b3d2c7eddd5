"""A prior about m is a prior about zero on θ − m, so a shifted problem is the oracle."""

import copy
import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributions import Normal

import torch_bayes as tb
from own_samplers import LeimkuhlerMatthews
from support import SAMPLERS, assert_same_bits, flat, mlp, step, through_torch_save, train

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short at max_depth")
every_sampler = pytest.mark.parametrize("kind", [*SAMPLERS, LeimkuhlerMatthews])


def build(kind, params, **settings):
    quick = {"warmup": 2 * (kind is tb.AdamSGHMC), "num_leapfrog": 2, "max_depth": 2}
    own = {k: v for k, v in quick.items() if k in inspect.signature(kind).parameters}
    prior = {} if "weight_decay" in settings else {"prior_precision": 30.0}
    return kind(params, 0.01, **{"num_data": 20, "seed": 3} | own | prior | settings)


def assert_moves_as_the_shifted_problem(kind, **settings):
    mean, ends = torch.tensor([5.0, -3.0, 0.5], dtype=torch.float64), []
    for shift, centre in ((0 * mean, [mean]), (mean, None)):
        theta = nn.Parameter(mean + 0.3 - shift)
        sampler = build(kind, [theta], prior_mean=centre, **settings)

        def closure(theta=theta, shift=shift, sampler=sampler):
            sampler.zero_grad()
            (loss := (theta + shift).sin().sum()).backward()
            return loss

        for _ in range(8):
            step(sampler, closure)
        ends.append(theta.detach() + shift)
    assert (ends[0] != mean + 0.3).all()
    torch.testing.assert_close(*ends, rtol=0, atol=1e-10)


@every_sampler
def test_every_sampler_moves_as_on_the_shifted_problem(kind):
    assert_moves_as_the_shifted_problem(kind)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (tb.AdamSGHMC, {"weight_decay": 2.0}),
        (tb.AdamSGHMC, {"weight_decay": 2.0, "decoupled_weight_decay": False}),
        (tb.SGHMC, {"prior_precision": torch.tensor([1.0, 30.0, 9.0])}),
    ],
)
def test_so_does_each_kind_of_decay(kind, settings, fused):
    assert_moves_as_the_shifted_problem(kind, fused=fused, **settings)


@every_sampler
def test_initial_survives_a_resume_on_weights_that_have_moved(kind):
    sampler = build(kind, (model := mlp()).parameters(), prior_mean="initial")
    train(model, sampler, 3)
    resumed = build(kind, (other := copy.deepcopy(model)).parameters(), prior_mean="initial")
    resumed.load_state_dict(through_torch_save(sampler.state_dict()))
    twins = copy.deepcopy((model, sampler))
    for pair in ((model, sampler), (other, resumed), twins):
        train(*pair, 3)
    assert_same_bits([flat(other), flat(twins[0])], [flat(model)] * 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", [tb.AdamSGHMC, tb.HMC])
def test_and_a_distributed_checkpoint(kind, tmp_path):
    sampler = build(kind, (model := mlp()).parameters(), prior_mean="initial")
    train(model, sampler, 3)
    dcp.save(get_optimizer_state_dict(model, sampler), checkpoint_id=tmp_path)
    (other := copy.deepcopy(model)).zero_grad()
    resumed = build(kind, other.parameters(), prior_mean="initial")
    dcp.load(state := get_optimizer_state_dict(other, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, state)
    train(model, sampler, 3), train(other, resumed, 3)
    assert_same_bits(flat(other), flat(model))


def after_decay_alone(params, **settings):
    """One step that takes each weight to its mean."""
    sampler = tb.SGLD(params, 1.0, num_data=1, weight_decay=1.0, temperature=0, **settings)
    held = [param for group in sampler.param_groups for param in group["params"]]
    for param in held:
        param.requires_grad_().grad = torch.zeros_like(param)
    sampler.step()
    return [param.item() for param in held]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_way_to_give_it(dtype):
    def named():
        return [(name, nn.Parameter(torch.full((1,), 8.0, dtype=dtype))) for name in "ab"]

    two = torch.tensor([2.0])
    assert after_decay_alone(named(), prior_mean="initial") == [8, 8]
    assert after_decay_alone(named(), prior_mean=2) == [2, 2]
    assert after_decay_alone(named(), prior_mean=iter([None, two])) == [0, 2]
    assert after_decay_alone(named(), prior_mean={"a": two, "a buffer": None}) == [2, 0]
    first, second = ({"params": [pair]} for pair in named())
    assert after_decay_alone([first | {"prior_mean": None}, second], prior_mean=2) == [0, 2]


def test_a_frozen_weight_costs_no_copy_until_it_thaws():
    theta = nn.Parameter(torch.ones(1), requires_grad=False)
    settings = {"num_data": 1, "weight_decay": 1.0, "temperature": 0}
    sampler = tb.SGLD([theta], 1.0, prior_mean=[theta], **settings)
    assert sampler.mean_of(theta).data_ptr() == theta.data_ptr()
    theta.requires_grad_().grad = torch.ones(1)
    sampler.step(), sampler.step()
    assert (theta.item(), sampler.mean_of(theta).item()) == (0, 1)


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        ([torch.zeros(3), torch.zeros(2)], r"for weight has shape \(3,\).*shape \(2, 3\)"),
        ({"bias": torch.zeros(3)}, "for bias has shape"),
        ([torch.zeros(2, 3)], "1 tensors for 2 parameters"),
        ({"other": torch.zeros(2)}, "names none"),
        (float("nan"), "NaN"),
        ("pretrained", "must be None"),
        (nn.Linear(3, 2), "must be None"),
    ],
)
def test_a_wrong_mean_is_named(mean, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(tb.SGLD, nn.Linear(3, 2).named_parameters(), prior_mean=mean)


def test_means_that_cannot_be_matched_are_refused():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="named_parameters"):
        build(tb.SGLD, model.parameters(), prior_mean=model.state_dict())
    with pytest.raises(ValueError, match="names none"):
        build(tb.SGLD, [{"params": model.named_parameters(), "prior_mean": {"other": 1.0}}])
    with pytest.warns(UserWarning, match="has 'module.weight', but not 'weight'"):
        build(tb.SGLD, model.named_parameters(), prior_mean={"bias": 1.0, "module.weight": 1.0})
    with pytest.raises(ValueError, match="several groups"):
        build(tb.SGLD, [{"params": [p]} for p in model.parameters()], prior_mean=[1.0])


def run(kind, start, mean, **options):
    """The data are about the weight's start."""
    model, x = nn.Linear(1, 1, bias=False).double(), torch.linspace(-1, 1, 20).double()[:, None]
    nn.init.constant_(model.weight, start)
    data, likelihood = (x, start * x + (7 * x).sin()), tb.Gaussian(1.0).double()
    options = {"sampler": lambda params: build(kind, params, prior_mean=mean)} | options
    samples = tb.sample(model, likelihood, data, **{"steps": 24, "chains": 2, "seed": 0} | options)
    return samples, data, options["sampler"]


@pytest.mark.parametrize("kind", [tb.SGHMC, tb.HMC, tb.AdamSGHMC])
@pytest.mark.parametrize("options", [{"gibbs": True, "gibbs_every": 2}, {"init": "prior"}])
def test_the_whole_loop_and_its_diagnosis_follow_the_shift(kind, options):
    found = []
    for start, mean in ((5.0, "initial"), (0.0, None)):
        samples, data, sampler = run(kind, start, mean, burn_in=2, **options)
        temperatures = tb.diagnose(samples, data, sampler=sampler).figures.temperatures
        found.append(
            [samples.stack()["weight"] - start, [*temperatures["configurational"].values()]]
        )
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-8)


def test_a_run_does_not_resume_about_another_mean(tmp_path):
    run(tb.SGLD, 0.0, 1.0, directory=tmp_path)
    assert len(run(tb.SGLD, 0.0, 1.0, directory=tmp_path, steps=25)[0]) == 50
    with pytest.raises(ValueError, match="sampler"):
        run(tb.SGLD, 0.0, 2.0, directory=tmp_path, steps=26)


def test_it_is_not_lost_under_another_prior():
    def sampler(params):
        return tb.SGLD(params, 0.1, num_data=2, weight_decay=0, prior_mean=1.0)

    model, data = nn.Linear(1, 1), torch.ones(2, 2, 1).unbind()
    prior = tb.Prior(model, {"*": Normal(0.0, 1.0)})
    with pytest.raises(ValueError, match="prior_mean"):
        tb.sample(model, tb.Gaussian(1.0), data, sampler=sampler, steps=2, prior=prior)
