"""One small case of each thing that users store. Run it with a new folder, to write them there.

A case is called with a path. If nothing is there, it writes, and reports from the objects that did
so. Otherwise it reports from what it reads.
"""

import functools
import inspect
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import torch_bayes as tb
from support import SAMPLERS, flat, step

REPORTS = "reports.safetensors"


def eighths(*shape):
    """Irregular values with the same bits on every machine, as the files' digests need."""
    count = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((count * (count + sum(shape)) % 17 - 8) / 8).view(shape)


X, Y = eighths(12, 3), eighths(12, 1)


def network(outputs=1):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs)).double()
    for param in model.parameters():
        param.data = eighths(*param.shape)
    return model


def partly_frozen_network():
    model = network()
    model[0].bias.requires_grad_(False)  # Draws hold only its digest.
    return model


def make(kind, params, warmup=0):
    quick = {"warmup": warmup, "num_leapfrog": 2, "max_depth": 2}
    options = {k: v for k, v in quick.items() if k in inspect.signature(kind).parameters}
    return kind(params, lr=0.01, num_data=len(X), prior_precision=1.0, seed=3, **options)


def report_on(prediction):
    return {"mean": prediction.mean, "variance": prediction.variance}


def report_on_draws(samples):
    return report_on(samples.predict(X)) | samples.stack() | {"weights": samples.weights}


def draw(kind, directory=None, steps=6):
    return tb.sample(
        partly_frozen_network(),
        tb.Gaussian(0.5),
        (X, Y),
        sampler=functools.partial(make, kind),
        gibbs=True,
        steps=steps,
        every=3,
        chains=2,
        seed=0,
        directory=directory,
        compile=False,
    )


def samples_file(path):
    if path.exists():
        return report_on_draws(tb.Samples.load(path, partly_frozen_network()))
    (samples := draw(tb.SGLD)).save(path)
    return report_on_draws(samples)


def run_directory(kind, path):
    if path.exists():
        return report_on_draws(draw(kind, path))
    draw(kind, path, steps=3)
    return report_on_draws(draw(kind))


def laplace_file(structure, path):
    if path.exists():
        laplace = tb.Laplace.load(path, network())
    else:
        laplace = tb.Laplace(network(), tb.Gaussian(0.5), structure=structure).fit((X, Y))
        laplace.optimize_hyperparameters()
        laplace.save(path)
    return report_on(laplace.predict(X)) | {"evidence": torch.as_tensor(laplace.log_evidence())}


def adjusted_laplace_file(path):
    """With all that a Laplace file may hold besides."""
    if path.exists():
        return report_on(tb.Laplace.load(path, network(outputs=2)).predict(X))
    options = {"structure": "unitwise", "prior_mean": {"0.bias": network()[0].bias + 1}}
    laplace = tb.Laplace(network(outputs=2), tb.HeteroscedasticGaussian(), draws=8, **options)
    laplace.fit((X, Y)).refine((X, Y)).calibrate((-X, Y)).save(path)
    return report_on(laplace.predict(X))


def process_file(path):
    if path.exists():
        return report_on(tb.InfiniteNetwork.load(path, network()).predict(X))
    process = tb.InfiniteNetwork(tb.Prior.width_scaled(network(), weight_std=2.0))
    process.fit((X, Y), tb.Gaussian(0.5)).save(path)
    return report_on(process.predict(X))


def student_file(path):
    """Its likelihood has settings of every sort."""
    if path.exists():
        student = tb.Student.load(path, network(outputs=5))
    else:
        value = tb.StudentT(torch.distributions.Pareto(3.0, 2.0), 0.5, ignore_nan=True)
        heads = tb.Heads(value=(value, 1), kind=(tb.Categorical(weight=[1, 2]), 2))
        (student := tb.Student(network(outputs=5), heads)).save(path)
    prediction = student.predict(X)
    return report_on(prediction["value"]) | {"probs": prediction["kind"].probs}


def resume(path, parts, advance):
    """Thirty steps, or their checkpoint, and then twenty more."""
    if path.exists():
        for name, state in tb.load_checkpoint(path).items():
            parts[name].load_state_dict(state)
    else:
        advance(30)
        tb.save_checkpoint({name: part.state_dict() for name, part in parts.items()}, path)
    advance(20)


def sampler_checkpoint(kind, path):
    model = network()
    sampler = make(kind, model.parameters(), warmup=40)  # So the warm-up's state is stored too.

    def closure():
        sampler.zero_grad()
        (loss := tb.Gaussian(2.0).loss(model(X), Y)).backward()
        return loss

    def advance(steps):
        for _ in range(steps):
            step(sampler, closure)

    resume(path, {"model": model, "sampler": sampler}, advance)
    return {"weights": flat(model)}


def distiller_checkpoint(path):
    teacher, student, likelihood = network(), network(outputs=2), tb.Gaussian(0.5)
    distiller = tb.Distiller(
        teacher,
        make(tb.SGHMC, teacher.parameters()),
        student,
        torch.optim.Adam(student.parameters(), 0.01),
        likelihood=likelihood,
        seed=0,
    )
    average = tb.RunningAverage(teacher, X, likelihood)

    def advance(steps):
        distiller.fit((X, Y), steps=steps, batch_size=5, callback=lambda _: average.add())

    resume(path, {"distiller": distiller, "average": average}, advance)
    return report_on(average.predict()) | {"student": flat(student)}


def table_model_file(has_classes, path):
    """A recipe's model, which is an estimator's file too."""
    import pandas as pd

    from torch_bayes.integrations.sklearn import BayesianClassifier, BayesianRegressor
    from torch_bayes.recipes.common.sheets import sheet_of
    from torch_bayes.recipes.tables.columns import as_table, new_inputs
    from torch_bayes.recipes.tables.saved import load_model, model_file

    frame = pd.DataFrame({"size": [None, *X[1:, 0].tolist()], "kind": list("abc" * 4)})
    sheet = sheet_of(frame.assign(y=[1, 2] * 6), path)
    if not path.exists():
        table = as_table(sheet, has_classes=has_classes)
        kind = BayesianClassifier if has_classes else BayesianRegressor
        estimator = kind((2,), effort=0.001, random_state=0).fit(table.inputs.frame(), table.y)
        path.write_bytes(model_file(estimator, table))
    else:
        estimator, features, *_ = load_model(path)
        frame = new_inputs(features, sheet)[0].frame()
    found = estimator.predict_proba(frame) if has_classes else estimator.predict(frame, True)
    return {"predictions": torch.tensor(np.array(found))}


CASES = {
    "regression_model.safetensors": functools.partial(table_model_file, False),
    "classification_model.safetensors": functools.partial(table_model_file, True),
    "samples.safetensors": samples_file,
    "distiller.safetensors": distiller_checkpoint,
    "laplace_adjusted.safetensors": adjusted_laplace_file,
    "process.safetensors": process_file,
    "student.safetensors": student_file,
    **{f"run_{k.__name__}": functools.partial(run_directory, k) for k in (tb.SGHMC, tb.HMC)},
    **{f"{k.__name__}.safetensors": functools.partial(sampler_checkpoint, k) for k in SAMPLERS},
    **{
        f"laplace_{structure}.safetensors": functools.partial(laplace_file, structure)
        for structure in ("kron", "diag", "full", "gram")
    },
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    reports = {
        f"{name}/{key}": value.detach().contiguous().clone()
        for name, case in CASES.items()
        for key, value in case(folder / name).items()
    }
    safetensors.torch.save_file(reports, folder / REPORTS)
    for lock in folder.rglob(".*.lock"):
        lock.unlink()
