"""What several test files share."""

import io
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch_bayes as tb
from torch_bayes.recipes import cli

SAMPLERS = [
    member
    for member in map(vars(tb).get, tb.__all__)
    if isinstance(member, type) and issubclass(member, tb.Sampler)
    if member not in (tb.Sampler, tb.MinibatchSampler)
]
"""Every exported sampler, so that a new one is under the contract test at once."""

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def mlp(inputs=3, outputs=2, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def fixed_data():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(20, 3, generator=generator), torch.randint(2, (20,), generator=generator)


def step(optimizer, closure):
    """Some closures give each row's loss: here they are all the mean."""
    if isinstance(optimizer, tb.SGFS):
        losses = optimizer.step(lambda: _as_two_examples(optimizer, closure()))
        return None if losses is None else losses.mean()
    if not isinstance(optimizer, tb.SubsampledMetropolis):
        return optimizer.step(closure)
    return optimizer.step(lambda rows: torch.enable_grad()(closure)().detach().expand(len(rows)))


def _as_two_examples(sampler, loss):
    for param in (param for group in sampler.param_groups for param in group["params"]):
        if param.grad is not None:
            grad = param.grad.to_dense()
            param.grad_sample = torch.stack([1.5 * grad + 1, 0.5 * grad - 1])
    return loss.detach().expand(2)


def train(model, optimizer, steps, scheduler=None):
    x, y = fixed_data()
    first = next(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(first)), y.to(first.device))
        loss.backward()
        return loss

    for _ in range(steps):
        step(optimizer, closure)
        if scheduler is not None:
            scheduler.step()


def sgld(model, lr=0.05, **settings):
    return tb.SGLD(
        model.parameters(), lr, **{"num_data": 20, "prior_precision": 1.0, "seed": 5} | settings
    )


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_within_error(replicates, expected, *, resolves=None):
    """The mean of independent replicates is within 4.5 standard errors of ``expected``.

    ``resolves`` is a discrepancy that this many replicates must be sure to catch.
    """
    replicates = replicates.detach().double()
    rounding = 1e-14 * replicates.mean(0).abs()  # All that is left where the replicates are equal.
    tolerance = 4.5 * replicates.std(0) / len(replicates) ** 0.5 + rounding
    miss = (replicates.mean(0) - expected).abs()
    assert (miss <= tolerance).all(), f"{replicates.mean(0)} is not {expected} ± {tolerance}"
    if resolves is not None:
        assert (2 * tolerance <= resolves).all(), f"± {tolerance} is too wide to prove anything"


def keep_data(monkeypatch, recipe, name):
    """The function that makes up a recipe's data gives those of seed 0, whatever ``--reseed`` is.

    This is for claims that hold of most data sets, and not of all. Rounding changes no data set.
    """
    make, generator = getattr(recipe, name), torch.Generator().manual_seed(0)

    def made(*arguments):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            data = make(*arguments)
            generator.set_state(torch.get_rng_state())
        make(*arguments)  # Uses up the numbers, so that nothing else gets the data's own.
        return data

    monkeypatch.setattr(recipe, name, made)


def run_python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_recipe(recipe, out, *flags, plots):
    assert cli.main([recipe, "--out", str(out), *map(str, flags)]) == 0
    assert [path.read_bytes()[1:4] for path in out.glob("*.png")] == [b"PNG"] * plots
    return json.loads((out / "results.json").read_text())
