"""What every sampler owes to ``torch.optim.Optimizer``. Each exported sampler runs all of this."""

import copy
import functools
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler

import torch_bayes as tb
from own_samplers import LeimkuhlerMatthews
from support import SAMPLERS, assert_same_bits, flat, mlp, step, through_torch_save, train

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short at max_depth")

VARIANTS = [
    pytest.param(
        (sampler, options),
        id="-".join([sampler.__name__, *options]).replace("fused", "plain"),
        # The update in plain torch is the same code for every sampler.
        marks=[pytest.mark.slow] * ("fused" in options and sampler is not tb.SGHMC),
    )
    for sampler in [*SAMPLERS, LeimkuhlerMatthews]
    for options in ({}, {"fused": False}, {"adjusted": True})
    if options.keys() <= inspect.signature(sampler).parameters.keys()
]


@pytest.fixture(params=VARIANTS)
def make(request):
    sampler, options = request.param
    # The warm-up sets lr for itself, and has tests of its own.
    quick = {"warmup": 0, "num_leapfrog": 2, "max_depth": 2, "decoupled_weight_decay": False}
    quick["decoherence"] = 1.5
    options = options | {
        k: v for k, v in quick.items() if k in inspect.signature(sampler).parameters
    }
    return functools.partial(sampler, lr=0.01, num_data=20, prior_precision=1.0, seed=3, **options)


def descend(sampler, loss, steps=3):
    def closure():
        sampler.zero_grad()
        (value := loss()).backward()
        return value

    for _ in range(steps):
        step(sampler, closure)


def uses_gradients(make):
    return getattr(make.func, "uses_gradients", True)


def trained(make, steps=5, **settings):
    model = mlp()
    train(model, sampler := make(model.parameters(), **settings), steps)
    return model, sampler


def test_the_samplers_are_found():
    assert {tb.SGLD, tb.SGHMC} <= set(SAMPLERS)


def test_is_an_optimizer_whose_closure_runs_with_gradients_on(make):
    theta = nn.Parameter(torch.ones(2))
    sampler = make([theta])

    def closure():
        (loss := theta.square().sum()).backward()
        return loss

    with torch.no_grad():
        loss = step(sampler, closure)
    assert loss is None if isinstance(sampler, tb.SubsampledMetropolis) else loss.item() == 2
    assert isinstance(sampler, torch.optim.Optimizer)
    assert sampler.steps_taken == 1
    assert (theta != 1).all()


def test_seed_and_chain_decide_the_noise_and_the_global_generator_is_left_alone(make):
    before = torch.get_rng_state()
    settings = [{}, {}, {"seed": 4}, {"seed": 3 + 2**32}, {"chain": 1}]
    first, again, *others = (flat(trained(make, **each)[0]) for each in settings)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_bits(again, first)
    assert all((other != first).all() for other in others)


def test_no_seed_draws_one_from_the_global_generator(make):
    first, second = (flat(trained(make, seed=None)[0]) for _ in range(2))
    torch.manual_seed(0)
    assert_same_bits(flat(trained(make, seed=None)[0]), first)
    assert (first != second).all()


def test_equal_parameters_get_different_noise(make):
    params = [nn.Parameter(torch.zeros(4)) for _ in range(4)]
    sampler = make([{"params": params[:2]}, {"params": params[2:3]}])
    sampler.add_param_group({"params": params[3]})
    descend(sampler, lambda: sum(param.square().sum() for param in params))
    assert len(torch.cat(params).unique()) == 16


def test_splitting_into_groups_changes_nothing(make):
    model = mlp()
    sampler = make(model[0].named_parameters())
    sampler.add_param_group({"params": model[2].named_parameters()})
    train(model, sampler, 5)
    assert_same_bits(flat(model), flat(trained(make)[0]))


@pytest.mark.parametrize(
    "setting",
    [{"lr": 0.02}, {"temperature": 0.5}, {"num_data": 7}, {"prior_precision": 9.0}, {"seed": 8}],
)
def test_a_groups_setting_wins_and_is_read_at_each_step(make, setting):
    if not uses_gradients(make):  # Only a decision can show the target, so some must be close.
        make = functools.partial(make, lr=0.3, num_data=500, prior_precision=0.01)
        setting = {"prior_precision": 1e4} if "prior_precision" in setting else setting
    expected = flat(trained(make, **setting)[0])
    assert (expected != flat(trained(make)[0])).any()
    given, edited = mlp(), mlp()
    train(given, make([{"params": given.parameters(), **setting}]), 5)
    sampler = make(edited.parameters())
    sampler.param_groups[0].update(setting)
    train(edited, sampler, 5)
    assert_same_bits([flat(given), flat(edited)], [expected, expected])


