"""The fused loss and gradient against float64 autograd, and the models that get them."""

import copy
import itertools
import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as d
from torch import nn
from torch.nn import functional

import torch_bayes as tb
from support import run_python
from torch_bayes.compiling.fusing import Fusing
from torch_bayes.compiling.objective import on_a_replica
from torch_bayes.data.batches import Batch
from torch_bayes.kernels.dense.loss import Workspace
from torch_bayes.samples.snapshots import Subject

ACTIVATIONS = [
    *(nn.ReLU(), nn.LeakyReLU(0.2), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU()),
    *(nn.GELU("tanh"), nn.ELU(0.7), nn.Softplus(2.0), nn.Identity()),
]


def network(*widths, activations=(nn.Tanh(),)):  # noqa: B008
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    pairs = zip(layers, itertools.cycle(activations))
    return nn.Sequential(*[part for pair in pairs for part in pair][:-1])


def fuse(model, likelihood, x, y, prior=None, batch_size=None, forward=None):
    subject, whole = Subject(model, likelihood), Batch(x, y)
    objective, loss, _ = on_a_replica(subject, forward, whole, x.device, prior, 7)
    weights = {name: p for name, p in subject.named_parameters() if p.requires_grad}
    buffers = {name: buffer[None] for name, buffer in model.named_buffers(prefix="model")}
    return Fusing(objective, loss, weights, buffers, whole, batch_size).fused(1, math.inf)


def assert_agrees(model, likelihood, x, y, prior=None, rows=None, forward=None):
    """At another point than those that the library has looked at."""
    dense = fuse(model, likelihood, x, y, prior, rows if rows is None else len(rows), forward)
    model, likelihood, prior = copy.deepcopy((model, likelihood, prior))
    params = [p for p in Subject(model, likelihood).parameters() if p.requires_grad]
    for param in params:
        param.data += 0.1 * torch.randn_like(param)
    loss, grad = Workspace(dense).evaluate(nn.utils.parameters_to_vector(params).detach(), rows)

    model.double(), likelihood.double()
    x, y = Batch(x, y) if rows is None else Batch(x, y).rows(rows)
    output = forward(model, x.double()) if forward else model(x.double())
    expected = likelihood.loss(output, y) + likelihood.prior_penalty(7)
    expected = expected + (prior.penalty(7) if prior else 0)
    wanted = torch.cat([each.flatten() for each in torch.autograd.grad(expected, params)])
    torch.testing.assert_close(grad.double(), wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())
    if rows is None:
        assert loss == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)


@given(
    widths=st.lists(st.integers(1, 21), min_size=2, max_size=5),
    activations=st.lists(st.sampled_from(ACTIVATIONS), min_size=1, max_size=3),
    rows=st.integers(1, 30) | st.integers(230, 500),
    batch_size=st.none() | st.integers(1, 260),
)
def test_any_widths_depths_activations_and_rows(widths, activations, rows, batch_size):
    torch.manual_seed(rows)
    x, y = 2 * torch.randn(rows, widths[0]), torch.randn(rows, widths[-1])
    batch = batch_size and torch.randint(rows, (min(rows, batch_size),))
    assert_agrees(network(*widths, activations=activations), tb.Gaussian(0.7), x, y, rows=batch)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_is_right_to_rounding_far_and_wide(activation):
    """With one row, a mean of 0 and a target of 1, the gradient holds each value and slope."""
    sizes = torch.cat([torch.linspace(0.01, 12, 300), torch.logspace(-20, 6, 100)])
    z = torch.cat([sizes, -sizes])
    model = network(1, len(z), 1, activations=[activation])
    dense = fuse(model, tb.Bernoulli(), torch.zeros(1, 1), torch.zeros(1))
    # A logit so high that its slope is 1.
    position = torch.cat([0 * z, z, torch.full_like(z, 2.0**-40), torch.tensor([99.0])])
    _, slopes, values, _ = Workspace(dense).evaluate(position)[1].split(len(z))
    wide = z.double().requires_grad_()
    [expected] = torch.autograd.grad((value := activation(wide)).sum(), wide)
    torch.testing.assert_close(values.double(), value, rtol=1e-6, atol=3e-7)
    torch.testing.assert_close(slopes.double() * 2.0**40, expected, rtol=0, atol=3e-6)


def _targets():
    generator = torch.Generator().manual_seed(0)
    real, chance = torch.randn(50, 2, generator=generator), torch.rand(50, 2, generator=generator)
    return real, chance, (3 * real).abs().exp2().floor() - 1, (4 * chance[:, 0]).long()


