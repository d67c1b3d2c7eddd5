"""A mixture that keeps each draw's outputs, and asks a likelihood what they mean."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import NoReturn, Protocol, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..checks import as_count, check_fits
from ..data.labels import Labelling
from ..data.targets import Observed, Target, observed
from ..devices import widened
from ..randomness import as_generator, seeded
from . import quantiles
from .base import Prediction, Tensors, by_row, concatenate, lacks, picks, shares, tail_of, weighted
from .components import Components, Family
from .mixture import Mixture
from .quadrature import VALUES_AT_ONCE


class Formulas(Protocol):
    """A likelihood, to be run with a draw's own tensors in place."""

    name: str
    labelling: Labelling
    #: Whether those tensors may have a row for each of the output's.
    broadcasts: bool

    def distribution(self, output: Tensor, state: Tensors) -> Distribution: ...
    def log_prob_by_loss(self, output: Tensor, state: Tensors, target: Target) -> Tensor: ...


class OutputMixture(Mixture):
    """Knows only the likelihood's loss, and so has ``log_prob`` alone.

    Args:
        outputs: (S, n, …, K).
        state: The likelihood's tensors, each with a first axis of S.
        weights: (S,), summing to 1.
    """

    def __init__(
        self, formulas: Formulas, outputs: Tensor, state: Tensors, weights: Tensor
    ) -> None:
        self.formulas, self.outputs, self.state, self.weights = formulas, outputs, state, weights
        self.labelling, self.joint = formulas.labelling, False

    def __repr__(self) -> str:
        return (
            f"Prediction({self.formulas.name} on outputs of shape {tuple(self.outputs.shape[1:])})"
        )

    def log_probs_by_draw(self, y: Target) -> tuple[Tensor, Tensor]:
        each = (
            self.formulas.log_prob_by_loss(output, self._state_of(draw), y)
            for draw, output in enumerate(self.outputs)
        )
        return torch.stack(list(each)), self.weights

    def kind(self) -> object:
        return super().kind(), self.formulas.name

    def summary(self) -> Tensor:
        return self.outputs.sum(0)  # A heavy tail's variance is rightly infinite.

    def joined(self, others: Sequence[Self], joint: bool) -> Prediction:
        whole = copy.copy(self)
        whole.outputs = concatenate([part.outputs for part in (self, *others)], 1)
        whole.joint = joint
        return whole

    def kept(self) -> Tensors:
        return {"outputs": self.outputs[0]} | {f"state.{n}": t[0] for n, t in self.state.items()}

    def averaged(self, sums: Tensors, kept: Tensors, weights: Sequence[float]) -> Prediction:
        outputs, state = kept["outputs"], {name: kept[f"state.{name}"] for name in self.state}
        return type(self)(self.formulas, outputs, state, shares(weights, outputs))

    def _state_of(self, draw: int) -> Tensors:
        return {name: stack[draw] for name, stack in self.state.items()}

    def _like(self) -> Tensor:
        return self.outputs

    def _draw_means(self) -> Tensor:
        return self.mean

    def _components(self, rows: Tensor | slice) -> Components:
        self._lacks("mutual_information", "")

    def _lacks(self, name: str, reason: str) -> NoReturn:
        lacks(name, f"{self.formulas.name} defines only a loss. Give it distribution(output)")


