"""A common slip with a sampler is loud, and right calls are quiet."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
from torch import nn
from torch.distributions import Normal, StudentT
from torch.optim import lr_scheduler

import torch_bayes as tb
from architectures import CASES
from support import SAMPLERS, assert_same_bits, fixed_data, flat, mlp, step, train

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short at max_depth")
every_sampler = pytest.mark.parametrize("kind", SAMPLERS)
SHARED = "same seed and chain"


def make(kind, params, **settings):
    quick = {"warmup": 0, "num_leapfrog": 2, "max_depth": 2}
    quick = {k: v for k, v in quick.items() if k in inspect.signature(kind).parameters}
    usual = {"num_data": 20, "prior_precision": 1.0, "seed": 3}
    return kind(params, 0.01, **usual | quick | settings)


def advance(sampler, loss):
    def closure():
        sampler.zero_grad()
        (value := loss()).backward()
        return value

    step(sampler, closure)


@every_sampler
def test_a_misspelt_key_is_named_with_the_nearest(kind):
    slips = {
        "prior_precison": "prior_precision",
        "temprature": "temperature",
        "weight_deacy": "weight_decay",
        "num_datas": "num_data",
        "learning_rate": "lr",
        "LR": "lr",
        "gibs": "gibbs",
    }
    for wrong, right in slips.items():
        with pytest.warns(UserWarning, match=f"'{wrong}'. Did you mean '{right}'"):
            make(kind, [{"params": mlp().parameters(), wrong: 1.0}])

    train(model := mlp(), sampler := make(kind, model.parameters()), 2)
    sampler.param_groups[0]["temprature"] = 0.5
    with pytest.warns(UserWarning, match="Did you mean 'temperature'") as caught:
        train(model, sampler, 3)
    assert len(caught) == 1


@every_sampler
def test_another_optimizers_setting_is_named(kind):
    own = make(kind, mlp().parameters()).defaults
    for key in {"betas", "eps", "warmup", "num_leapfrog", "fisher", "proposal"} - own.keys():
        with pytest.warns(UserWarning, match=f"'{key}'.*no such setting"):
            make(kind, [{"params": mlp().parameters(), key: 1}])


@every_sampler
def test_the_keys_of_users_and_schedulers_are_quiet(kind):
    names = """name group_name layer layer_id depth lr_scale lr_mult lr_decay base_lr swa_lr
        weight_decay_scale initial_weight_decay decay no_decay wd_mult final_temperature num_params
        is_embedding used steps mask rho rank original warmup_steps dtype tag scale"""
    own = dict.fromkeys([*names.split(), 7], 1) | {"gibbs": False}
    sampler = make(kind, [{"params": list((model := mlp()).named_parameters())} | own])
    cycles = "momentum" in sampler.defaults
    train(model, sampler, 2, lr_scheduler.OneCycleLR(sampler, 0.01, 9, cycle_momentum=cycles))
    train(model, sampler, 1, lr_scheduler.ExponentialLR(sampler, 0.9))
    assert own.items() <= sampler.param_groups[0].items()


@every_sampler
def test_two_samplers_on_one_model_with_one_seed_are_named(kind):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    first, second = (make(kind, layer.parameters()) for layer in model)
    train(model, first, 1)
    with pytest.warns(UserWarning, match=f"{SHARED}.*Gibbs.*own seed") as caught:
        train(model, second, 3)
    assert len(caught) == 1


@pytest.mark.parametrize(("start", "steps"), [(0.0, 1), (1.0, 100)])
def test_layers_that_begin_alike_are_named_too(start, steps):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    for param in model.parameters():
        param.detach().fill_(start)
        param.grad = torch.zeros_like(param)
    first, second = (make(tb.SGLD, layer.parameters()) for layer in model)
    for _ in range(steps):
        first.step()
    for _ in range(steps - 1):
        second.step()
    with pytest.warns(UserWarning, match=SHARED):
        second.step()


@pytest.mark.parametrize("other", [{"seed": 4}, {"chain": 1}, {"temperature": 0}])
def test_a_sampler_with_other_noise_is_quiet(other):
    model = mlp()
    train(model, first := make(tb.SGLD, model[0].parameters()), 1)
    train(model, second := make(tb.SGHMC, model[2].parameters(), **other), 1)
    assert first.steps_taken == second.steps_taken == 1


def test_samplers_that_take_long_turns_are_named_when_the_first_goes_on():
    model = mlp()
    train(model, first := make(tb.SGLD, model[0].parameters()), 5)
    train(model, second := make(tb.SGHMC, model[2].parameters()), 5)
    with pytest.warns(UserWarning, match=SHARED):
        train(model, first, 1)
    train(model, second, 1)


@pytest.mark.parametrize("kind", [tb.SGLD, tb.HMC])
def test_layers_that_only_a_loss_joins_are_named(kind):
    encoder, decoder, x = nn.Linear(3, 5), nn.Linear(5, 2), fixed_data()[0]
    first, second = (make(kind, part.parameters()) for part in (encoder, decoder))

    def turn():
        for sampler in (first, second):
            advance(sampler, lambda: decoder(encoder(x)).square().mean())

    turn()
    torch.save([encoder, decoder], io.BytesIO())
    with pytest.warns(UserWarning, match=SHARED):
        turn()
    assert not any(param._backward_hooks for param in [encoder.weight, decoder.weight])


@every_sampler
def test_independent_models_and_resumed_runs_may_share_a_seed(kind):
    models = nn.ModuleList([mlp(), mlp(), mlp(outputs=3)])
    samplers = [make(kind, model.parameters()) for model in models]
    for _ in range(3):
        for model, sampler in zip(models, samplers, strict=True):
            train(model, sampler, 1)
    (resumed := make(kind, models[0].parameters())).load_state_dict(samplers[0].state_dict())
    train(models[0], resumed, 2)
    train(*(copied := copy.deepcopy((models[1], samplers[1]))), 2)
    assert_same_bits(flat(models[0]), flat(copied[0]))


def test_copies_of_a_model_may_share_a_seed_and_a_backward_pass():
    models, x = [mlp(), mlp()], fixed_data()[0]
    samplers = [make(tb.SGLD, model.parameters()) for model in models]
    for _ in range(102):
        sum(model(x).square().mean() for model in models).backward()
        for sampler in samplers:
            sampler.step()
    assert_same_bits(*map(flat, models))


def test_looking_keeps_nothing_alive():
    models = [mlp(), mlp(outputs=3)]
    samplers = [make(tb.SGLD, model.parameters()) for model in models]
    for pair in zip(models, samplers, strict=True):
        train(*pair, 1)
    kept = models[0][0].weight
    gone = list(map(weakref.ref, [*models, *samplers, models[1][0].weight]))
    gc.disable()
    try:
        del models, samplers, pair
        assert [ref() for ref in gone] == [None] * 5
    finally:
        gc.enable()
    assert not kept._backward_hooks


@pytest.mark.parametrize("name", CASES)
def test_right_calls_are_quiet_on_every_architecture(name):
    case = CASES[name]
    model, x = case.model(torch.float32).eval(), case.inputs(4, torch.float32)
    first, *rest = model.parameters()
    groups = [{"params": [first], "name": "first"}, {"params": rest, "lr_scale": 0.5}]
    for kind in (tb.SGHMC, tb.MALA):
        sampler = make(kind, groups if first.requires_grad else model.parameters())
        if name == "padded embedding":
            sampler.keep_padding(model)
        for _ in range(2):
            advance(sampler, lambda: model(x).square().mean())
        assert sampler.steps_taken == 2


class HeavyTailed(tb.Gaussian):
    def loss(self, output, target):
        return -StudentT(3, output, self.std.to(output)).log_prob(target).mean()


@every_sampler
def test_gibbs_refuses_a_gaussian_with_another_loss(kind):
    class Renamed(tb.Gaussian):
        pass

    sampler = make(kind, mlp().parameters())
    with pytest.raises(TypeError, match=r"HeavyTailed replaces.*tb\.Gibbs\(sampler\)"):
        tb.Gibbs(sampler, HeavyTailed(1.0))
    assert isinstance(tb.Gibbs(sampler, Renamed(1.0)).likelihood, Renamed)


def test_sample_refuses_it_too_and_the_fix_works():
    def run(gibbs):
        data, sampler = (torch.randn(20, 3), torch.randn(20, 2)), lambda p: make(tb.MALA, p)
        return tb.sample(mlp(), HeavyTailed(1.0), data, sampler=sampler, steps=3, gibbs=gibbs)

    with pytest.raises(TypeError, match=r"gibbs=tb\.Gibbs"):
        run(True)
    assert len(run(tb.Gibbs)) == 3


def test_a_normal_with_another_density_is_not_taken_for_one():
    class Pointed(Normal):
        def log_prob(self, value):
            return -(value / self.scale).abs() - (2 * self.scale).log()

    with pytest.raises(ValueError, match=r"prior\.penalty"):
        tb.Prior(mlp(), {"*": Pointed(0.0, 1.0)}).param_groups()
    with pytest.raises(TypeError, match="own log_prob"):
        tb.Prior.width_scaled(mlp(), family=Pointed(0.0, 1.0))


def test_the_trainer_on_two_gpus_in_one_process_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    from torch_bayes.integrations.transformers import CollectSamples, sampling_arguments

    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Parameter(torch.zeros(()))

        def forward(self, labels, **ignored):
            return {"loss": (labels - self.mean).square().mean() / 2}

    def trained(gpus, strict):
        model = Mean()
        arguments = sampling_arguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
        arguments._n_gpu = gpus
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"labels": 1.0}] * 4,
            optimizers=(make(tb.SGLD, model.parameters(), temperature=0), None),
            callbacks=[CollectSamples(tb.Samples(model), strict=strict)],
        ).train()
        return model.mean.item()

    monkeypatch.setattr("gc.collect", lambda: 0)
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun"):
        trained(2, strict=True)
    with pytest.warns(UserWarning, match="2 times the gradient"):
        assert trained(2, strict=False) == pytest.approx(2 * trained(1, strict=True))