def test_a_group_keeps_its_own_spelling_of_the_prior(make):
    model = mlp()
    sampler = make([{"params": model.parameters(), "weight_decay": 0.25}])
    train(model, sampler, 5)
    assert_same_bits(flat(model), flat(trained(make, prior_precision=5.0)[0]))
    assert sampler.param_groups[0]["prior_precision"] is None


def test_prior_precision_may_be_a_tensor(make):
    def final(precision):
        theta = nn.Parameter(torch.ones(2, 2))
        descend(make([theta], prior_precision=precision), lambda: theta.sum())
        return theta

    if not uses_gradients(make) or make.func is tb.MCLMC:  # One decision, or speed, covers both.
        assert_same_bits(final(torch.full((2,), 500.0)), final(500.0))
        assert (final(torch.tensor([1.0, 500.0])) != final(1.0)).all()
        return
    by_column = torch.stack([final(1.0)[:, 0], final(50.0)[:, 1]], 1)
    torch.testing.assert_close(final(torch.tensor([1.0, 50.0])), by_column)


def test_a_group_added_later_moves_and_the_count_goes_on(make):
    model = mlp()
    sampler = make(model[0].parameters())
    train(model, sampler, 2)
    before = flat(model[2])
    sampler.add_param_group({"params": model[2].parameters(), "lr": 0.02})
    train(model, sampler, 1)
    assert (flat(model[2]) != before).all()
    assert sampler.steps_taken == 3


