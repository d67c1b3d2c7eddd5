"""What the reader cannot prove that it understands, it refuses by name."""

import types

import pytest
import torch
from torch import nn
from torch.distributions import (
    AffineTransform,
    MultivariateNormal,
    Normal,
    StudentT,
    TransformedDistribution,
)
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import torch_bayes as tb
from support import assert_same_bits, flat
from torch_bayes.infinite import operations
from wide import Net, applying, doubles, limit, stack


def block(function):
    return stack(Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4)))


def changed(change):
    change(model := stack(nn.ReLU(), nn.ReLU(), inputs=2))
    return model


def images(*layers, features):
    first = (nn.Unflatten(1, (1, 2)), nn.Conv1d(1, 4, 1))
    return nn.Sequential(*first, *layers, nn.Flatten(), nn.Linear(features, 1))


def aliased(net, h):
    skip = h
    h += net.a(h)
    return net.b(skip) + h


class Doubled(nn.Conv1d):
    def _conv_forward(self, *arguments):
        return 2 * super()._conv_forward(*arguments)


class Wave(nn.Module):
    def forward(self, z):
        return torch.where(z > 0, z, 0.3 * z)


class AlwaysDropping(nn.Sequential):
    def train(self, mode=True):
        super().train(True)


class InPlace(nn.Module):
    def forward(self, z):
        return z.relu_()


def zeroed(model):
    nn.init.zeros_(model[-1].weight)
    return model


@pytest.fixture(autouse=True)
def _own_rules():
    yield
    operations.REGISTERED.clear()


REFUSED = {
    r"layer '1' \(LayerNorm\) has no kernel rule": stack(nn.LayerNorm(4)),
    r"layer '1' \(BatchNorm1d\) has no": stack(nn.BatchNorm1d(4)),
    r"\(PReLU\) has no": stack(nn.PReLU()),
    r"\(FractionalTanh\).*FractionalStep": stack(tb.FractionalTanh(4, 1.5)),
    r"\(MaxPool1d\) has no": images(nn.MaxPool1d(2), features=4),
    r"\(AvgPool1d\) has no": images(nn.AvgPool1d(2), features=4),
    r"\(Conv1d\) has groups": images(nn.Conv1d(4, 4, 1, groups=2), features=8),
    r"weight, as used directly in layer '2' \(Doubled\)": images(Doubled(4, 4, 1), features=8),
    r"\(Linear\) needs inputs with 2 axes": images(nn.Linear(2, 2), features=8),
    r"many positions": images(features=8)[:-1],
    r"softmax in layer '1' \(Net\)": stack(applying(lambda z: z.softmax(1))),
    r"mean in layer '1'": stack(applying(lambda z: z - z.mean(0))),
    r"a loose tensor": stack(applying(lambda z: z + torch.randn(4))),
    r"stays random": stack(applying(functional.dropout)),
    r"\(Dropout\) stays random": stack(AlwaysDropping(nn.Dropout())),
    r"\(RReLU\) stays random": stack(AlwaysDropping(nn.RReLU())),
    r"what its trace shows": zeroed(
        stack(applying(lambda z: z.relu() if torch.is_tensor(z) else z))
    ),
    r"a tensor's size": stack(applying(lambda z: z / z.size(1))),
    r"mixes examples": stack(applying(lambda z: z.view(4, -1).view(-1, 4))),
    r"into positions": stack(applying(lambda z: z.view(-1, 2, 2).flatten(1))),
    r"cannot follow .* layer '1' \(Net\)": stack(applying(lambda z: z if z.sum() > 0 else -z)),
    r"x.size\(0\) in place of len": stack(applying(lambda z: z.view(len(z), -1))),
    r"uses 1.a.weight a second time": block(lambda n, h: n.a(n.a(h).relu())),
    r"uses 2.weight a second time": changed(lambda m: setattr(m[4], "weight", m[2].weight)),
    r"mul in layer '1'.*neither": block(lambda n, h: n.a(h) * n.b(h)),
    r"add in layer '1'.*neither": block(lambda n, h: (h + n.a(h)) + h),
    r"relu in layer '1'.*neither": block(lambda n, h: (h.relu() + n.a(h)).relu()),
    r"iadd in .* works in place": block(aliased),
    r"relu in .* works in place": block(lambda n, h: n.a(functional.relu(h, inplace=True)) + h),
    r"relu_ in .* works in place": block(lambda n, h: n.a(h.flatten(1).relu_()) + h),
    r"joins the input": Net(lambda n, x: x + n.a(x), a=nn.Linear(2, 2)),
    r"different shapes": stack(Net(lambda n, h: h + n.a(h), a=nn.Linear(4, 1))),
    r"both outputs and hidden": block(lambda n, h: h + n.a(h.relu()))[:-1],
    r"\(Sigmoid\) gives outputs that are not": nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()),
    r"must return one tensor": Net(lambda n, x: (n.a(x), x), a=nn.Linear(2, 2)),
    r"hook on layer '1'": changed(lambda m: m[1].register_forward_hook(lambda *a: 2 * a[2])),
    r"hook on layer '2'": changed(lambda m: prune.random_unstructured(m[2], "weight", 0.5)),
    r"\(ParametrizedLinear\)": changed(lambda m: parametrizations.weight_norm(m[2])),
    r"layer '3' \(ReLU\) has no": changed(lambda m: setattr(m[3], "forward", torch.tanh)),
    r"0.weight is frozen": changed(lambda m: m[0].requires_grad_(False)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_models_are_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        limit(REFUSED[message]).kernel(torch.randn(5, 2))


def test_a_hook_on_every_module_is_refused():
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(ValueError, match="hook on every module"),
    ):
        limit(stack(nn.ReLU()))


