"""Models as people have them, checked along random directions; and the peer, where it is right."""

import copy
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from dense import call
from support import needs_cuda


def from_the_hub(load):
    try:
        return load()
    except Exception as error:  # Each client has its own errors for a missing network.
        pytest.skip(f"the model hub cannot be reached ({type(error).__name__})")


def squared_gradients(model, x, names, directions):
    """Σ over examples and ``directions(logits)`` of each parameter's squared gradient."""
    model = copy.deepcopy(model).eval()
    params = [model.get_parameter(name) for name in names]
    totals = [torch.zeros_like(param) for param in params]
    for logits in call(model, x):
        for direction in directions(logits.detach()):
            grads = torch.autograd.grad(logits, params, direction, retain_graph=True)
            totals = [total + grad.square() for total, grad in zip(totals, grads, strict=True)]
    return totals


def softmax_root(logits):
    probs = logits.softmax(0)
    return probs.sqrt()[:, None] * (torch.eye(len(probs)).to(probs) - probs)


def assert_diagonal_is_exact(model, x, y, subset):
    data = x | {"labels": y} if isinstance(x, dict) else (x, y)
    laplace = tb.Laplace(model, tb.Categorical(), structure="diag", subset=subset).fit(data)
    names = laplace.parameter_names
    diagonals = squared_gradients(model, x, names, softmax_root)
    gammas = {name: float((d / (d + 1)).sum()) for name, d in zip(names, diagonals, strict=True)}
    assert laplace.effective_parameters("tensor") == pytest.approx(gammas, rel=2e-3, abs=1e-9)
    return laplace


def assert_is_moderated(laplace, x):
    prediction, plain = laplace.predict(x), tb.predict(laplace.model, x, tb.Categorical())
    assert (prediction.entropy > plain.entropy).all()
    assert (prediction.mutual_information > 0).all()


def test_resnet18():
    model, x, y = (
        torchvision.models.resnet18(num_classes=3),
        torch.randn(2, 3, 32, 32),
        torch.arange(2),
    )
    everything = assert_diagonal_is_exact(model, x, y, "all")
    assert len(everything.parameter_names) == 62
    assert_is_moderated(everything, x)
    for subset in (
        "last_layer",
        ["conv1", "bn1", "layer1", "layer2.0", "layer4.0.downsample", "fc"],
    ):
        assert_is_moderated(tb.Laplace(model, tb.Categorical(), subset=subset).fit((x, y)), x)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_cuda)]
)
def test_resnet18_with_factors_for_all_weights_and_a_thousand_classes(device):
    model, x = torchvision.models.resnet18().to(device), torch.randn(8, 3, 64, 64)
    laplace = tb.Laplace(model, tb.Categorical(), mc_samples=2).fit((x, torch.arange(8)))
    assert laplace.optimize_hyperparameters(groups="layer", tolerance=1e-2).converged
    laplace.prior_precision = 1e4
    plain = tb.predict(model, x[:1], tb.Categorical())
    assert laplace.predict(x[:1]).entropy > plain.entropy
    assert laplace.predict(x[:2], link="monte_carlo", draws=4).mutual_information.min() > 0


def test_timms_resnet18():
    timm = pytest.importorskip("timm")
    model = from_the_hub(lambda: timm.create_model("resnet18.a1_in1k", pretrained=True))
    x, y = torch.rand(3, 3, 64, 64), torch.arange(3)
    head = tb.Laplace(model, tb.Categorical(), subset="last_layer").fit((x, y))
    assert head.parameter_names == ["fc.weight", "fc.bias"]
    assert_is_moderated(head, x)
    whole = tb.Laplace(model, tb.Categorical(), structure="diag", mc_samples=2, prior_precision=1e5)
    assert whole.fit((x, y)).predict(x, link="monte_carlo", draws=4).mutual_information.min() > 0


@pytest.mark.filterwarnings("ignore:On its own training examples")
@pytest.mark.slow
def test_distilbert():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = from_the_hub(
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(name)
    )
    tokenizer = from_the_hub(lambda: transformers.AutoTokenizer.from_pretrained(name))

    def encode(*texts):
        return tokenizer(list(texts), padding=True, return_tensors="pt")

    texts, y = (
        ["Fine, I suppose.", "It is a film, and it runs for two hours."],
        torch.tensor([1, 0]),
    )
    layers = [
        "*.layer.4.attention.v_lin",
        "*.layer.5.attention.q_lin",
        "pre_classifier",
        "classifier",
    ]
    assert_diagonal_is_exact(
        model, dict(encode(*texts)), y, [*layers, "*.layer.5.output_layer_norm"]
    )
    for subset in ("last_layer", layers):
        padded = tb.Laplace(model, tb.Categorical(), subset=subset).fit(
            {**encode(*texts), "labels": y}
        )
        assert_is_moderated(padded, encode(*texts))
    singly = tb.Laplace(model, tb.Categorical(), subset=layers)
    singly.fit(
        {**encode(text), "labels": label[None]} for text, label in zip(texts, y, strict=True)
    )
    assert singly.effective_parameters() == pytest.approx(padded.effective_parameters(), rel=1e-3)
    assert singly.fingerprint == padded.fingerprint


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="laplace-torch needs TorchScript")
def test_laplace_torch_agrees(structure, subset, task):
    peer = pytest.importorskip("laplace")
    bias = structure != "kron"  # The peer splits a bias from its weight's block.
    model = nn.Sequential(nn.Linear(3, 5, bias), nn.Tanh(), nn.Linear(5, 3, bias)).double()
    x, classes = torch.randn(20, 3).double(), task == "classification"
    y, std = (torch.randint(3, (20,)), 1.0) if classes else (torch.randn_like(x), 0.5)
    theirs = peer.Laplace(
        copy.deepcopy(model), task, subset, structure, prior_precision=2.0, sigma_noise=std
    )
    theirs.fit(DataLoader(TensorDataset(x, y), 20))
    likelihood = tb.Categorical() if classes else tb.Gaussian(std)
    ours = tb.Laplace(model, likelihood, structure=structure, subset=subset, prior_precision=2).fit(
        (x, y)
    )
    assert math.isclose(ours.log_evidence(), theirs.log_marginal_likelihood(), rel_tol=1e-6)
    if classes:
        torch.testing.assert_close(ours.predict(x).probs, theirs(x))
    else:
        torch.testing.assert_close(ours.predict(x, joint=True).covariance, theirs(x, joint=True)[1])
