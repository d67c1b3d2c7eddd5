"""Categorical against F.cross_entropy, and its curvature against dense autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import torch_bayes as tb
from predictors import NETWORKS, shaken
from support import flat

WEIGHT = torch.tensor([0.5, 2.0, 0.0], dtype=torch.float64)


@given(
    positions=st.lists(st.integers(1, 3), max_size=2),
    axis=st.integers(0, 2),
    weight=st.sampled_from([None, WEIGHT]),
    smoothing=st.sampled_from([0.0, 0.2]),
    ignored=st.sampled_from([-100, 1, 255]),
    soft=st.booleans(),
)
def test_the_loss_is_cross_entropy(positions, axis, weight, smoothing, ignored, soft):
    logits, axis = torch.randn(6, 3, *positions, dtype=torch.float64), 1 + min(axis, len(positions))
    labels = torch.randint(3, (6, *positions))
    labels[0], labels[1] = ignored, 0
    target = torch.randn_like(logits).softmax(1) if soft else labels
    options = {"weight": weight, "label_smoothing": smoothing}
    options |= {} if soft else {"ignore_index": ignored}
    likelihood = tb.Categorical(class_dim=axis, **options)
    own = target.movedim(1, axis) if soft else target
    loss = likelihood(logits.movedim(1, axis), own)
    assert_close(loss, functional.cross_entropy(logits, target, **options))
    total = functional.cross_entropy(logits, target, reduction="sum", **options)
    assert_close(loss * likelihood.count_terms(own, logits.ndim).sum(), total)


def dense_evidence(model, total_loss):
    """For a model that is linear in its weights, whose Hessian is the Gauss-Newton matrix."""
    shapes = {name: param.shape for name, param in model.named_parameters()}

    def of(vector):
        parts = zip(shapes.items(), vector.split([s.numel() for s in shapes.values()]), strict=True)
        weights = {name: part.view(shape) for (name, shape), part in parts}
        return total_loss(lambda x: torch.func.functional_call(model, weights, x))

    hessian = torch.autograd.functional.hessian(of, weights := flat(model))
    return -of(weights) - (weights @ weights + (hessian + torch.eye(len(weights))).logdet()) / 2


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.parametrize("pixels", [(), (3, 2)])
def test_laplace_with_weights_smoothing_and_classes_on_axis_one(soft, structure, pixels):
    model = (nn.Conv2d(2, 3, 1) if pixels else nn.Linear(2, 3)).double()
    x, options = torch.randn(7, 2, *pixels).double(), {"weight": WEIGHT, "label_smoothing": 0.1}
    y = torch.randn(7, 3, *pixels).double().softmax(1) if soft else torch.randint(3, (7, *pixels))
    y[0] = y[0] if soft else -100
    laplace = tb.Laplace(model, tb.Categorical(class_dim=1, **options), structure=structure)
    expected = dense_evidence(
        model, lambda run: functional.cross_entropy(run(x), y, reduction="sum", **options)
    )
    assert laplace.fit((x, y)).log_evidence() == pytest.approx(expected.item())


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_a_heads_shortcut_heeds_the_weights(structure):
    """Whole weights are repeated rows. One input makes Kronecker factors exact."""
    model, x, y = nn.Linear(1, 2, bias=False).double(), torch.ones(2, 1).double(), torch.arange(2)
    weighted = tb.Laplace(model, tb.Categorical(weight=[1, 3]), structure=structure).fit((x, y))
    rows = torch.tensor([0, 1, 1, 1])
    repeated = tb.Laplace(model, tb.Categorical(), structure=structure).fit((x[rows], y[rows]))
    assert weighted.log_evidence() == pytest.approx(repeated.log_evidence())


@pytest.mark.parametrize("predictor", NETWORKS)
def test_classes_on_axis_one_are_those_on_the_last_moved(predictor, tmp_path):
    def predict(likelihood, forward, folder):
        torch.manual_seed(1)
        model, x = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 5, 6)
        return predictor(model, likelihood, (x, y), forward, tmp_path / folder)()

    y = torch.randint(3, (4, 5, 6))
    found = predict(tb.Categorical(class_dim=1), None, "found")
    expected = predict(tb.Categorical(), lambda model, x: model(x).movedim(1, -1), "expected")
    assert_close(found.probs, expected.probs.movedim(-1, 1))
    assert_close(found.entropy, expected.entropy)
    assert tb.score(found, y) == pytest.approx(tb.score(expected, y))


def test_an_epistemic_student_has_its_share_among_the_classes():
    model, x = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 5, 6)
    shaken(model, (teacher := tb.Samples(model, tb.Categorical(class_dim=1))).add)
    optimizer = torch.optim.Adam((student := nn.Conv2d(2, 4, 1)).parameters())
    distiller = tb.Distiller.from_posterior(teacher, student, optimizer, epistemic=True)
    prediction, output = distiller.fit(x, steps=1).predict(x), student(x).detach()
    assert_close(prediction.probs, output[:, :3].softmax(1))
    assert_close(prediction.mutual_information, prediction.entropy * output[:, 3].sigmoid())


def test_next_token_is_hugging_faces_loss_and_is_scored_both_ways():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 7, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(7, (3, 6))
    (labels := tokens.clone())[0, 4:] = -100
    batch, likelihood = {"input_ids": tokens, "labels": labels}, tb.NextToken()
    expected = model(**batch)
    assert_close(likelihood(expected.logits, labels), expected.loss)
    scores = tb.score(tb.predict(model, batch, likelihood), labels)
    assert scores["log_likelihood_per_token"] == pytest.approx(-expected.loss.item())
    per_sequence = pytest.approx(-expected.loss.item() * 13 / 3)
    assert scores["log_likelihood_per_sequence"] == scores["log_likelihood"] == per_sequence
    with pytest.warns(UserWarning, match="pass num_data=13"):
        tb.sample(
            model,
            likelihood,
            batch,
            sampler=lambda params: tb.SGLD(params, 1e-3, num_data=18, prior_precision=1.0),
            steps=1,
        )


def test_laplace_shifts_the_labels_too():
    model, tokens = nn.Embedding(4, 4).double(), torch.randint(4, (5, 6))
    laplace = tb.Laplace(model, tb.NextToken(), structure="full").fit((tokens, tokens))
    expected = dense_evidence(
        model,
        lambda run: functional.cross_entropy(
            run(tokens)[:, :-1].mT, tokens[:, 1:], reduction="sum"
        ),
    )
    assert laplace.log_evidence() == pytest.approx(expected.item())


def test_soft_targets_are_scored_by_their_expectation():
    prediction = tb.Categorical().predictive(torch.tensor([[0.9, 0.1]] * 4).log())
    soft = tb.score(prediction, torch.tensor([[0.75, 0.25]] * 4))
    assert soft == pytest.approx(tb.score(prediction, torch.tensor([0, 0, 0, 1])))


def test_num_data_is_the_sum_of_the_labels_weights():
    data, likelihood = (
        (torch.randn(4, 1), torch.tensor([0, 1, 1, 1])),
        tb.Categorical(weight=[1, 3]),
    )
    with pytest.warns(UserWarning, match="weight of its class.*pass num_data=10"):
        tb.sample(
            nn.Linear(1, 2),
            likelihood,
            data,
            sampler=lambda params: tb.SGLD(params, 0.1, num_data=4, prior_precision=1.0),
            steps=1,
        )


def test_settings_are_stored_and_others_refused(tmp_path):
    model, options = nn.Conv2d(1, 3, 1), {"class_dim": 1, "ignore_index": 255, "weight": WEIGHT}
    tb.Samples(model, tb.Categorical(**options), directory=tmp_path).add()
    assert_close(tb.Samples.load(tmp_path, model).likelihood.stored_settings(), options)
    with pytest.raises(ValueError, match="other settings of Categorical"):
        tb.Samples.load(tmp_path, model, tb.Categorical())