@pytest.mark.parametrize(
    ("name", "distribution", "message"),
    [
        ("2.weight", StudentT(2.0), "infinite variance.*does not apply"),
        ("2.weight", tb.Stable(1.5), "infinite variance"),
        ("2.weight", Normal(0.01, 1), "non-zero mean.*does not apply"),
        ("0.bias", Normal(-1, 1), "non-zero mean"),
        ("0.weight", StudentT(5.0), "not Gaussian.*weights on the inputs"),
        ("2.bias", StudentT(5.0), "not Gaussian.*biases"),
        ("0.weight", MultivariateNormal(torch.zeros(2), torch.eye(2)), "ties weights"),
        ("0.weight", Normal(0, torch.arange(1.0, 5).view(4, 1)), "different scales"),
        ("2.weight", Normal(0, torch.arange(1.0, 5)), "different scales"),
        ("2.weight", TransformedDistribution(Normal(0, 1), AffineTransform(0, 2)), "not state"),
    ],
)
def test_priors_without_this_limit_are_refused(name, distribution, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        tb.InfiniteNetwork(tb.Prior(stack(nn.ReLU()), {name: distribution, "*": Normal(0, 1)}))


def test_a_hand_written_model_is_read_and_left_as_it_was():
    def forward(net, x):
        x = (x.view(x.size(0), -1) - net.centre) / (net.spread + 1)
        h = net.a(x)
        h += net.b(functional.dropout(functional.relu(h), 0.5, net.training))
        return net.c(h.relu_()).view(-1)

    model = Net(forward, a=nn.Linear(6, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 1))
    model.register_buffer("centre", torch.randn(6))
    model.register_buffer("spread", torch.tensor(1.0))
    branch = Net(lambda n, h: (h + n.a(h.relu())).relu(), a=nn.Linear(4, 4))
    x, before, state = doubles(5, 2, 3), flat(model), torch.get_rng_state()
    original, found = x.clone(), limit(model).kernel(x)
    assert_same_bits((flat(model), torch.get_rng_state(), x), (before, state, original))
    assert model.training
    expected = limit(stack(branch, inputs=6)).kernel((x.flatten(1) - model.centre) / 2)
    torch.testing.assert_close(found, expected)


def test_a_bare_layer_and_a_forward_argument():
    x, prior = doubles(4, 3), tb.Prior(nn.Linear(3, 2), {"*": Normal(0, 2)})
    torch.testing.assert_close(tb.InfiniteNetwork(prior).kernel(x), 4 * (x @ x.T + 1))
    halved = tb.InfiniteNetwork(prior, forward=lambda model, x: model(x) / 2)
    torch.testing.assert_close(halved.kernel(x), x @ x.T + 1)


@pytest.mark.parametrize("output", [dict, types.SimpleNamespace])
def test_mappings_go_in_by_keyword_and_logits_come_out(output):
    x, y, inner = doubles(4, 2), doubles(4), stack(nn.ReLU())
    gp = limit(Net(lambda n, x: output(logits=n.inner(x)), inner=inner))
    found = gp.fit({"x": x, "labels": y}, tb.Gaussian(1.0)).predict({"x": -x})
    assert_same_bits(found.mean, limit(inner).fit((x, y), tb.Gaussian(1.0)).predict(-x).mean)


def test_a_registered_layer_may_not_overwrite_a_tensor_that_is_used_again():
    tb.InfiniteNetwork.register(InPlace)
    x = doubles(4, 2)
    torch.testing.assert_close(limit(stack(InPlace())).kernel(x), limit(stack(nn.ReLU())).kernel(x))
    reusing = Net(lambda n, h: n.a(n.unit(h)) + h, unit=InPlace(), a=nn.Linear(4, 4))
    with pytest.raises(ValueError, match="works in place"):
        limit(stack(reusing)).kernel(x)


def test_a_registered_layer_gets_quadrature_or_its_own_checked_rule():
    x, model = doubles(4, 2), stack(Wave())
    with pytest.raises(ValueError, match=r"gt in layer '1' \(Wave\).*register"):
        limit(model)
    tb.InfiniteNetwork.register(Wave)
    torch.testing.assert_close(limit(model).kernel(x), limit(stack(nn.LeakyReLU(0.3))).kernel(x))
    tb.InfiniteNetwork.register(Wave, lambda layer, k, q1, q2: k / 2)
    with pytest.raises(ValueError, match=r"rule registered for layer '1' \(Wave\) is .* away"):
        limit(model)

    tb.InfiniteNetwork.register(Net, lambda layer, k, q1, q2: 1.0001 * (q1 * q2 + 2 * k**2))
    k = x @ x.T
    expected = 1.0001 * (k.diagonal().outer(k.diagonal()) + 2 * k**2) / 4
    found = limit(stack(applying(torch.square), bias=False)).kernel(x)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)  # The rule, not quadrature.


def test_a_normalisation_can_be_registered_but_not_as_an_activation():
    model = stack(nn.Sequential(nn.LayerNorm(4, elementwise_affine=False), nn.ReLU()), bias=False)
    tb.InfiniteNetwork.register(nn.LayerNorm)
    with pytest.raises(ValueError, match="does not act on each number alone"):
        limit(model)
    tb.InfiniteNetwork.register(nn.LayerNorm, lambda _, k, p, q: k / (p * q).sqrt(), gaussian=True)
    x = doubles(4, 2)
    expected = limit(stack(nn.ReLU(), bias=False)).kernel(2**0.5 * functional.normalize(x))
    torch.testing.assert_close(limit(model).kernel(x), expected)
    with pytest.raises(ValueError, match="has trainable parameters"):
        limit(stack(nn.LayerNorm(4)))
