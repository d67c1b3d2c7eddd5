"""The distiller's bookkeeping: who steps when, resuming, and mistakes."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_same_bits, fixed_data, flat, mlp, sgld, through_torch_save, train

X, Y = fixed_data()


def build(start=0, teacher=None, student=None, **options):
    teacher = teacher or nn.Sequential(nn.Dropout(0.2), mlp(seed=start))
    student = student or nn.Sequential(nn.Dropout(0.2), mlp(seed=start + 1), nn.BatchNorm1d(2))
    sampler = tb.SGHMC(teacher.parameters(), 0.01, num_data=20, prior_precision=1.0, seed=start)
    optimizer = torch.optim.Adam(student.parameters(), 0.01)
    defaults = {
        "likelihood": tb.Categorical(),
        "student_inputs": lambda x: x + torch.randn_like(x),
        "burn_in": 3,
        "every": 2,
        "sampler_scheduler": tb.PolynomialDecay(sampler),
        "student_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9),
        "seed": start,
    }
    return tb.Distiller(teacher, sampler, student, optimizer, **defaults | options)


def build_from_posterior(start=0):
    model = mlp()
    sampler, samples = sgld(model), tb.Samples(model, tb.Categorical())
    with samples.collect(sampler):
        train(model, sampler, 12)
    student = mlp(seed=start + 1)
    optimizer = torch.optim.Adam(student.parameters())
    return tb.Distiller.from_posterior(
        samples, student, optimizer, student_inputs=tb.MixedPairs(0.1), seed=start
    )


def test_the_teacher_follows_its_own_chain_and_the_student_steps_when_due():
    teacher, twin, student = mlp(), mlp(), mlp(seed=1)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    distiller = tb.Distiller(
        teacher, sgld(teacher), student, optimizer, likelihood=tb.Categorical(), burn_in=3, every=2
    )
    losses = [distiller.step(X, Y) for _ in range(8)]
    train(twin, sgld(twin), 8)
    assert_close(flat(teacher), flat(twin))
    assert [step for step, each in enumerate(losses, 1) if "student_loss" in each] == [5, 7]
    assert distiller.history["teacher_loss"] == [each["teacher_loss"] for each in losses]
    assert losses[0]["teacher_loss"] == pytest.approx(
        nn.functional.cross_entropy(mlp()(X), Y).item()
    )


def test_the_teacher_samples_in_its_own_mode_and_teaches_in_eval_mode():
    teacher, seen = mlp(), []
    distiller = build(teacher=teacher, burn_in=0, every=1)
    distiller.step(X, Y)
    teacher.register_forward_hook(
        lambda module, *_: seen.append((module.training, torch.is_grad_enabled()))
    )
    distiller.step(X, Y)
    assert seen == [(True, True), (False, False)]
    assert teacher.training


@pytest.mark.parametrize("make", [build, build_from_posterior])
@pytest.mark.parametrize("first_steps", [2, 8, 9])
@pytest.mark.parametrize(
    ("data", "batch_size"),
    [
        ((X, Y), None),
        ((X, Y), 5),
        (list(zip(X.split(6), Y.split(6), strict=True)), None),
        (DataLoader(TensorDataset(X, Y), 6, shuffle=True), None),
    ],
)
def test_resuming_gives_the_same_bits(make, first_steps, data, batch_size):
    unbroken = make().fit(data, steps=20, batch_size=batch_size)
    first = make().fit(data, steps=first_steps, batch_size=batch_size)
    state = through_torch_save(first.state_dict())
    torch.manual_seed(123)
    (resumed := make(7)).load_state_dict(state)
    resumed.fit(data, steps=20 - first_steps, batch_size=batch_size)
    assert_same_bits(resumed.student.state_dict(), unbroken.student.state_dict())
    assert resumed.history == unbroken.history


def test_each_epoch_is_a_new_shuffle_and_the_global_generator_is_left_alone():
    seen = []
    distiller = build(burn_in=0, every=1, student_inputs=lambda x: seen.append(x[:, 0]) or x)
    before = torch.get_rng_state()
    distiller.fit((X, Y), steps=8, batch_size=5)
    assert torch.equal(torch.get_rng_state(), before)
    epochs = torch.cat(seen).view(2, 20)
    assert_same_bits(epochs.sort().values, X[:, 0].sort().values.expand(2, 20))
    assert not torch.equal(*epochs)


def test_mappings_progress_and_callback(capsys):
    steps = []
    distiller = build(student_inputs=None, forward=lambda model, x: model(x["features"]))
    distiller.fit(
        {"features": X, "labels": Y},
        steps=6,
        progress=True,
        callback=lambda d: steps.append(d.steps_taken),
    )
    assert steps == [1, 2, 3, 4, 5, 6]
    assert "6/6" in capsys.readouterr().err
    assert distiller.predict({"features": X}).probs.shape == (20, 2)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"student": mlp(outputs=3)}, (X, Y), "as many outputs as the teacher"),
        ({"likelihood": tb.Gaussian(1)}, (X, X[:, :2]), "D means and then D log variances"),
        ({"student_inputs": tb.UniformBox([0, 0], 1)}, (X, Y), "The box has shape"),
        ({}, X, "needs targets"),
        ({}, [X, Y], "counts as two batches"),
        ({}, iter([]), "ran out"),
    ],
)
def test_mistakes_show_before_the_burn_in(options, data, message):
    distiller = build(burn_in=1000, **options)
    with pytest.raises(ValueError, match=message):
        distiller.fit(data, steps=1)
    assert distiller.steps_taken == 0


def test_mixed_up_networks_are_refused():
    teacher, student = mlp(), mlp()
    for trained, message in [
        (teacher, "parameters of the teacher"),
        (mlp(), "none of the student's"),
    ]:
        optimizer = torch.optim.SGD(trained.parameters())
        with pytest.raises(ValueError, match=message):
            tb.Distiller(teacher, sgld(teacher), student, optimizer, likelihood=tb.Categorical())
    with pytest.raises(ValueError, match="has a likelihood"):
        tb.Distiller.from_posterior(
            tb.Samples(teacher), student, torch.optim.SGD(student.parameters())
        )
    with pytest.raises(TypeError, match="must be an instance"):
        build(student_inputs=tb.MixedPairs)
    with pytest.warns(UserWarning, match="not taken a step"):
        build().predict(X)


def test_a_refused_state_changes_nothing():
    distiller = build().fit((X, Y), steps=6)
    with pytest.raises(RuntimeError, match="state_dict"):
        distiller.load_state_dict(build(3, student=mlp()).state_dict())
    with pytest.raises(ValueError, match="student_scheduler"):
        distiller.load_state_dict(build(student_scheduler=None).state_dict())
    assert distiller.fit((X, Y), steps=6).history == build().fit((X, Y), steps=12).history


@pytest.mark.filterwarnings("ignore:The chain has diverged")
def test_divergence_is_blamed_on_the_right_network_and_never_learnt_from():
    distiller = build(burn_in=0, every=1).fit((X, Y), steps=2)
    before = flat(distiller.student)
    with pytest.raises(tb.DivergenceError, match=r"chain has diverged.*step 3"):
        distiller.step(X * math.nan, Y)
    assert_same_bits(flat(distiller.student), before)

    distiller = build()
    distiller.student[2].bias.data[0] = math.nan
    with pytest.raises(tb.DivergenceError, match="student's loss is nan at step 5"):
        distiller.fit((X, Y), steps=5)


def test_a_student_predicts_the_variance_that_it_was_trained_to_whatever_its_teachers_noise():
    class Doubled(tb.HeteroscedasticGaussian):
        def predictive(self, output):
            return super().predictive(output + torch.tensor([0, math.log(2)]))

    teacher, student, x = nn.Linear(1, 2), nn.Linear(1, 2), torch.zeros(4, 1)
    (samples := tb.Samples(teacher, Doubled())).add()
    optimizer = torch.optim.SGD(student.parameters(), 0.3)
    distiller = tb.Distiller.from_posterior(samples, student, optimizer).fit(x, steps=150)
    assert_close(distiller.predict(x).variance, 2 * teacher.bias[1].exp().expand(4, 1))


def test_teachers_that_would_run_a_wrong_chain_are_refused():
    def distiller(kind):
        teacher, student = mlp(), mlp()
        sampler = kind(teacher.parameters(), 0.1, num_data=20, prior_precision=1.0)
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        return tb.Distiller(teacher, sampler, student, optimizer, likelihood=tb.Categorical())

    for kind in (tb.SGFS, tb.SubsampledMetropolis):
        with pytest.raises(TypeError, match="from_posterior"):
            distiller(kind)
    for data, batch_size in [((X, Y), 10), (DataLoader(TensorDataset(X, Y), 10), None)]:
        with pytest.raises(ValueError, match="MALA needs all the data"):
            distiller(tb.MALA).fit(data, steps=1, batch_size=batch_size)
    assert distiller(tb.MALA).fit((X, Y), steps=2).steps_taken == 2