REAL, CHANCE, COUNTS, LABELS = _targets()
HOLED = REAL.where(CHANCE > 0.4, math.nan)
LIKELIHOODS = {
    "gaussian": (tb.Gaussian([0.5, 2.0]), 2, REAL),
    "missing": (tb.Gaussian(0.5, ignore_nan=True), 2, HOLED),
    "heteroscedastic": (tb.HeteroscedasticGaussian(), 4, {"y": HOLED, "mask": CHANCE > 0.4}),
    "error bars": (tb.KnownNoise(ignore_nan=True), 2, {"y": HOLED, "std": CHANCE + 0.1}),
    "scatter": (tb.KnownNoise(d.HalfCauchy(0.5)), 2, {"y": REAL, "std": CHANCE}),
    "half normal": (tb.Gaussian(d.HalfNormal(torch.tensor([1.0, 2.0]))), 2, REAL),
    "log normal": (tb.Gaussian(d.LogNormal(-1.0, 0.5)), 2, REAL),
    "inverse gamma": (tb.Gaussian(d.InverseGamma(3.0, 2.0)), 2, REAL),
    "student": (tb.StudentT(3.0), 4, REAL),
    "unknown student": (tb.StudentT(d.Gamma(2.0, 0.5), d.Exponential(2.0)), 2, REAL),
    "bernoulli": (tb.Bernoulli(), 2, CHANCE.where(REAL > -1, -100)),
    "classes": (tb.Categorical(ignore_index=2), 4, LABELS),
    "weighted": (tb.Categorical(weight=[1, 2, 0, 0.5], label_smoothing=0.1), 4, LABELS),
    "soft": (tb.Categorical(), 2, REAL.softmax(1)),
    "poisson": (tb.Poisson(), 2, COUNTS),
    "negative binomial": (tb.NegativeBinomial(), 4, COUNTS),
}


@pytest.mark.parametrize(("likelihood", "outputs", "y"), LIKELIHOODS.values(), ids=LIKELIHOODS)
@pytest.mark.parametrize("rows", [None, torch.tensor([3, 40, 3, 7, 11])], ids=["all", "some"])
def test_each_likelihood(likelihood, outputs, y, rows):
    assert_agrees(network(3, 5, outputs), likelihood, torch.randn(50, 3), y, rows=rows)


def test_each_prior():
    model, scales = network(3, 5, 2), torch.tensor([0.1, 1.0, 3.0])
    families = {"0.weight": d.StudentT(3.0, 0.1, scales), "0.bias": d.Laplace(0.2, 0.5)}
    prior = tb.Prior(model, families | {"2.weight": d.Cauchy(0, 0.3), "*": d.Normal(1, 2)})
    assert_agrees(model, tb.Gaussian(1.0), torch.randn(50, 3), REAL, prior)
    assert (
        fuse(
            model,
            tb.Gaussian(1.0),
            REAL[:, [0, 1, 1]],
            REAL,
            tb.Prior(model, {"*": d.Gumbel(0, 1)}),
        )
        is None
    )


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"first": (4, 4), "bias": (4,), "last": (4,), "flat": (20,), "shift": ()}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(0.5 * torch.randn(shape)))
        self.frozen, self.dropout = nn.Linear(4, 4).requires_grad_(False), nn.Dropout().eval()
        self.register_buffer("centre", torch.randn(4))

    def only(self, forward):
        """With what that does not read left out of the sampler."""
        params = [param for param in self.parameters() if param.requires_grad]
        grads = torch.autograd.grad(forward(self, X).sum(), params, allow_unused=True)
        for param, grad in zip(params, grads, strict=True):
            param.requires_grad_(grad is not None)
        return self


X = torch.randn(50, 4, generator=torch.Generator().manual_seed(1))
SPELLINGS = {
    "by hand": lambda m, x: (x @ m.first + m.bias).tanh() @ m.last + m.shift,
    "bias first": lambda m, x: (m.bias + x @ m.first.T).relu_() @ m.last[:, None],
    "one vector": lambda m, x: functional.linear(x, m.flat[4:].view(4, 4), m.flat[:4]) @ m.last,
    "tied": lambda m, x: ((x @ m.first).tanh() @ m.first.T).tanh() @ m.last,
    "frozen between": lambda m, x: m.frozen(m.dropout((x @ m.first).tanh())).tanh() @ m.last,
    "scaled inputs": lambda m, x: m.frozen((x.view(-1, 2, 2).flatten(1) - m.centre).sin()) @ m.last,
    "einsum": lambda m, x: torch.einsum("ni,oi->no", x, m.first).clamp(min=0) @ m.last,
    "by columns": lambda m, x: m.last @ (m.first @ x.T + m.bias[:, None]).tanh(),
    "summed": lambda m, x: (((h := x @ m.first) * h.sigmoid()) * m.last).sum(-1),
    "rescaled": lambda m, x: (((x * m.bias) @ m.first).tanh().relu() / 2 - 1) @ m.last * 3 + 1,
    "squashed": lambda m, x: (x @ m.last[:, None]).sigmoid()[:, 0],
}
OTHERS = {
    "residual": lambda m, x: ((x @ m.first).tanh() + x) @ m.last,
    "gated": lambda m, x: ((h := x @ m.first) * h.tanh()) @ m.last,
    "another activation": lambda m, x: (x @ m.first).sin() @ m.last,
    "weights computed": lambda m, x: x @ m.last.exp(),
    "dropout": lambda m, x: functional.dropout(x, 1e-9) @ m.last,
    "branch": lambda m, x: x @ m.last if m.last.sum() < 99 else 0 * x[:, 0],
    "clamped aside": lambda m, x: ((h := x @ m.first), h[:, 0].clamp_(max=99))[0] @ m.last,
    "sharp softplus": lambda m, x: functional.softplus(x @ m.first, threshold=9) @ m.last,
    "bias by row": lambda m, x: x @ m.last + torch.arange(50),
    "summed over rows": lambda m, x: (x @ m.first).sum(0).sum().expand(50),
    "rows mixed": lambda m, x: (x @ m.first).T.reshape(-1, 4) @ m.last,
}