class FamilyMixture(OutputMixture):
    """A true mixture of the distributions that the likelihood gives for each draw."""

    _share: Tensor | None = None  # Of the variance that is epistemic, as a student has it.

    @property
    def mean(self) -> Tensor:
        return weighted(self.weights, self._draw_means())

    @property
    def variance(self) -> Tensor:
        return weighted(self.weights, self._squares(self._draw_means()) + self._stat("variance"))

    @property
    def epistemic_variance(self) -> Tensor:
        if self._share is not None:
            return self._share * self.variance
        self._require_draws("epistemic_variance")
        return weighted(self.weights, self._squares(self._draw_means()))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        rows, tail = self.outputs.shape[1], tail_of(level)
        ends = quantiles.interval(self._components, self.weights, rows, tail).to(self.outputs)
        return ends[..., 0], ends[..., 1]

    def sample(
        self, k: int, *, seed: int | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        k, generator, outputs = (
            as_count("k", k, least=1),
            as_generator(seed, generator),
            self.outputs.detach(),
        )
        check_fits(4 * k * outputs[0].nbytes, f"{k} targets for each input", "Ask for fewer.")
        rows = torch.arange(outputs.shape[1], device=outputs.device)
        draws = picks(self.weights, k, len(rows), self.joint, generator)
        chosen, draws = outputs[draws, rows].flatten(0, 1), draws.flatten()
        with _drawing_from(generator, outputs.device):
            if self._has_one_state():
                return self._family(chosen, self._state_of(0)).sample().unflatten(0, (k, -1))
            used, counts = draws.unique(return_counts=True)
            parts = zip(
                used.tolist(), chosen[order := draws.argsort()].split(counts.tolist()), strict=True
            )
            found = torch.cat([self._family(own, self._state_of(d)).sample() for d, own in parts])
        return found[order.argsort()].unflatten(0, (k, -1))

    def log_probs_by_draw(self, y: Target) -> tuple[Tensor, Tensor]:
        first = self._family(self.outputs[0], self._state_of(0))
        own = observed(y, self.labelling.ignore_nan).shaped(first.shape, self.outputs.device)
        first.log_likelihoods(own, self.outputs)  # Here an error has the row's own number.
        parts = []
        for rows in self._chunks():
            components = self._components(rows, self.outputs.dtype)
            repeats = len(self.weights) // len(components.families)
            part = Observed._make(
                None if t is None else t[rows].expand(repeats, *t[rows].shape).flatten(0, 1)
                for t in own
            )
            found = [family.log_likelihoods(part, self.outputs) for family in components.families]
            parts.append(by_row(torch.cat(found).unflatten(0, components.shape[:2])))
        return torch.cat(parts, 1), self.weights

    def joined(self, others: Sequence[Self], joint: bool) -> Prediction:
        whole = super().joined(others, joint)
        if own := [part._share for part in (self, *others) if part._share is not None]:
            vars(whole)["_share"] = concatenate(own, 0)
        return whole

    def with_epistemic_share(self, logits: Tensor) -> Prediction:
        other = copy.copy(self)
        other._share = logits.sigmoid()
        return other

    def _stat(self, name: str) -> Tensor:
        try:
            dtype = self.outputs.dtype
            return torch.cat([self._components(r, dtype).stat(name) for r in self._chunks()], 1)
        except NotImplementedError:
            lacks(name, f"the distribution of {self.formulas.name} does not state its {name}")

    def _draw_means(self) -> Tensor:
        return self._stat("mean")

    def _chunks(self) -> Iterator[slice]:
        count = self.outputs.shape[1]
        step = max(1, VALUES_AT_ONCE * count // max(1, self.outputs.numel()))
        return (slice(start, start + step) for start in range(0, max(1, count), step))

    def _components(self, rows: Tensor | slice, dtype: torch.dtype = torch.float64) -> Components:
        outputs, build = self.outputs[:, rows], self.formulas.distribution
        outputs = widened(outputs) if dtype == torch.float64 else outputs
        if self._has_one_state():
            parts = [build(outputs.flatten(0, 1), self._state_of(0))]
        elif self.formulas.broadcasts:
            state = {
                name: stack.repeat_interleave(outputs.shape[1], 0).view(
                    outputs.shape[:2].numel(), *[1] * (outputs.ndim - 3), stack[0].numel()
                )
                for name, stack in self.state.items()
            }
            parts = [build(outputs.flatten(0, 1), state)]
        else:
            parts = [build(output, self._state_of(draw)) for draw, output in enumerate(outputs)]
        return Components(parts, len(outputs), outputs.ndim - 1)

    def _family(self, output: Tensor, state: Tensors) -> Family:
        return Family(self.formulas.distribution(output, state), output.ndim)

    def _has_one_state(self) -> bool:
        return len(self.weights) == 1 or all((t == t[0]).all() for t in self.state.values())

    def _lacks(self, name: str, reason: str) -> NoReturn:
        lacks(name, reason)


def _drawing_from(
    generator: torch.Generator | None, device: torch.device
) -> contextlib.AbstractContextManager[None]:
    """``torch.distributions`` draw from the global generator alone."""
    if generator is None:
        return contextlib.nullcontext()
    key = torch.randint(2**62, (), generator=generator, device=generator.device)
    return seeded(int(key), device=device)
