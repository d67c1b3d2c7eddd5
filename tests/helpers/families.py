"""A case for each likelihood, with its log density written out from torch alone."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import distributions as d
from torch.nn import functional

import torch_bayes as tb


class Case(NamedTuple):
    """``log_probs(output, target)`` gives each example's, and ``draw(output)`` a target."""

    make: Callable[[], tb.Likelihood]
    width: int
    draw: Callable
    log_probs: Callable
    #: Whether a file can rebuild it.
    is_stored: bool = True
    #: The student's number of outputs.
    student: int = 0


def by_row(values):
    return values.reshape(len(values), -1).sum(1)


def of_family(make, width, family, **options):
    def log_probs(output, y):
        return by_row(family(output).log_prob(y))

    return Case(make, width, lambda output: family(output).sample(), log_probs, **options)


def wrapped(family, width, student=0, **parameters):
    def make():
        return tb.FromDistribution(family, **parameters)

    def plain(output):
        return family(output, **{n: torch.as_tensor(v).to(output) for n, v in parameters.items()})

    return of_family(make, width, plain, is_stored=False, student=student or width)


def with_holes(y):
    """The first row lacks every target, and some others lack one."""
    y = y.clone()
    y[0], y[1::3, 0] = torch.nan, torch.nan
    return y


def known_only(family):
    def log_probs(output, y):
        return by_row(family(output).log_prob(y.nan_to_num()).where(~y.isnan(), 0))

    return log_probs


def normal(output):
    return d.Normal(output, output.new_tensor([0.5, 2.0]))


def student_t(output):
    return d.StudentT(5.0, output[:, :2], (output[:, 2:] / 2).exp())


def negative_binomial(output):
    return d.NegativeBinomial((-output[:, 1:]).exp(), logits=output[:, :1] + output[:, 1:])


def correlated(output):
    root = torch.eye(2).to(output) + output[:, 2, None, None] * output.new_tensor([[0, 0], [1, 0]])
    return d.MultivariateNormal(output[:, :2], scale_tril=root)


def ordinal(output):
    below = (output.new_tensor([-1.0, 0.0, 1.0]) - output).sigmoid()
    return d.Categorical(functional.pad(functional.pad(below, (1, 0)), (0, 1), value=1).diff())


def measured(output):
    std = torch.rand_like(output[:, 0]) + 0.2
    return {"y": d.Normal(output, std.hypot(std.new_tensor(0.3))[:, None]).sample(), "std": std}


def masked_counts(output):
    mask = torch.rand_like(output) < 0.7
    return {"y": torch.poisson(output.exp()).where(mask, -1), "mask": mask}


def two_heads(output):
    kind = d.Categorical(logits=output[:, 1:]).sample()
    return {"kind": kind, "count": torch.poisson(output[:, 0].exp())}


CASES = {
    "Poisson": of_family(tb.Poisson, 2, lambda f: d.Poisson(f.exp()), student=4),
    "NegativeBinomial": of_family(tb.NegativeBinomial, 2, negative_binomial, student=2),
    "StudentT": of_family(lambda: tb.StudentT(5.0), 4, student_t, student=4),
    "StudentT with a scale": of_family(
        lambda: tb.StudentT(3.0, 0.5), 1, lambda f: d.StudentT(3.0, f, 0.5), student=2
    ),
    "Gamma": wrapped(lambda f, shape: d.Gamma(shape, shape / f.exp()), 2, shape=3.0),
    "Beta": wrapped(lambda f: d.Beta(2 + f[:, 0].exp(), 2 + f[:, 1].exp()), 2),
    "Laplace": wrapped(lambda f: d.Laplace(f, 0.5), 1),
    "MultivariateNormal": wrapped(correlated, 3),
    "ordinal": wrapped(ordinal, 1),
    "KnownNoise": Case(
        lambda: tb.KnownNoise(0.3),
        2,
        measured,
        lambda f, t: by_row(d.Normal(f, (t["std"][:, None] ** 2 + 0.09).sqrt()).log_prob(t["y"])),
        student=4,
    ),
    "Gaussian with NaN": Case(
        lambda: tb.Gaussian([0.5, 2.0], ignore_nan=True),
        2,
        lambda f: with_holes(normal(f).sample()),
        known_only(normal),
        student=4,
    ),
    "Poisson with a mask": Case(
        tb.Poisson,
        2,
        masked_counts,
        lambda f, t: by_row(d.Poisson(f.exp()).log_prob(t["y"].abs()) * t["mask"]),
        student=4,
    ),
    "Categorical that ignores 0": Case(
        lambda: tb.Categorical(ignore_index=0),
        3,
        lambda f: d.Categorical(logits=f).sample(),
        lambda f, y: -functional.cross_entropy(f, y, ignore_index=0, reduction="none"),
        student=3,
    ),
    "Heads": Case(
        lambda: tb.Heads(count=(tb.Poisson(), 1), kind=(tb.Categorical(), 3)),
        4,
        two_heads,
        lambda f, t: (
            d.Poisson(f[:, 0].exp()).log_prob(t["count"])
            + d.Categorical(logits=f[:, 1:]).log_prob(t["kind"])
        ),
        student=5,
    ),
}