@pytest.mark.parametrize("forward", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("rows", [None, torch.arange(7) * 7], ids=["all", "some"])
def test_a_chain_is_recognised_however_it_is_written(forward, rows):
    model = Weights().only(forward)
    assert_agrees(model, tb.Gaussian(1.0), X, REAL[:, 0], rows=rows, forward=forward)


@pytest.mark.parametrize("forward", OTHERS.values(), ids=OTHERS)
def test_any_other_model_is_left_to_torch(forward):
    assert fuse(Weights().only(forward), tb.Gaussian(1.0), X, REAL[:, 0], forward=forward) is None


def test_so_are_other_losses_types_and_running_statistics():
    class Clamped(tb.Gaussian):
        def _mean_and_std(self, output):
            return super()._mean_and_std(output.clamp(max=99))

    class Walled(tb.Prior):
        def log_prob(self):
            return super().log_prob() - (self.model[0].weight.abs() - 9).relu().sum()

    model, bare = network(4, 2), tb.Gaussian(1.0)
    bare.std = nn.Parameter(torch.tensor(1.0))
    assert fuse(model, Clamped(1.0), X, REAL) is fuse(model, bare, X, REAL) is None
    assert fuse(model, tb.Gaussian(1.0), X, REAL, Walled(model, {"*": d.Normal(0, 1)})) is None
    assert fuse(model, tb.Gaussian(1.0), X, REAL, None, 10, lambda m, x: m(x - x.mean(0))) is None
    assert fuse(network(4, 2).double(), tb.Gaussian(1.0), X.double(), REAL) is None
    counting = nn.Sequential(nn.BatchNorm1d(4, affine=False), network(4, 2))
    assert fuse(counting, tb.Gaussian(1.0), X, REAL) is None
    assert fuse(counting.eval(), tb.Gaussian(1.0), X, REAL) is not None


def test_a_difference_from_autograd_is_noticed():
    def forward(model, x):
        hidden = x @ model.first
        hidden.register_hook(lambda grad: 2 * grad) if hidden.requires_grad else None
        return hidden @ model.last

    with pytest.warns(UserWarning, match="differs from autograd's"):
        assert fuse(Weights(), tb.Gaussian(1.0), X, REAL[:, 0], forward=forward) is None


def test_inputs_that_saturate_every_unit_and_a_float64_default_are_no_obstacle():
    model = network(4, 20, 2)
    torch.set_default_dtype(torch.float64)
    try:
        assert fuse(model, tb.Gaussian(1.0), 2000 + X, REAL) is not None
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("case", ["gaussian", "bernoulli", "classes"])
def test_a_weight_that_is_not_finite_shows_and_leaves_no_trace(value, case):
    likelihood, outputs, y = LIKELIHOODS[case]
    model = network(4, 5, outputs, activations=[nn.ReLU()])
    workspace = Workspace(fuse(model, likelihood, X, y))
    position = nn.utils.parameters_to_vector(model.parameters()).detach()
    before = workspace.evaluate(position)
    assert not math.isfinite(workspace.evaluate(position.index_fill(0, torch.tensor(0), value))[0])
    torch.testing.assert_close(workspace.evaluate(position), before, rtol=0, atol=0)


@pytest.mark.slow
def test_the_other_width_of_vector(tmp_path):
    """LLVM splits or pads vectors to suit the processor, so AVX-512's layout runs anywhere."""
    code = f"""
import pytest
from torch_bayes.kernels.dense import lanes
source = open(lanes.__file__, encoding="utf-8").read()
exec(source.replace("16 if", "8 if").replace("else 8", "else 16"), vars(lanes))
raise SystemExit(pytest.main(["-q", {__file__!r}, "-k", "any_widths or each_"]))
"""
    assert "passed" in run_python(code, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
