"""Laplace among the user's other things: models, data, modes, gradients, files and students."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import backpack
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from architectures import CASES, Net
from dense import LIKELIHOODS, STRUCTURES, Dense, assert_matches_dense, targets_for
from support import assert_same_bits, needs_cuda, run_python
from torch_bayes.laplace import curvature, gaussian

every_structure = pytest.mark.parametrize("structure", STRUCTURES)
GAUSSIAN = tb.Gaussian(0.5)


def problem(case="batch norm", likelihood=GAUSSIAN):
    model, x = CASES[case].model(), CASES[case].inputs(9)
    return model, x, targets_for(likelihood, copy.deepcopy(model)(x))


def test_the_users_model_and_global_state_are_untouched():
    model, x, y = problem()
    model[0].eval()
    model[3].bias.requires_grad_(False)

    def everything():
        modules = [(m.training, sorted(vars(m)), repr(vars(m))) for m in model.modules()]
        params = [(p.requires_grad, p.grad, vars(p)) for p in model.parameters()]
        hooks = len(backpack.context.CTX.hook_handles), backpack.context.CTX.get_active_exts()
        return modules, params, hooks, torch.get_rng_state().tolist(), x.tolist()

    before = copy.deepcopy(everything())
    first, second = (tb.Laplace(model, GAUSSIAN).fit((x, y)) for _ in range(2))
    first.optimize_hyperparameters()
    first.predict(x, joint=True)
    second.predict(x.clone().requires_grad_(), differentiable=True).variance.sum().backward()
    first.sample(2, seed=0)
    assert everything() == before
    assert second.prior_precision == 1.0
    assert second.likelihood.std == GAUSSIAN.std == 0.5


def test_backpack_loads_at_the_first_fit():
    code = "import sys, torch_bayes; print('backpack' in sys.modules)"
    assert run_python(code).strip() == "False"


def test_no_activations_outlive_a_pass(monkeypatch):
    twins, extend = [], curvature.extend
    monkeypatch.setattr(
        curvature, "extend", lambda twin: twins.append(weakref.ref(twin)) or extend(twin)
    )
    model, x, y = problem()
    laplace = tb.Laplace(model, GAUSSIAN).fit((x, y))
    laplace.predict(x)
    gc.collect()
    assert twins
    assert all(twin() is None for twin in twins)


@every_structure
def test_any_batching_gives_the_same_fit(structure):
    model, x, y = problem()
    whole = tb.Laplace(model, GAUSSIAN, structure=structure).fit((x, y))
    loader = DataLoader(TensorDataset(x, y), 4, shuffle=True)
    for data in (loader, iter(loader), [(x[:0], y[:0]), *zip(x.split(1), y.split(1), strict=True)]):
        other = tb.Laplace(model, GAUSSIAN, structure=structure).fit(data)
        assert other.log_evidence() == pytest.approx(whole.log_evidence(), rel=1e-11)
        assert other.fingerprint == whole.fingerprint
    in_order = DataLoader(TensorDataset(x, y), 4)
    for part in ("variance", "covariance"):
        found, expected = (getattr(whole.predict(each, joint=True), part) for each in (in_order, x))
        torch.testing.assert_close(found, expected)


def test_mappings_output_objects_forward_and_squeeze():
    class Keyed(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, features, scale):
            return SimpleNamespace(logits=self.inner(features * scale).squeeze())

    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
    x, y, ones = torch.randn(5, 3), torch.randn(5), torch.ones(5, 1)
    plain, batch = (
        tb.Laplace(model, GAUSSIAN).fit((x, y)),
        {"features": x, "scale": ones, "labels": y},
    )
    keyed = tb.Laplace(Keyed(model), GAUSSIAN).fit(batch, batch_size=2)
    paired = tb.Laplace(Keyed(model), GAUSSIAN, forward=lambda m, x: m(*x)).fit(((x, ones), y))
    for prediction in (keyed.predict(batch, batch_size=2), paired.predict(((x, ones), None))):
        torch.testing.assert_close(prediction.variance, plain.predict(x).variance)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), backpack.disable]
)
def test_the_callers_mode_does_not_matter(mode):
    model, x, y = (each.float() for each in problem())
    expected = tb.Laplace(model, GAUSSIAN).fit((x, y)).predict(x).variance
    with mode():
        laplace = tb.Laplace(model, GAUSSIAN).fit((x.clone(), y.clone()))
        assert_same_bits(laplace.predict(x.clone()).variance, expected)
    laplace.predict(x.requires_grad_(), differentiable=True).variance.sum().backward()
    assert x.grad.any()


@pytest.mark.filterwarnings("ignore:Kronecker", "ignore:Full backward")
@pytest.mark.parametrize("kind", ["compiled", "extended", "pruned"])
def test_models_that_other_tools_have_handled(kind):
    model, x, y = problem("tanh")
    dense = Dense(model, GAUSSIAN, x, y)
    if kind == "pruned":
        prune.identity(model[0], "weight")
    wrap = {"compiled": torch.compile, "extended": backpack.extend}
    model = wrap.get(kind, lambda model: model)(model)
    if kind == "extended":
        model(x)
    laplace = tb.Laplace(model, GAUSSIAN, structure="full").fit((x, y))
    assert laplace.log_evidence() == pytest.approx(dense.log_evidence(dense.curvature, 1.0))


@every_structure
@pytest.mark.filterwarnings("ignore:Kronecker")
@pytest.mark.parametrize(
    "case", ["linear", "conv, norms", "layer and rms norm", "tied", "transformer"]
)
def test_gradients_pass_to_the_inputs(structure, case):
    def check(likelihood, quantities, **options):
        model, x, y = problem(case, likelihood)
        laplace = tb.Laplace(model, likelihood, structure=structure).fit((x, y))
        assert not quantities(laplace.predict(x[:2].requires_grad_(), **options), y).requires_grad
        assert torch.autograd.gradcheck(
            lambda x: quantities(laplace.predict(x, differentiable=True, **options), y),
            x[:2].clone().requires_grad_(),
            fast_mode=True,
        )

    check(GAUSSIAN, lambda p, y: p.interval()[0].sum(1) + p.log_prob(y[:2]))
    check(GAUSSIAN, lambda p, y: p.covariance, joint=True)
    check(tb.Categorical(), lambda p, y: p.entropy + p.mutual_information, draws=8)


def test_many_outputs_keep_exact_variances_and_say_what_they_lack(monkeypatch):
    for likelihood in (GAUSSIAN, tb.Categorical()):
        model, x, y = problem("mixed sequence", likelihood)
        for subset in ("all", "last_layer"):
            laplace = tb.Laplace(model, likelihood, subset=subset).fit((x, y))
            few = laplace.predict(x)
            with monkeypatch.context() as patch:
                patch.setattr(gaussian, "MOST_JOINT_OUTPUTS", 3)
                many = laplace.predict(x)
            if likelihood is GAUSSIAN:
                torch.testing.assert_close(many.variance, few.variance)
                with pytest.raises(AttributeError, match="joint=True"):
                    many.log_prob(y)
                continue
            torch.testing.assert_close(many.probs, few.probs)
            assert hasattr(many, "mutual_information") == (subset == "last_layer")


def test_threads_can_share_it():
    model, x, y = problem()
    laplace = tb.Laplace(model, GAUSSIAN).fit((x, y))
    with ThreadPoolExecutor(4) as pool:
        variances = torch.cat([p.variance for p in pool.map(laplace.predict, x.split(1))])
    torch.testing.assert_close(variances, laplace.predict(x).variance)


def test_a_long_fit_shows_progress(capsys):
    model, x, y = problem()
    tb.Laplace(model, GAUSSIAN).fit(DataLoader(TensorDataset(x, y), 4), progress=True)
    assert "9/9" in capsys.readouterr().err


@every_structure
@pytest.mark.parametrize("likelihood", LIKELIHOODS.values(), ids=LIKELIHOODS)
def test_a_saved_or_copied_approximation_is_whole(structure, likelihood, tmp_path):
    model, x, y = problem("conv, norms", likelihood)
    laplace = tb.Laplace(model, likelihood, structure=structure).fit((x, y))
    laplace.optimize_hyperparameters(relevance="6", tolerance=0.1)
    laplace.save(tmp_path / "laplace.safetensors")
    frozen = copy.deepcopy(model).requires_grad_(False)
    part = "probs" if hasattr(laplace.predict(x), "probs") else "variance"
    for other in (
        tb.Laplace.load(tmp_path / "laplace.safetensors", frozen),
        copy.deepcopy(laplace),
        pickle.loads(pickle.dumps(laplace)),
    ):
        torch.testing.assert_close(
            getattr(other.predict(x), part), getattr(laplace.predict(x), part)
        )
        assert other.tuning == laplace.tuning
        one, two = tb.compare_models({"saved": laplace, "loaded": other})
        assert one[1:] == pytest.approx(two[1:])
        assert other.optimize_hyperparameters(tolerance=0.1).converged


def test_a_file_refuses_other_models_and_damage(tmp_path):
    model, x, y = problem()
    tb.Laplace(model, GAUSSIAN, subset="last_layer").fit((x, y)).save(path := tmp_path / "file")
    assert tb.Laplace.load(path, model).prior_precision == 1.0
    with pytest.raises(ValueError, match=r"another model: 1\.weight is .* there, and missing"):
        tb.Laplace.load(path, CASES["tanh"].model())
    with pytest.raises(ValueError, match=r"another model: .*float64 .*float32"):
        tb.Laplace.load(path, copy.deepcopy(model).float())
    with pytest.raises(ValueError, match="layer '2' is Tanh there, and ReLU"):
        tb.Laplace.load(path, nn.Sequential(*model[:2], nn.ReLU(), model[3]))
    with pytest.raises(ValueError, match="but a laplace file"):
        tb.Samples.load(path, model)
    model[1].running_mean += 1
    with pytest.raises(ValueError, match=r"other weights \(1.running_mean"):
        tb.Laplace.load(path, model)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        tb.Laplace.load(path, model)


def test_forward_is_never_lost(tmp_path):
    def scaled(model, x):
        return model(x / 255)

    model, x, y = problem()
    laplace = tb.Laplace(model, GAUSSIAN, forward=scaled, prior_precision=1e12).fit((x, y))
    torch.testing.assert_close(
        laplace.sample(2).predict(x).mean, laplace.predict(x).mean, rtol=0, atol=1e-4
    )
    laplace.save(tmp_path / "file")
    with pytest.raises(ValueError, match="fitted with forward="):
        tb.Laplace.load(tmp_path / "file", model)
    loaded = tb.Laplace.load(tmp_path / "file", model, forward=scaled)
    assert_same_bits(loaded.predict(x).mean, laplace.predict(x).mean)


def test_a_student_learns_the_linearised_predictive():
    x = torch.linspace(-1, 1, 10).unsqueeze(1)
    laplace = tb.Laplace(nn.Linear(1, 1), GAUSSIAN).fit((x, x))
    student = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 2))
    optimizer = torch.optim.Adam(student.parameters(), 0.03)
    distiller = tb.Distiller.from_posterior(
        laplace,
        student,
        optimizer,
        student_inputs=tb.UniformBox(-5, 5),
        student_scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500),
    ).fit(x.repeat(5, 1), steps=500)
    taught, learnt = laplace.predict(4 * x), distiller.predict(4 * x)
    assert taught.variance.max() > 3 * taught.variance.min()
    torch.testing.assert_close(learnt.variance, taught.variance, rtol=0.1, atol=0)
    torch.testing.assert_close(learnt.mean, taught.mean, rtol=0, atol=0.05)


def test_the_last_layer_is_the_last_to_run():
    model = Net(lambda m, x: m.head(m.body(x)), head=nn.Linear(3, 4), body=nn.Linear(3, 3))
    model.scale = nn.Parameter(torch.ones(()))
    laplace = tb.Laplace(model, GAUSSIAN, subset="last_layer").fit(
        (torch.randn(3, 3), torch.ones(3, 4))
    )
    assert laplace.parameter_names == ["head.weight", "head.bias"]
    model.scale.requires_grad_(False)
    whole = tb.Laplace(model, GAUSSIAN).fit(data := (torch.randn(9, 3), torch.ones(9, 4)))
    assert "body.weight[0]" in whole.optimize_hyperparameters(relevance=True).prior_precision
    assert whole.fit(data).tuning is None


def test_a_train_method_that_returns_nothing():
    class Frozen(nn.Linear):
        def train(self, mode=True):
            super().train(mode)

    x = torch.ones(3, 1)
    assert tb.Laplace(Frozen(1, 1, False), tb.Gaussian(1)).fit(
        (x, x)
    ).effective_parameters() == pytest.approx(0.75)


@needs_cuda
@every_structure
def test_everything_runs_on_cuda_and_files_cross_devices(structure, tmp_path):
    model, x, y = problem("conv, norms", likelihood := LIKELIHOODS["gaussian per output"])
    on_cpu = copy.deepcopy(model)
    laplace = tb.Laplace(model.cuda(), likelihood, structure=structure).fit((x, y))
    laplace.optimize_hyperparameters(relevance="6", tolerance=0.01)
    assert_matches_dense(laplace, dense := Dense(on_cpu, laplace.likelihood, x, y), x)
    assert laplace.predict(x, joint=True).sample_functions(2).is_cuda
    assert laplace.sample(3).predict(x).variance.is_cuda
    laplace.save(tmp_path / "file")
    for each in (on_cpu, model):
        loaded = tb.Laplace.load(tmp_path / "file", each)
        assert_matches_dense(loaded, dense, x)
    assert loaded.fingerprint == tb.Laplace(on_cpu, likelihood).fit((x, y)).fingerprint
    with pytest.raises(ValueError, match="label 7"):
        tb.Laplace(model, tb.Categorical(), mc_samples=1).fit((x, torch.full((9,), 7).cuda()))


def test_the_noise_can_be_tuned_alone_and_setting_it_outdates_the_tuning():
    model, x, y = problem()
    laplace = tb.Laplace(model, GAUSSIAN, prior_precision=30.0).fit((x, y))
    tuning = laplace.optimize_hyperparameters(groups={})
    assert laplace.tuning is tuning
    assert set(laplace.prior_precision.values()) == {30.0}
    tuned = laplace.likelihood.std.clone()
    for factor in (0.9, 1.1):
        laplace.likelihood.std = factor * tuned
        assert laplace.log_evidence() < tuning.log_evidence
        assert laplace.tuning is None
