"""What a step costs, reports and refuses, and how the warm-up ends and resumes."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn

import torch_bayes as tb
from support import assert_same_bits, fixed_data, flat, mlp, needs_cuda, through_torch_save, train
from targets import chain, closure_of, gaussian, start

SHORT_HMC = functools.partial(tb.HMC, num_leapfrog=3, persistence=0.5)
FAMILY = [SHORT_HMC, functools.partial(tb.NUTS, max_depth=3), tb.MALA, tb.RandomWalk]
every_sampler = pytest.mark.parametrize(
    "sampler_class", FAMILY, ids=["hmc", "nuts", "mala", "walk"]
)
UNIT = gaussian(1.0)


def test_a_transition_takes_one_gradient_more_than_its_steps_unless_nothing_has_changed():
    theta, sampler = start(tb.HMC, num_leapfrog=7, warmup=0)
    closure = closure_of(theta, UNIT, calls := [])

    def cost(**options):
        calls.clear()
        sampler.step(closure, **options)
        return len(calls)

    assert [cost(), cost(), cost(unchanged=True)] == [9, 8, 7]  # The first checks the closure.
    assert sampler.last_transition.evaluations == 7
    cost()
    nn.init.constant_(theta, 2)
    assert cost(unchanged=True) == 8
    torch.testing.assert_close(theta.grad, theta.detach())


@every_sampler
def test_reusing_the_last_gradient_changes_no_bit(sampler_class):
    runs = []
    for unchanged in (False, True):
        theta, sampler = start(sampler_class, warmup=25)
        runs.append(chain(sampler, theta, closure_of(theta, UNIT), 10, unchanged=unchanged))
    assert_same_bits(*runs)


@pytest.mark.chaotic
def test_the_warm_up_finds_each_scale_and_then_freezes():
    variances = torch.tensor([1e-8, 1, 1e4]).double()
    # A window widens a scale only as far as its trajectories reach, and these lie far apart.
    theta, sampler = start(tb.HMC, 3, at=0.0, lr=100, num_leapfrog=24, temperature=2)
    closure, samples = (
        closure_of(theta, gaussian(variances.diag())),
        tb.Samples(nn.ParameterList([theta])),
    )
    with samples.collect(sampler):
        chain(sampler, theta, closure, 1)
        mass, lr = sampler.state[theta]["inverse_mass"].clone(), sampler.param_groups[0]["lr"]
        chain(sampler, theta, closure, 9)
    assert samples.steps == list(range(1001, 1011))
    assert ((mass / variances).log().abs() < math.log(2)).all()
    assert_same_bits(sampler.state[theta]["inverse_mass"], mass)
    assert sampler.param_groups[0]["lr"] == lr == sampler.last_transition.step_size


@every_sampler
@pytest.mark.parametrize("mass", ["diagonal", "dense"])
def test_a_checkpoint_in_mid_warm_up_resumes_exactly(sampler_class, mass):
    def make(model):
        groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[2].parameters()}]
        return sampler_class(
            groups, 0.1, num_data=20, prior_precision=1.0, warmup=20, mass=mass, seed=1
        )

    unbroken, model = mlp(), mlp()
    train(unbroken, whole := make(unbroken), 24)
    state = make(model).state_dict()
    for steps in (7, 11, 1, 5):  # In a window, at its end, in the last buffer, and past it.
        (sampler := make(model)).load_state_dict(through_torch_save(state))
        train(model, sampler, steps)
        state = sampler.state_dict()
    assert_same_bits(flat(model), flat(unbroken))
    assert sampler.acceptance_rate == whole.acceptance_rate
    assert sampler.param_groups[0]["lr"] == pytest.approx(2 * sampler.param_groups[1]["lr"])


@every_sampler
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_closure_that_raises_leaves_the_last_accepted_state(sampler_class, error):
    theta, sampler = start(sampler_class, warmup=20)
    twin, twin_sampler = start(sampler_class, warmup=20)
    closure = closure_of(theta, UNIT)
    while sampler.warming_up:
        before = theta.detach().clone()

        def failing(before=before):
            if theta != before:
                raise error
            return closure()

        with pytest.raises(error):
            sampler.step(failing)
        assert theta == before
        sampler.step(closure)
    chain(twin_sampler, twin, closure_of(twin, UNIT), 0)
    assert theta == twin


@every_sampler
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_loss_that_is_not_finite_is_a_counted_rejection(sampler_class, value):
    theta, sampler = start(sampler_class, warmup=0)
    closure = closure_of(theta, lambda t: UNIT(t) if t == 0.5 else (value, None))
    with pytest.warns(match="accepted nothing in 25 steps.*Lower lr"):
        assert (chain(sampler, theta, closure, 25) == 0.5).all()
    assert (sampler.divergences, sampler.acceptance_rate) == (25, 0)


def test_a_closure_that_refuses_nan_parameters_is_a_rejection_too():
    theta, sampler = start(tb.HMC, warmup=0)

    def closure():
        loss = -torch.distributions.Normal(0, 1).log_prob(theta).sum()
        theta.grad = theta.detach() * (1 if theta == 0.5 else math.nan)
        return loss

    sampler.step(closure)
    assert sampler.last_transition.diverged
    assert theta == 0.5


@pytest.mark.parametrize("on_purpose", [False, True])
def test_a_fresh_minibatch_for_each_step_warns(on_purpose):
    theta, sampler = start(tb.MALA, warmup=0)
    with (
        contextlib.nullcontext() if on_purpose else pytest.warns(match="fresh minibatch") as caught
    ):
        for mean in torch.randn(10):
            sampler.step(closure_of(theta, gaussian(1.0, mean)))
            if on_purpose:
                sampler.forget_loss()
    assert sampler.steps_taken == 10
    assert on_purpose or [warning.filename for warning in caught] == [__file__]


@pytest.mark.chaotic
def test_a_chain_that_sticks_later_warns():
    theta, sampler = start(tb.RandomWalk, warmup=0)
    chain(sampler, theta, closure_of(theta, UNIT), 10)
    sampler.param_groups[0]["lr"] = 1e9
    with pytest.warns(match="is stuck"):
        chain(sampler, theta, closure_of(theta, UNIT), 500)


def test_a_walk_in_many_dimensions_keeps_a_unit_mass():
    for size in (10, 11):
        theta, sampler = start(tb.RandomWalk, size, warmup=20)
        chain(sampler, theta, closure_of(theta, gaussian(torch.eye(size))), 0)
        assert ("inverse_mass" in sampler.state[theta]) == (size == 10)


def test_running_statistics_are_not_taken_from_rejected_proposals():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(2))
    sampler = tb.HMC(model.parameters(), 0.1, num_data=20, weight_decay=0)
    with (
        pytest.raises(ValueError, match=r"Layer '1'.*model.eval"),
        tb.Samples(model).collect(sampler),
    ):
        pass


@pytest.mark.chaotic
def test_frequent_divergences_and_short_trees_warn():
    theta, sampler = start(tb.HMC, lr=1.9, num_leapfrog=30, warmup=0)
    with pytest.warns(match="of 25 trajectories diverged"):
        chain(sampler, theta, closure_of(theta, UNIT), 25)
    theta, sampler = start(tb.NUTS, lr=1e-3, max_depth=2, warmup=0)
    with pytest.warns(match="raise max_depth"):
        chain(sampler, theta, closure_of(theta, UNIT), 25)
    assert sampler.last_transition[-2:] == (3, 2)


@every_sampler
def test_closures_that_cannot_work(sampler_class):
    model, (x, y) = nn.Sequential(nn.Dropout(), mlp()), fixed_data()
    sampler, before = (
        sampler_class(model.parameters(), 0.1, num_data=20, weight_decay=0),
        flat(model),
    )
    with pytest.raises(TypeError, match="needs a closure"):
        sampler.step()
    with pytest.raises(TypeError, match="must return the mean loss"):
        sampler.step(lambda: None)
    with pytest.raises(ValueError, match="starting parameters is NaN"):
        sampler.step(lambda: math.nan)
    with pytest.raises(ValueError, match=r"not deterministic.*model.eval\(\)"):
        train(model, sampler, 1)
    if sampler.uses_gradients:
        with pytest.raises(ValueError, match="left no gradients"):
            sampler.step(lambda: nn.functional.cross_entropy(model.eval()(x), y))
    with pytest.raises(AttributeError, match="before its first step"):
        _ = sampler.acceptance_rate
    assert_same_bits(flat(model), before)


@pytest.mark.parametrize(
    ("sampler_class", "settings", "message"),
    [
        (tb.HMC, {"temperature": 0}, "use an optimizer"),
        (tb.HMC, {"num_leapfrog": 0}, "num_leapfrog"),
        (tb.HMC, {"persistence": 1}, "below 1"),
        (tb.NUTS, {"mass": "banded"}, "dense"),
        (tb.NUTS, {"size": 2001, "mass": "dense"}, "at most 2,000"),
        (tb.MALA, {"target_acceptance": 80}, "below 1"),
        (tb.RandomWalk, {"proposal": lambda values, _: values}, "proposal must return"),
        (tb.SubsampledMetropolis, {"rule": "bernstein"}, "needs a bound"),
        (tb.SubsampledMetropolis, {"num_data": 9}, "a loss for each of the 9 rows"),
    ],
)
def test_bad_settings(sampler_class, settings, message):
    def use():
        theta, sampler = start(sampler_class, **settings)
        sampler.step(lambda *_: closure_of(theta, lambda t: (t.sum(), t))())

    with pytest.raises((ValueError, TypeError), match=message):
        use()


def test_groups_that_disagree_low_precision_and_a_false_bound_are_refused():
    model = mlp()
    groups = [
        {"params": model[0].parameters(), "temperature": 2},
        {"params": model[2].parameters()},
    ]
    with pytest.raises(ValueError, match="differ in temperature"):
        train(model, tb.MALA(groups, 0.1, num_data=20, weight_decay=0), 1)
    with pytest.raises(TypeError, match="16-bit"):
        train(model, tb.MALA(model.bfloat16().parameters(), 0.1, num_data=20, weight_decay=0), 1)
    theta, sampler = start(tb.SubsampledMetropolis, num_data=99, rule="bernstein", bound=1)
    with pytest.raises(ValueError, match="bound=1 is too small"):
        sampler.step(lambda rows: rows * theta)


@needs_cuda
@every_sampler
def test_cuda_follows_the_cpu(sampler_class):
    models = mlp().double(), mlp().double().cuda()
    for model in models:
        sampler = sampler_class(
            model.parameters(), 0.02, num_data=20, prior_precision=1.0, warmup=0, seed=1
        )
        train(model, sampler, 5)
        tb.Gibbs(sampler).step()
        train(model, sampler, 2)
    torch.testing.assert_close(flat(models[1]).cpu(), flat(models[0]), rtol=0, atol=1e-4)
    train(
        models[1],
        sampler_class(
            models[1].parameters(), 0.02, num_data=20, weight_decay=1, warmup=20, mass="dense"
        ),
        22,
    )


def test_a_mass_that_is_edited_in_place_counts_as_one_that_is_replaced():
    def position(edit):
        theta, sampler = start(SHORT_HMC, warmup=0, seed=0)
        sampler.state[theta]["inverse_mass"] = torch.ones_like(theta)
        sampler.step(closure := closure_of(theta, UNIT))
        edit(sampler.state[theta])
        sampler.step(closure)
        return theta.detach()

    in_place = position(lambda state: state["inverse_mass"].mul_(4))
    assert_same_bits(in_place, position(lambda s: s.update(inverse_mass=4 * s["inverse_mass"])))
    assert not torch.equal(in_place, position(lambda state: None))


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match='for a random walk "auto"'):
        start(tb.HMC, mass="auto")
    with pytest.raises(ValueError, match="no use for bound"):
        start(tb.SubsampledMetropolis, num_data=99, bound=1)
