"""``tb.sample`` runs a user's own sampler, and ours with hooks, through ``step``."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_same_bits, assert_within_error

X = torch.tensor([[1.0], [-1.0]]).repeat(10, 1)
Y = 2 * X + torch.linspace(-1, 1, 20)[:, None]


class Langevin(tb.Sampler):
    """By an outsider, who knows only ``weight_decay``, and declares no state."""

    def __init__(self, params, lr, weight_decay=None, temperature=1.0):
        settings = {"lr": lr, "num_data": 20, "weight_decay": weight_decay, "prior_precision": None}
        super().__init__(params, settings | {"temperature": temperature, "seed": None, "chain": 0})

    def noise(self, param, group):
        return torch.randn_like(param)

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            spread = math.sqrt(2 * group["lr"] * group["temperature"] / group["num_data"])
            for param in group["params"]:
                # Leimkuhler and Matthews's mean of two noises, which is exact for a Gaussian.
                state, noise = self.state[param], self.noise(param, group)
                param -= group["lr"] * (param.grad + (group["weight_decay"] or 0) * param)
                param += spread * (noise + state.get("noise", noise)) / 2
                state["noise"] = noise
        return loss


def run(sampler, data=(X, Y), model=None, **options):
    torch.manual_seed(0)
    options = {"steps": 12, "every": 3, "chains": 2, "seed": 0} | options
    model = nn.Linear(1, 1, bias=False) if model is None else model
    if "prior" in options:
        options["prior"] = tb.Prior(model, {"*": options["prior"]})
    return tb.sample(model, tb.Gaussian(1.0), data, sampler=sampler, **options)


@pytest.mark.parametrize(
    ("decay", "options"),
    [
        (1.0, {}),
        (None, {"prior": Normal(0, 20**-0.5)}),
        # A hyperprior that holds the precision at 20.
        (None, {"prior": Normal(0, 9), "gibbs": lambda s: tb.Gibbs(s, shape=2e7, rate=1e6)}),
    ],
)
@pytest.mark.chaotic
def test_an_outsiders_sampler_finds_a_gaussian(decay, options):
    options = options | ({"gibbs_every": 4} if "gibbs" in options else {})
    samples = run(
        lambda p: Langevin(p, 0.5, decay), steps=60, burn_in=8, every=1, chains=20, **options
    )
    draws, mean = samples.stack()["weight"].flatten(1), (X * Y).sum() / 40
    assert_within_error(draws.mean(1), mean, resolves=0.2)
    assert_within_error(40 * (draws - mean).square().mean(1), 1.0, resolves=0.95)


class Own(tb.SGHMC):
    def step(self, closure=None):
        self.zero_grad(set_to_none=False)
        return super().step(closure)


class OwnHMC(tb.HMC):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("own", "ours", "settings", "options"),
    [
        (Own, tb.SGHMC, {}, {"batch_size": 5, "scheduler": lambda s: tb.CyclicalSteps(s, 4, 0.3)}),
        (Own, tb.SGHMC, {}, {"data": DataLoader(TensorDataset(X, Y), 8, shuffle=True)}),
        (OwnHMC, tb.HMC, {"warmup": 0, "num_leapfrog": 2}, {}),
    ],
)
def test_a_step_that_adds_nothing_gives_the_batched_draws(own, ours, settings, options):
    def draws(kind):
        extras = {"prior": Normal(0, 1), "gibbs": True, "gibbs_every": 2}
        samples = run(lambda p: kind(p, 0.05, num_data=20, **settings), **extras, **options)
        return samples.weights, [samples.snapshot(index) for index in range(len(samples))]

    torch.testing.assert_close(draws(own), draws(ours), rtol=1e-4, atol=1e-5)


class Clipping(tb.SGLD):
    def step(self, closure=None):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.25)
        return super().step(closure)


COLD = {"lr": 0.1, "num_data": 20, "weight_decay": 0, "temperature": 0}


def hooked(params, clipped=None):
    sampler = tb.SGLD(params, **COLD)
    sampler.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(clipped or params, 0.25))
    return sampler


@pytest.mark.parametrize("sampler", [hooked, lambda params: Clipping(params, **COLD)])
def test_clipping_acts_on_each_chains_gradient(sampler):
    model = nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    starts = [{"weight": torch.tensor([[start]])} for start in (-9.0, 9.0)]
    draws = run(sampler, model=model, init=starts, every=12).stack()["weight"]
    assert draws.flatten().tolist() == pytest.approx([-8.7, 8.7])
    assert (model.weight.item(), model.weight.grad) == (before, None)


def test_a_hook_on_the_models_own_weights_is_refused():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="holds the model's own parameters"):
        run(lambda params: hooked(params, [model.weight]), model=model)


class Seeded(Langevin):
    def __init__(self, params):
        super().__init__(params, 0.1, 1.0)
        self.generator = torch.Generator().manual_seed(0)

    def noise(self, param, group):
        return torch.randn(param.shape, generator=self.generator)


@pytest.mark.parametrize("sampler", [lambda params: Langevin(params, 0.1, 1.0), Seeded])
def test_a_run_resumes_to_the_same_bits(sampler, tmp_path):
    options = {"batch_size": 5, "scheduler": lambda s: ExponentialLR(s, 0.9)}
    options |= {"gibbs": True, "gibbs_every": 2}
    run(sampler, steps=7, directory=tmp_path, **options)
    assert_same_bits(
        run(sampler, directory=tmp_path, **options).stack(), run(sampler, **options).stack()
    )


def test_chains_have_their_own_noise_or_it_is_said():
    class Blind(Langevin):
        def noise(self, param, group):
            return torch.randn(param.shape, generator=torch.Generator().manual_seed(group["seed"]))

    assert len(run(Seeded).stack()["weight"].unique()) == 8
    with pytest.warns(UserWarning, match="chains are identical"):
        run(lambda params: Blind(params, 0.1, 1.0))


def test_a_diverged_chain_is_dropped():
    starts = [{"weight": torch.tensor([[start]])} for start in (0.5, 9.0)]
    with pytest.warns(RuntimeWarning, match="chain 1 by step 3"):
        samples = run(lambda p: Langevin(p, 0.01, 0), init=starts, forward=lambda m, x: m(x) ** 3)
    assert samples.chains == 4 * [0]


def test_what_cannot_be_done_is_refused():
    with pytest.raises(RuntimeError, match=r"cannot be compiled \(the sampler has step hooks"):
        run(hooked, compile=True)
    with pytest.raises(TypeError, match="neither prior_precision nor weight_decay"):
        run(type("Flat", (Langevin,), {"__init__": flat}), prior=Normal(0, 1), gibbs=True)


def flat(self, params):
    Langevin.__init__(self, params, 0.1)


@pytest.mark.parametrize("by_collect", [False, True])
def test_an_outsiders_padding_row_stays_zero(by_collect):
    model = nn.Sequential(nn.EmbeddingBag(3, 2, padding_idx=1), nn.Linear(2, 1))
    tokens = torch.randint(3, (20, 4))
    if by_collect:
        sampler, samples = Langevin(model.parameters(), 0.1, 1.0), tb.Samples(model)
        with samples.collect(sampler):
            sampler.step(lambda: model(tokens).square().mean().backward())
        samples.add()
    else:
        samples = run(lambda params: Langevin(params, 0.1, 1.0), (tokens, Y), model)
    assert samples.stack()["0.weight"].abs().amax((0, 1, 3)).sign().tolist() == [1, 0, 1]
