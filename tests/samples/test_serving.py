"""``as_module``, and draws that run together, against each draw loaded into a model of its own."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_bayes as tb

WEIGHTS = [1.0, 3.0, 0.5, 2.0, 1.0]


class Last(nn.Module):
    def forward(self, x):
        return (x[0] if isinstance(x, tuple) else x)[:, -1]


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 2))


def convolutional():
    return nn.Sequential(nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(9, 2))


def attention():
    return nn.Sequential(
        nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), Last(), nn.Linear(4, 2)
    )


def recurrent():
    return nn.Sequential(nn.LSTM(4, 2, batch_first=True), Last())


def drawn(model, likelihood, **options):
    samples = tb.Samples(model, likelihood, **options)
    for weight in WEIGHTS:
        moving = [p for p in model.parameters() if p.requires_grad]
        statistics = [b for b in model.buffers() if b.is_floating_point()]
        for tensor in (*moving, *statistics, *likelihood.buffers()):
            tensor.detach().mul_(1 + torch.rand_like(tensor) / 2)
        samples.add(weight=weight)
    return samples


def one_by_one(samples, x):
    def predictions():
        for index, state in enumerate(samples):
            model, likelihood = copy.deepcopy((samples.model, samples.likelihood))
            model.load_state_dict(state)
            for name, buffer in likelihood.named_buffers(prefix="likelihood"):
                buffer.copy_(samples.snapshot(index)[name])
            yield tb.predict(model, x, likelihood, forward=samples.forward)

    return tb.Prediction.average(predictions(), WEIGHTS)


def assert_serves(served, prediction, **tolerances):
    assert len(served) in (3, 4)
    expected = {name: getattr(prediction, name) for name in served}
    torch.testing.assert_close(served, expected, **tolerances)


@pytest.fixture
def x():
    return torch.randn(6, 3, 4)


@pytest.mark.parametrize("build", [dense, convolutional, attention, recurrent])
@pytest.mark.parametrize("at_once", [None, 1, 2])
def test_each_kind_of_model_in_any_chunks(build, at_once, x):
    samples = drawn(build(), tb.Categorical())
    served = samples.as_module(draws_at_once=at_once).train()(x)
    assert_serves(served, one_by_one(samples, x))
    assert_serves(served, samples.predict(x))
    assert served["mutual_information"].max() > 1e-4


@pytest.mark.parametrize(
    "likelihood",
    [
        tb.Gaussian(0.5),
        tb.HeteroscedasticGaussian(),
        tb.Bernoulli(),
        tb.Poisson(),
        tb.StudentT(scale=0.5),
        tb.FromDistribution(lambda output: torch.distributions.Exponential(output.exp())),
    ],
    ids=lambda likelihood: type(likelihood).__name__,
)
def test_each_likelihood_with_each_draws_own_noise(likelihood, x):
    samples = drawn(dense(), copy.deepcopy(likelihood))
    served = samples.as_module(draws_at_once=3)(x)
    assert_serves(served, one_by_one(samples, x))
    assert_serves(served, samples.predict(x))


def test_heads_are_named(x):
    heads = tb.Heads(kind=(tb.Bernoulli(), 1), size=(tb.Gaussian(1.0), 1))
    samples = drawn(dense(), heads)
    served, prediction = samples.as_module()(x), one_by_one(samples, x)
    torch.testing.assert_close(served["kind.probs"], prediction["kind"].probs)
    torch.testing.assert_close(served["size.variance"], prediction["size"].variance)
    torch.testing.assert_close(served["size.variance"], samples.predict(x)["size"].variance)


def test_few_rows_take_one_call_and_many_or_hooked_ones_a_call_a_draw(x):
    calls = []
    samples = drawn(dense(), tb.Categorical(), forward=lambda m, x: calls.append(0) or m(x))
    samples.predict(x)
    assert len(calls) == 1
    samples.predict(x.repeat(1000, 1, 1))
    assert len(calls) == 1 + 5
    seen = []
    samples.model[1].register_forward_hook(lambda *call: seen.append(call[2]))
    samples.predict(x)
    assert torch.stack(seen).shape == (5, 6, 5)


def test_thirty_draws_of_a_hundred_thousand_weights_run_together():
    calls, model = [], nn.Linear(100, 1000)
    samples = tb.Samples(model, tb.Categorical(), forward=lambda m, x: calls.append(0) or m(x))
    for _ in range(30):
        samples.add()
    samples.predict(torch.ones(1, 100))
    assert len(calls) == 1


def test_a_frozen_base_is_shared_and_runs_once(x):
    (model := dense())[1].requires_grad_(False)
    module, shapes = drawn(model, tb.Categorical()).as_module(), []
    module.network.model[2].register_forward_hook(
        lambda *call: shapes.append(torch.func.debug_unwrap(call[2]).shape)
    )
    module(x), shapes.clear(), module(x)
    assert shapes == [(6, 5)]
    assert module.network.model[1].weight.data_ptr() == model[1].weight.data_ptr()
    assert module.double()(x.double())["probs"].dtype == torch.float64
    assert model[1].weight.dtype == torch.float32


def test_it_stands_alone_and_serves_many_threads(x):
    module = (samples := drawn(convolutional(), tb.Gaussian(1.0))).as_module(draws_at_once=2)
    expected = module(x)
    for param in samples.model.parameters():
        param.detach().zero_()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(module, [x] * 40))
    found.append(pickle.loads(pickle.dumps(module))(x))
    torch.testing.assert_close(found, [expected] * 41, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "likelihood"),
    [(attention, tb.Categorical()), (convolutional, tb.Gaussian(1.0)), (dense, tb.Categorical())],
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_it_exports_for_any_batch_size_and_runs_in_onnx(build, likelihood, x):
    pytest.importorskip("onnxruntime")
    model, y = build(), torch.arange(6) % 2
    laplace = tb.Laplace(model, likelihood, subset="last_layer")
    posterior = laplace.fit((x, y)) if build is dense else drawn(model, copy.deepcopy(likelihood))
    module = posterior.as_module()
    program = torch.export.export(module, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.testing.assert_close(program.module()(x), expected := module(x))
    found = torch.onnx.export(program, verbose=False)(x)
    torch.testing.assert_close(list(found), list(expected.values()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("build", [dense, attention])
def test_it_compiles_as_one_graph(build, x):
    module = drawn(build(), tb.Categorical()).as_module()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), module(x))


def test_what_it_cannot_serve_is_refused(x):
    model = dense()
    with pytest.raises(ValueError, match="global name"):
        (module := drawn(model, tb.Categorical(), forward=lambda _, x: model(x)).as_module())(x)
    with pytest.raises(ValueError, match="global name"):
        torch.export.export(module, (x,))

    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.detach().add_(self.bias[0])
            return super().train(mode)

    samples = drawn(Merging(2, 2), tb.Categorical())
    before = samples.model.weight.clone()
    with pytest.raises(ValueError, match="merge"):
        samples.as_module()
    assert samples.model.weight.equal(before)


@pytest.mark.parametrize("structure", ["full", "kron", "diag", "gram", "unitwise"])
def test_a_last_layers_module_has_the_exact_variance(structure, x):
    options = {"subset": "last_layer", "structure": structure}
    laplace = tb.Laplace(dense(), tb.Gaussian(0.5), **options).fit((x, torch.randn(6, 2)))
    laplace.adjustment = tb.Adjustment(variance=2.0, noise=3.0)
    assert_serves(laplace.as_module()(2 * x), laplace.predict(2 * x))


def test_a_last_layers_classes_agree_to_monte_carlo_error(x):
    options = {"subset": "last_layer", "link": "monte_carlo", "draws": 20_000}
    laplace = tb.Laplace(dense(), tb.Categorical(), **options).fit((x, torch.arange(6) % 2))
    laplace.adjustment = tb.Adjustment(logits=4.0, variance=3.0)
    # A probability's sd over the draws is below 0.5, so four standard errors are below 0.03.
    served, prediction = laplace.as_module(draws=8000)(x), laplace.predict(x)
    for name in ("probs", "mutual_information"):
        torch.testing.assert_close(served[name], getattr(prediction, name), rtol=0, atol=0.03)
    with pytest.raises(ValueError, match="last_layer"):
        tb.Laplace(dense(), tb.Categorical()).fit((x, torch.arange(6) % 2)).as_module()


class Awkward(nn.Module):
    """Each quirk is one that draws must not run together under."""

    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.cell, self.head, self.kept = quirk, nn.GRUCell(4, 4), nn.Linear(4, 2), None
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=quirk == "nested")
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=quirk == "nested")

    def forward(self, x):
        padding = torch.tensor([True, False, False]).expand(len(x), 3)
        if self.quirk == "left padding":
            causal = torch.ones(3, 3, dtype=torch.bool).triu(1)
            return self.head(self.encoder(x.transpose(0, 1), causal, padding)[-1])
        if self.quirk == "nested":
            return self.head(self.encoder(x, src_key_padding_mask=padding.flip(1)).mean(1))
        self.kept = self.head.weight.new_ones(4) if self.kept is None else self.kept
        return self.head(self.cell(x[:, 0] * self.kept))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("quirk", ["left padding", "nested", "a cache and a cell"])
def test_awkward_models_run_in_turn(quirk, x):
    samples = drawn(Awkward(quirk), tb.Categorical())
    torch.testing.assert_close(samples.predict(x).probs, one_by_one(samples, x).probs)
    if quirk != "nested":
        assert_serves(samples.as_module()(x), samples.predict(x))


def test_large_activations_from_small_inputs_run_in_turn():
    def forward(model, rows):
        shapes.append(torch.func.debug_unwrap(output := model(nodes)).shape)
        return output[rows]

    nodes, shapes = torch.zeros(2_000_000, 1), []
    drawn(nn.Linear(1, 2), tb.Categorical(), forward=forward).predict(torch.arange(2))
    assert shapes == [(2_000_000, 2)] * 5


def test_a_last_layer_may_be_reshaped(x):
    options = {"subset": "last_layer", "forward": lambda model, x: model(x).view(len(x), 3, -1)}
    laplace = tb.Laplace(nn.Linear(4, 2), tb.Gaussian(1.0), **options).fit(
        (x, torch.randn(6, 3, 2))
    )
    assert_serves(laplace.as_module()(x), laplace.predict(x))
