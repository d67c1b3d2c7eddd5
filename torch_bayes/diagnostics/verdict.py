"""One call that says whether to trust a run."""

import dataclasses
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from ..checks import as_count
from ..priors import Prior
from ..samplers import Sampler, groups
from ..samplers.unknowns import check_apart, set_apart
from ..samples import Samples
from ..samples.snapshots import Snapshot
from .evaluating import Evaluator
from .evidence import Figures, measured, read_draws
from .findings import Finding, doubts, faults
from .monitor import Monitor
from .readings import ChainReader

_HEADLINES = {
    "good": "This run looks right.",
    "unsure": "No fault shows, but there is too little evidence to trust this run.",
    "bad": "Do not trust this run.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """What ``tb.diagnose`` found. Print it."""

    status: Literal["good", "unsure", "bad"]
    findings: tuple[Finding, ...]
    figures: Figures

    def __repr__(self) -> str:
        figures, lines = self.figures, [_HEADLINES[self.status]]
        lines += [textwrap.fill(f"- {f.text}", 100, subsequent_indent="  ") for f in self.findings]
        counts = [len(own) for own in figures.readings.values()]
        lines.append(
            f"Chains {len(counts)}, readings {sum(counts):,}, R-hat {figures.rhat:.2f}, effective "
            f"draws {figures.ess:,.0f}."
        )
        for kind, own in figures.temperatures.items():
            for label, each in own.items():
                low, high = each.expected
                lines.append(
                    f"{kind.capitalize()} temperature of {label}: {each.estimate:.3g}. A right "
                    f"chain gives {low:.3g} to {high:.3g}."
                )
        if figures.threshold is not None:
            lines.append(f"Gradient noise over injected noise, at worst: {figures.threshold:.2g}.")
        return "\n".join(lines)


def diagnose(
    run: Monitor | Samples,
    data: Any = None,
    *,
    sampler: Sampler | Callable[[list[nn.Parameter]], Sampler] | None = None,
    batch_size: int | None = None,
    prior: Prior | None = None,
) -> Verdict:
    """Says in plain words whether to trust a run, and what to change.

    It looks for heat, cold, burn-in, chains that disagree, clipping and a wrong ``num_data``. A run
    is ``"good"`` only if several chains agree, are worth 100 independent draws, and have every
    group's temperature pinned near its target. With no fault and less than that, it is
    ``"unsure"``.

    Args:
        run: A ``tb.Monitor``, or draws. Draws cost a pass over the data each, for up to 250 of a
            chain, and show neither momenta nor clipping itself, only its heat.
        data: For draws: all the training data.
        sampler: For draws: the sampler, or the function that ``tb.sample`` built it with.
        batch_size: The run's. A minibatch sampler needs it, for the heat of its worst direction.
        prior: For draws: the ``tb.Prior`` that the loss held or ``tb.sample`` took, if any.

    Example:
        >>> model, data = nn.Linear(2, 1), (torch.randn(1000, 2), torch.randn(1000))
        >>> def sgld(params):
        ...     return tb.SGLD(params, 0.2, num_data=1000, prior_precision=1.0)
        >>> options = {"sampler": sgld, "batch_size": 5}
        >>> samples = tb.sample(
        ...     model, tb.Gaussian(1.0), data, steps=500, burn_in=100, every=10, **options
        ... )
        >>> verdict = tb.diagnose(samples, data, **options)
        >>> verdict.status, verdict.findings[0].kind
        ('bad', 'hot')

    Wenzel and others (2020), "How good is the Bayes posterior in deep neural networks really?".
    """
    batch_size = None if batch_size is None else as_count("batch_size", batch_size, least=1)
    if isinstance(run, Monitor):
        if not (data is None and sampler is None and prior is None):
            raise TypeError("A Monitor already has the data, the sampler and the prior.")
        run.evaluator.check_rows()
        readers, last = run.readers, Snapshot()
    elif isinstance(run, Samples):
        readers, last = _read(run, data, sampler, prior)
    else:
        raise TypeError(f"diagnose takes a tb.Monitor or tb.Samples, not {type(run).__name__}.")
    for reader in readers.values():
        _check_samples(reader.sampler)
    figures, reader = measured(readers, last, batch_size), next(iter(readers.values()))
    if found := faults(figures, reader.sampler, reader.evaluator.count(), batch_size):
        return Verdict("bad", tuple(found), figures)
    found = list(doubts(figures, reader.sampler))
    return Verdict("unsure" if found else "good", tuple(found), figures)


def _read(
    samples: Samples, data: Any, sampler: Any, prior: Prior | None
) -> tuple[dict[int, ChainReader], Snapshot]:
    if data is None or sampler is None or samples.likelihood is None:
        raise TypeError(
            "Draws are judged against their target, so they need a likelihood of their own, and "
            "diagnose(samples, data, sampler=sampler)."
        )
    if callable(sampler):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Neither prior_precision nor weight_decay")
            learnt = (param for param in samples.likelihood.parameters() if param.requires_grad)
            sampler = sampler(list(dict.fromkeys([*samples.model.parameters(), *learnt])))
        _check_samples(sampler)
        set_apart(sampler, samples.likelihood)
    _check_samples(sampler)
    check_apart(sampler, samples.likelihood)
    evaluator = Evaluator(samples.model, samples.likelihood, data, prior, samples.forward)
    evaluator.check_rows()
    return read_draws(samples, evaluator, sampler)


def _check_samples(sampler: object) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"{type(sampler).__name__} is not a sampler such as tb.SGLD.")
    if not all(map(groups.temperature, sampler.param_groups)):
        raise ValueError("At temperature=0 the sampler optimises, and has no posterior to match.")