SCHEDULERS = {
    "step": lambda sampler: lr_scheduler.StepLR(sampler, 2, 0.5),
    "restarts": lambda sampler: lr_scheduler.CosineAnnealingWarmRestarts(sampler, 4),
    "warm-up from 0": lambda sampler: lr_scheduler.LambdaLR(sampler, lambda step: step / 10),
    "linear to 0": lambda sampler: lr_scheduler.LinearLR(sampler, 1.0, 0.0, 7),
    "polynomial": lambda sampler: tb.PolynomialDecay(sampler, 2.0),
    "cyclic": lambda sampler: lr_scheduler.CyclicLR(
        sampler, 0.001, 0.02, 3, cycle_momentum="momentum" in sampler.defaults
    ),
    "one cycle": lambda sampler: lr_scheduler.OneCycleLR(
        sampler, 0.02, 10, anneal_strategy="linear", cycle_momentum="momentum" in sampler.defaults
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_equals_setting_its_values_by_hand(make, schedule):
    model, twin = mlp(), mlp()
    sampler, by_hand = make(model.parameters()), make(twin.parameters())
    scheduler = schedule(sampler)
    for _ in range(10):
        group = sampler.param_groups[0]
        by_hand.param_groups[0] |= {key: group[key] for key in group.keys() & {"lr", "momentum"}}
        train(twin, by_hand, 1)
        train(model, sampler, 1, scheduler)
    assert_same_bits(flat(model), flat(twin))
    assert (flat(model) != flat(trained(make, 10)[0])).any()
    by_hand.load_state_dict(
        sampler.state_dict()
    )  # Even with the negative lr that one cycle leaves.


def test_an_lr_a_rounding_error_below_zero_counts_as_zero(make):
    model, sampler = trained(make)
    sampler.param_groups[0] |= {"initial_lr": 0.01, "lr": -2e-20}
    train(model, sampler, 1)
    assert sampler.steps_taken == 5


def test_a_tensor_lr_is_followed(make):
    models = [mlp(), mlp()]
    for model, lr in zip(models, [torch.tensor(2.0**-6), 2.0**-6], strict=True):
        sampler = make(model.parameters(), lr=lr)
        train(model, sampler, 5, lr_scheduler.StepLR(sampler, 1, 0.5))
    assert_same_bits(flat(models[0]), flat(models[1]))


def test_each_hook_fires_once(make):
    model, sampler = trained(make, 1)
    calls = []
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(sampler, f"register_{name}_{when}_hook")
            register(lambda *_, call=(name, when): calls.append((*call, sampler.steps_taken)))
    saved = copy.deepcopy(sampler.state_dict())
    train(model, sampler, 1)
    sampler.load_state_dict(saved)
    assert calls == [
        ("state_dict", "pre", 1),
        ("state_dict", "post", 1),
        ("step", "pre", 1),
        ("step", "post", 2),
        ("load_state_dict", "pre", 2),
        ("load_state_dict", "post", 1),
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_as_the_original_does(make, clone):
    model, sampler = trained(make)
    twin, twin_sampler = clone((model, sampler))
    train(model, sampler, 5)
    train(twin, twin_sampler, 5)
    assert_same_bits(flat(twin), flat(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_resuming_gives_the_same_bits(make, dtype):
    if dtype.itemsize == 2 and hasattr(make.func, "acceptance_rate"):
        pytest.skip("the acceptance test refuses 16 bits")
    unbroken, first, second = mlp().to(dtype), mlp().to(dtype), mlp(seed=9).to(dtype)
    settings = {"lr": np.float64(0.01), "num_data": np.int64(20), "seed": np.uint64(2**63 + 1)}
    train(unbroken, make(unbroken.parameters(), **settings), 100)
    train(first, sampler := make(first.parameters(), **settings), 50)
    saved = through_torch_save([first.state_dict(), sampler.state_dict()])
    torch.manual_seed(99)
    resumed = make(second.parameters(), lr=0.5, num_data=3, seed=None)
    second.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    train(second, resumed, 50)
    assert_same_bits(flat(second), flat(unbroken))
    assert resumed.steps_taken == 100


def test_loading_does_not_alias_the_source(make):
    model, sampler = trained(make)
    saved = through_torch_save(sampler.state_dict())
    untouched = copy.deepcopy(saved)
    sampler.load_state_dict(saved)
    train(model, sampler, 2)
    assert_same_bits(saved["state"], untouched["state"])


@functools.cache
def stepped_once(sampler_class):
    return trained(functools.partial(sampler_class, lr=0.01, num_data=1, weight_decay=0), 1)[1]


def test_foreign_checkpoints_are_refused_and_change_nothing(make):
    model, sampler = trained(make)
    others = [torch.optim.SGD(mlp().parameters(), 0.1), make(mlp()[0].parameters())]
    others += map(stepped_once, set(SAMPLERS) - {type(sampler)})
    for state in [other.state_dict() for other in others] + [model.state_dict()]:
        with pytest.raises(ValueError, match="checkpoint"):
            sampler.load_state_dict(state)
    train(model, sampler, 5)
    assert_same_bits(flat(model), flat(trained(make, 10)[0]))


def test_the_step_that_distributed_checkpoints_take_changes_nothing(make):
    model = mlp()
    sampler, samples = make(model.parameters()), tb.Samples(model)
    with samples.collect(sampler):
        state = get_optimizer_state_dict(model, sampler)
    assert state["state"].keys() == dict(model.named_parameters()).keys()
    assert (len(samples), sampler.steps_taken) == (0, 0)
    train(model, sampler, 5)
    assert_same_bits(flat(model), flat(trained(make)[0]))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_distributed_checkpoint_resumes_to_the_same_bits(make, tmp_path):
    is_exact = hasattr(make.func, "acceptance_rate")
    dtype, settings = (torch.float32, {"warmup": 20}) if is_exact else (torch.bfloat16, {})
    model, twin = mlp().to(dtype), mlp().to(dtype)
    train(model, sampler := make(model.parameters(), **settings), 19)
    dcp.save(get_optimizer_state_dict(model, sampler), checkpoint_id=tmp_path)
    twin.load_state_dict(model.state_dict())
    state = get_optimizer_state_dict(twin, resumed := make(twin.parameters(), **settings))
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, state)
    train(model, sampler, 3)
    train(twin, resumed, 3)
    assert_same_bits(flat(twin), flat(model))


def test_autograd_notices_the_update(make):
    theta = nn.Parameter(torch.ones(3))
    stale = theta.square().sum()
    descend(make([theta]), theta.sum, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_one_autocast_block_sees_each_update(make):
    model, x = mlp(), torch.ones(1, 3)
    with torch.autocast("cpu"):
        train(model, make(model.parameters()), 3)
        inside = model(x)
    with torch.autocast("cpu"):
        assert_same_bits(inside, model(x))


LAYOUTS = {
    "channels_last": lambda values: values.contiguous(memory_format=torch.channels_last),
    "transposed": lambda values: values.mT.contiguous().mT,
    "strided": lambda values: torch.stack([values, values], -1)[..., 0],
    "float64": lambda values: values.double(),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_and_precision_do_not_change_the_chain(make, layout):
    values, scales = torch.randn(2, 2, 3, 4, 5)
    plain, special = nn.Parameter(values.clone()), nn.Parameter(layout(values))
    before = special.stride(), special.dtype, special.data_ptr()
    for theta in (plain, special):
        descend(make([theta]), lambda theta=theta: (scales * theta).square().sum())
    torch.testing.assert_close(special.float(), plain)
    assert (special.stride(), special.dtype, special.data_ptr()) == before


def test_a_model_may_be_cast_between_steps(make):
    model, sampler = trained(make)
    train(model.double(), sampler, 5)
    torch.testing.assert_close(flat(model).float(), flat(trained(make, 10)[0]))


def test_empty_scalar_unused_and_frozen_parameters(make):
    empty, scalar, unused = (nn.Parameter(torch.ones(shape)) for shape in [(0, 3), (), (2,)])
    frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    used = nn.Parameter(torch.ones(2))
    sampler = make([empty, unused, frozen, scalar, used])
    descend(sampler, lambda: empty.sum() + scalar * frozen @ used)
    assert scalar != 1
    assert frozen.tolist() == [1, 1]
    assert (unused == 1).all() == uses_gradients(make)  # Only a gradient shows that it is unused.


def test_a_sparse_gradient_moves_the_chain_as_a_dense_one_does(make):
    tables = [
        nn.Embedding.from_pretrained(torch.ones(5, 2), False, sparse=s) for s in (True, False)
    ]
    for table in tables:
        descend(make(table.parameters()), lambda t=table: t(torch.tensor([1, 1, 3])).square().sum())
    torch.testing.assert_close(tables[0].weight, tables[1].weight)
    assert (tables[0].weight != 1).all()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *[({"num_data": bad}, r"num_data=len\(dataset\)") for bad in (None, 0, -5, 0.5, True, "9")],
        *[({"num_data": float(bad)}, "num_data") for bad in ("nan", "inf")],
        *[({"temperature": bad}, "temperature") for bad in (-1.0, float("nan"), None)],
        *[({"lr": bad}, "lr must be") for bad in (-0.1, float("inf"))],
        *[({"seed": bad}, "seed must be") for bad in (-1, 2**64, 1.5)],
        ({"weight_decay": 0.1, "prior_precision": 1.0}, "give one"),
        ({"weight_decay": -0.1, "prior_precision": None}, "weight_decay must be"),
        ({"prior_precision": -1.0}, "prior_precision must be"),
        ({"prior_precision": torch.tensor([1.0, -1.0])}, "not negative"),
        ({"prior_precision": torch.ones(3)}, "does not broadcast"),
    ],
)
def test_bad_settings_are_refused_for_the_sampler_and_for_a_group(make, setting, message):
    theta = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match=message):
        make([theta], **setting)
    sampler = make([nn.Parameter(torch.ones(1))])
    with pytest.raises(ValueError, match=message):
        sampler.add_param_group({"params": [theta], **setting})
    assert len(sampler.param_groups) == 1


@pytest.mark.parametrize("setting", [{"lr": -1e-9}, {"temperature": -1.0}, {"weight_decay": 0.1}])
def test_a_setting_spoiled_later_stops_the_step_before_anything_moves(make, setting):
    model = mlp()
    sampler = make([{"params": layer.parameters()} for layer in (model[0], model[2])])
    sampler.param_groups[1].update(setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        train(model, sampler, 1)
    assert_same_bits(flat(model), flat(mlp()))


def test_num_data_is_required(make):
    with pytest.raises(TypeError, match=r"num_data=len\(dataset\)"):
        make.func(mlp().parameters(), 0.1)


def test_parameters_that_cannot_be_sampled_are_refused(make):
    with pytest.raises(TypeError, match="complex"):
        make([nn.Parameter(torch.ones(1, dtype=torch.complex64))])
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        make([nn.Parameter(torch.ones(1))] * 2)
    with pytest.raises(ValueError, match="has no maximize"):
        make([{"params": mlp().parameters(), "maximize": True}])


def test_a_flat_prior_warns_once_and_zero_decay_is_silent(make):
    with pytest.warns(UserWarning, match="prior is flat") as caught:
        make([{"params": [param]} for param in mlp().parameters()], prior_precision=None)
    assert len(caught) == 1
    make(mlp().parameters(), prior_precision=None, weight_decay=0)


def test_several_ranks_need_an_explicit_seed(make, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match="same on every rank"):
        make(mlp().parameters(), seed=None)
