"""Warns of the slips that show by a sampler's first steps: keys, padding rows and shared noise."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from ..distributed import shards
from ..priors.padding import padding_rows, row_of
from . import keys
from .groups import Group
from .kinship import BackwardWatch, Holders
from .padding import Gradients, has_gradient, may_be_padded

if TYPE_CHECKING:
    from .base import Sampler

_STEPPED: "weakref.WeakKeyDictionary[Sampler, Lookout]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()
# Two that began alike nearly always move copies of a model. Making sure waits until this step, so
# that short runs are spared the search.
_LATE = 100


class Lookout:
    """One sampler's. It looks again only when the groups gain a key, or their noise comes on."""

    def __init__(self) -> None:
        self._outline: list[int] | None = None
        self._keys: set[object] = set()
        self._params: set[Tensor] = set()
        #: Samplers with the same noise on other parameters, to be compared at the next step.
        self._rivals: weakref.WeakSet[Sampler] = weakref.WeakSet()
        self._twins: weakref.WeakSet[Sampler] = weakref.WeakSet()
        self._watch: BackwardWatch | None = None
        self._steps = 0

    def check_keys(self, sampler: "Sampler", group: Group) -> None:
        new = [key for key in group if key not in self._keys]
        self._keys.update(new)
        for key in new:
            if group[key] is not None and (advice := keys.advice(key, sampler.defaults)):
                message = f"{type(sampler).__name__} ignores the group key {key!r}. {advice}"
                warnings.warn(message, stacklevel=3)

    def before_moving(self, sampler: "Sampler", gradients: Gradients) -> None:
        outline = [len(g) if g["temperature"] else -len(g) for g in sampler.param_groups]
        self._steps += 1
        if outline == self._outline and self._steps != _LATE:
            return
        self._outline = outline
        for group in sampler.param_groups:
            self.check_keys(sampler, group)
        params = _noisy(sampler)
        new = [param for param in params if param not in self._params]
        self._params.update(new)
        holders = functools.cache(lambda: Holders(params))
        if new:
            self._meet_rivals(sampler)
            _check_padding(sampler, new, gradients, holders)
        self._check_noise(sampler, holders)

    def _meet_rivals(self, sampler: "Sampler") -> None:
        with _LOCK:
            _STEPPED[sampler] = self
            stepped = list(_STEPPED.items())
        streams = _streams(sampler)
        for other, lookout in stepped:
            if streams.isdisjoint(_streams(other)) or not self._params.isdisjoint(_held(other)):
                continue
            if self._steps < _LATE and _began_alike(sampler, other):
                self._twins.add(other)
            elif abs(other.steps_taken - sampler.steps_taken) <= 1:
                self._rivals.add(other)
            else:  # Most likely an earlier run, which is over. If not, it will step again.
                with _LOCK:
                    lookout._rivals.add(sampler)
                lookout._outline = None

    def _check_noise(self, sampler: "Sampler", holders: Callable[[], Holders]) -> None:
        saw_both, self._watch = self._watch is not None and self._watch.saw_both, None
        with _LOCK:
            if self._steps == _LATE:
                self._rivals |= self._twins
            params, rivals = _noisy(sampler), list(map(_noisy, self._rivals))
            self._rivals.clear()
        if saw_both or any(holders().share_a_model(params, others) for others in rivals):
            warnings.warn(
                "Two samplers with the same seed and chain move different parts of one model. "
                "They draw the same noise, in their Gibbs steps too, so the posterior is wrong. "
                "Give each its own seed=, or use one sampler with a group for each part.",
                stacklevel=5,
            )
            return
        # No module holds both, but one loss may. Copies of a model often have their losses added.
        shapes = [param.shape for param in params]
        unlike = [others for others in rivals if [param.shape for param in others] != shapes]
        if params and unlike:
            self._watch = BackwardWatch(params, [param for others in unlike for param in others])
            self._outline = None


def _check_padding(
    sampler: "Sampler", new: list[Tensor], gradients: Gradients, holders: Callable[[], Holders]
) -> None:
    known = sampler.padding_rows.settled
    if not (matrices := [p for p in new if p.ndim == 2 and not p.is_meta and p not in known]):
        return
    grads = gradients()
    # Dead and pruned units show the same signs, so it takes the layer to be sure.
    if not (suspects := [param for param in matrices if may_be_padded(param, grads.get(param))]):
        return
    for table, row in padding_rows(holders().layers(suspects)).items():
        if row_of(table, row).numel() and not has_gradient(grads.get(table), row):
            warnings.warn(
                f"Row {row} of an embedding of shape {tuple(table.shape)} is its padding, and has "
                "no gradient, so the noise will make it wander. Call sampler.keep_padding(model) "
                "before the first step.",
                stacklevel=5,
            )
            return


def _began_alike(sampler: "Sampler", other: "Sampler") -> bool:
    """With the same settings, weights and gradients. Any two layers of zeros may do that."""
    if sampler.param_groups[0]["origin"] != other.param_groups[0]["origin"]:
        return False
    return any(not param.is_meta and shards.local(param).any() for param in _held(sampler))


def _held(sampler: "Sampler") -> list[Tensor]:
    return [param for group in sampler.param_groups for param in group["params"]]


def _noisy(sampler: "Sampler") -> list[Tensor]:
    warm = (group for group in sampler.param_groups if group["temperature"])
    return [param for group in warm for param in group["params"] if param.requires_grad]


def _streams(sampler: "Sampler") -> set[tuple[int, int]]:
    return {(g["seed"], g["chain"]) for g in sampler.param_groups if g["temperature"]}
