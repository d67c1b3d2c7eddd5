"""Precision, accumulation, recomputation and compiling, against closed forms or plain runs."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, fixed_data, flat, mlp, needs_cuda, train

X, Y = fixed_data()
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def sghmc(model):
    return tb.SGHMC(model.parameters(), 0.02, num_data=20, prior_precision=1.0, seed=5)


def loss_of(output, rows=slice(None)):
    return nn.functional.cross_entropy(output, Y[rows].to(output.device))


@on_each_device
@in_16_bits
@pytest.mark.parametrize("layout", ["fused", "transposed"])
def test_16_bit_weights_reach_a_posterior_narrower_than_their_steps_would_be(device, dtype, layout):
    theta = torch.full((100, 40), 1.5, dtype=dtype, device=device)
    theta = nn.Parameter(theta if layout == "fused" else theta.T)
    sampler = tb.SGLD([theta], 3e-3, num_data=10_000, weight_decay=0, seed=0)
    for step in range(1000):
        # The first steps would be lost to rounding in bfloat16. Larger ones then save time.
        sampler.param_groups[0]["lr"] = 1e-3 if step < 100 else 0.01
        theta.grad = theta.detach() - 1
        sampler.step()
        assert step != 99 or abs(theta.float().mean() - (1 + 0.5 * 0.999**100)) < 1e-3
    standardised = (theta.detach().float().flatten() - 1) / 0.01
    assert_within_error(standardised, 0, resolves=0.2)
    assert_within_error(standardised.square(), 1, resolves=0.25)


@on_each_device
@pytest.mark.parametrize("stack", ["autocast", "scaler", "accumulation", "tied"])
def test_a_linear_models_posterior_is_the_closed_form(device, stack):
    """Each of many outputs is an independent chain on y = w·x + N(0, 1), with w ~ N(0, 1/4)."""
    x, chains = torch.linspace(-1, 1, 16, device=device)[:, None], 4000
    y, precision = 2 * x, 4 + x.square().sum()
    first, second = (nn.Linear(1, chains, bias=False, device=device) for _ in range(2))
    second.weight = first.weight
    model = nn.ModuleList([first, second])
    sampler = tb.SGHMC(model.parameters(), 0.2, 0.5, num_data=16, prior_precision=4.0, seed=0)
    # So large a scale overflows at first, and those steps are skipped.
    scaler = torch.GradScaler(device, 2.0**24, enabled=stack == "scaler")
    dtype = {"autocast": torch.bfloat16, "scaler": torch.float16}.get(stack)
    parts = torch.arange(16).chunk(4 if stack == "accumulation" else 1)
    for _ in range(80):
        sampler.zero_grad()
        for rows in parts:
            with torch.autocast(device, dtype, enabled=dtype is not None):
                output = (
                    (first(x[rows]) + second(x[rows])) / 2 if stack == "tied" else first(x[rows])
                )
            loss = (output.float() - y[rows]).square().sum(1).mean() / 2
            scaler.scale(loss / len(parts)).backward()
        scaler.step(sampler)
        scaler.update()
    assert (sampler.steps_taken < 80) == (stack == "scaler")
    standardised = (first.weight.flatten() - (x * y).sum() / precision) * precision.sqrt()
    assert_within_error(standardised, 0, resolves=0.2)
    assert_within_error(standardised.square(), 1, resolves=0.25)


def test_the_acceptance_test_refuses_a_16_bit_loss():
    sampler = tb.RandomWalk((model := mlp()).parameters(), 0.1, num_data=20, weight_decay=0)
    with torch.autocast("cpu"), pytest.raises(TypeError, match="outside autocast"):
        sampler.step(lambda: model(X).square().mean())


def test_a_closure_that_slips_past_grad_scaler_is_refused():
    model, scaler = mlp(), torch.GradScaler("cpu")

    def closure():
        scaler.scale(loss_of(model(X))).backward()

    closure()
    with pytest.raises(TypeError, match="cannot unscale"):
        scaler.step(sampler := sghmc(model), closure)
    assert_same_bits(flat(model), flat(mlp()))
    scaler = torch.GradScaler("cpu", enabled=False)
    scaler.step(sampler, closure)
    assert sampler.steps_taken == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_activations_give_the_same_chain(reentrant):
    def run(call):
        torch.manual_seed(0)
        sampler = sghmc(model := nn.Sequential(mlp(outputs=5), nn.Dropout(), mlp(5)))
        for _ in range(5):
            sampler.zero_grad()
            loss_of(call(model, X.clone().requires_grad_())).backward()
            sampler.step()
        return flat(model)

    recomputed = run(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert_same_bits(recomputed, run(lambda model, x: model(x)))


def inside(wrap):
    def wrapped(model):
        model[0] = wrap(model[0])
        return model

    return wrapped


def traced(model):
    return torch.compile(model, backend="aot_eager")


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(traced, id="compiled"),
        pytest.param(torch.compile, id="inductor", marks=pytest.mark.slow),
        pytest.param(inside(traced), id="a compiled layer"),
        pytest.param(inside(checkpoint_wrapper), id="a recomputed layer"),
        pytest.param(
            lambda model: traced(inside(lambda m: traced(checkpoint_wrapper(m)))(model)),
            id="nested",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_wrapped_models_draws_are_the_plain_ones(wrap, tmp_path):
    plain, model = mlp(), wrap(mlp())
    expected, samples = tb.Samples(plain), tb.Samples(model, directory=tmp_path)
    for each in (expected, samples):
        with each.collect(sampler := sghmc(each.model), every=2):
            train(each.model, sampler, 6)
    assert samples.model is model
    assert_close(samples.outputs(X), expected.outputs(X))
    assert_close(tb.Samples.load(tmp_path, mlp(seed=1)).stack(), expected.stack())
    (other := mlp(seed=1)).load_state_dict(samples[-1])
    assert_close(flat(other), flat(plain))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it, and hides the warning.
def test_hmc_on_a_compiled_recomputed_and_tied_model_makes_the_plain_transitions():
    def final(second_use):
        torch.manual_seed(0)
        first = nn.Linear(3, 3, bias=False)
        model = nn.Sequential(first, nn.Tanh(), second_use(first), traced(mlp()))
        settings = {"num_data": 20, "prior_precision": 1.0, "num_leapfrog": 2, "warmup": 0}
        train(model, sampler := tb.HMC(model.parameters(), 0.05, seed=0, **settings), 3)
        assert sampler.acceptance_rate > 0.5
        return flat(model)

    def tied(first):
        (second := copy.deepcopy(first)).weight = first.weight
        return checkpoint_wrapper(second)

    recomputed = final(tied)
    with torch.compiler.set_stance("force_eager"):
        assert_close(recomputed, final(lambda first: first))


def test_the_whole_loop_on_a_wrapped_model_stores_its_moving_weights():
    def run(model):
        options = {"sampler": lambda params: tb.SGLD(params, 0.1, num_data=20, weight_decay=0)}
        return tb.sample(model, tb.Categorical(), (X, Y), steps=3, seed=0, compile=False, **options)

    assert_same_bits(run(inside(checkpoint_wrapper)(mlp())).stack(), run(mlp()).stack())


@on_each_device
@in_16_bits
def test_a_16_bit_draw_predicts_as_the_live_model_did_and_averages_in_float32(
    device, dtype, tmp_path
):
    model, x, outputs = mlp().to(device, dtype), X.to(device, dtype), []
    samples = tb.Samples(model, tb.Categorical())
    with samples.collect(sampler := sghmc(model)):
        for _ in range(20):
            train(model, sampler, 1)
            outputs.append(model(x).detach())
    samples.save(tmp_path / "file")
    loaded = tb.Samples.load(tmp_path / "file", mlp(seed=1).to(device, dtype))
    assert_same_bits(loaded.outputs(x), outputs := torch.stack(outputs))
    assert_close(loaded.predict(x).probs, outputs.float().softmax(-1).mean(0))

    (wide := tb.Samples(mlp())).add()
    with pytest.raises(ValueError, match="would round it"):
        tb.Samples.merge([samples, wide]).save(tmp_path / "file")


@in_16_bits
def test_the_master_copy_survives_a_file_and_gives_way_to_loaded_weights(dtype, tmp_path):
    train(model := mlp().to(dtype), sampler := sghmc(model), 5)
    tb.save_checkpoint(sampler.state_dict(), tmp_path / "file")
    (resumed := sghmc(twin := copy.deepcopy(model))).load_state_dict(
        tb.load_checkpoint(tmp_path / "file")
    )
    assert_same_bits(resumed.state_dict()["state"], sampler.state_dict()["state"])

    for state in resumed.state.values():
        del state["master"]
    for each, own in ((model, sampler), (twin, resumed)):
        each.load_state_dict({name: t + 2 for name, t in mlp().state_dict().items()})
        train(each, own, 3)
    assert_same_bits(resumed.state_dict()["state"], sampler.state_dict()["state"])
