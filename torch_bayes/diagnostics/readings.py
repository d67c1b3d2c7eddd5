"""What is measured of a chain at one step."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..batches import Batch, evaluating
from ..samplers import SGNHT, Sampler, groups
from ..samplers.stochastic_gradient import StochasticGradientSampler
from ..samples.snapshots import Snapshot
from .convergence import identified
from .evaluating import Evaluator

_PROBE_ROWS, _PREDICTIONS = 64, 12


class Reading(NamedTuple):
    """Temperatures are by group. ``loss`` and ``predictions`` are on the same rows each time."""

    step: int
    loss: float
    weight_norm: float
    predictions: Tensor
    configurational: dict[str, float]
    kinetic: dict[str, float]
    #: The norm and largest element of the sampler's own gradient, and a fresh one's largest.
    gradient: tuple[float, float, float] | None


class Reader:
    """Takes one chain's readings, in order."""

    def __init__(self, evaluator: Evaluator, sampler: Sampler) -> None:
        self.evaluator, self.sampler = evaluator, sampler
        self.readings: list[Reading] = []
        self._probe = evaluator.some_rows(_PROBE_ROWS)
        self._centre: Snapshot = {}

    def members(self) -> dict[str, tuple[groups.Group, Snapshot]]:
        """Each group, with its live parameters by name."""
        names = {param: name for name, param in self.evaluator.trainable().items()}
        found = {}
        for index, group in enumerate(self.sampler.param_groups):
            own = {names[param]: param for param in group["params"] if param in names}
            if any(param.numel() for param in own.values()):
                found[group.get("name", f"group {index}")] = group, own
        if not found:
            raise ValueError("The sampler holds none of this model's parameters.")
        return found

    def read(
        self, step: int, parts: Iterable[Batch], draw: Mapping[str, Tensor] | None = None
    ) -> None:
        """Of a stored ``draw``, or else of the model and the sampler as they are now."""
        members, evaluator = self.members(), self.evaluator
        live = {name: param for _, own in members.values() for name, param in own.items()}
        snapshot = dict(draw or {}) | {n: (draw or live)[n].detach().to(p) for n, p in live.items()}
        count = groups.num_data(self.sampler.param_groups[0])
        grads = evaluator.gradient(snapshot, list(live), parts, count)
        with torch.no_grad():
            configurational, kinetic = {}, {}
            for label, (group, own) in members.items():
                # Under bounds the identity has a term from the edge, which cannot be measured.
                if self._centre and group.get("bounds") is None:
                    precision = (draw or {}).get(
                        f"prior.{label}.precision", groups.precision(group)
                    )
                    virial = sum(
                        self._virial(n, snapshot[n], count * grads[n], precision) for n in own
                    )
                    configurational[label] = virial / _size(own.values())
                states = (self.sampler.state.get(param, {}) for param in own.values())
                momenta = [state["momentum"] for state in states if "momentum" in state]
                # A thermostat holds the kinetic one by design, and its stored p is not a sample.
                is_free = self._takes_minibatches and not isinstance(self.sampler, SGNHT)
                if momenta and draw is None and is_free:
                    kinetic[label] = _norm(momenta) ** 2 / _size(momenta)
            weights = {name: snapshot[name] for name in live}
            self._move_centre(weights)
            loss, predictions = self._predict(snapshot)
            used = self._used_gradient(live.values(), grads.values()) if draw is None else None
        norm = _norm(weights.values())
        self.readings.append(Reading(step, loss, norm, predictions, configurational, kinetic, used))

    @property
    def _takes_minibatches(self) -> bool:
        return isinstance(self.sampler, StochasticGradientSampler)

    def _virial(self, name: str, weight: Tensor, slope: Tensor, precision: float | Tensor) -> float:
        """(θ − c)·∇U has the mean d·T for any constant c, and the least variance at the mean."""
        wide = weight.to(self._centre[name])
        pull = precision.to(wide) if isinstance(precision, Tensor) else precision
        return torch.dot(
            (wide - self._centre[name]).flatten(), (slope + pull * wide).flatten()
        ).item()

    def _move_centre(self, weights: Snapshot) -> None:
        """An average of earlier readings that forgets the first ones."""
        if self._centre.keys() != weights.keys():
            wide = {n: torch.promote_types(w.dtype, torch.float32) for n, w in weights.items()}
            self._centre = {name: w.to(wide[name], copy=True) for name, w in weights.items()}
        for name, centre in self._centre.items():
            centre.lerp_(weights[name].to(centre), 2 / (len(self.readings) + 2))

    def _predict(self, snapshot: Snapshot) -> tuple[float, Tensor]:
        evaluator = self.evaluator

        @torch.no_grad()
        def predict() -> tuple[float, Tensor]:
            output = evaluator.output(self._probe)
            flat = identified(output, evaluator.likelihood).flatten()
            places = torch.linspace(0, len(flat) - 1, min(_PREDICTIONS, len(flat))).long()
            return evaluator.loss_of(output, self._probe).item(), flat[places].cpu().double()

        with evaluating(evaluator.subject):
            return evaluator.run(snapshot, predict)

    def _used_gradient(
        self, params: Iterable[Tensor], fresh: Iterable[Tensor]
    ) -> tuple[float, float, float] | None:
        used = [param.grad.to_dense() for param in params if param.grad is not None]
        if not used or not self._takes_minibatches:
            return None
        return _norm(used), _largest(used), _largest(fresh)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _norm(tensors: Iterable[Tensor]) -> float:
    flats = (t.flatten().to(torch.promote_types(t.dtype, torch.float32)) for t in tensors)
    return math.sqrt(sum(torch.dot(flat, flat).item() for flat in flats))


def _largest(tensors: Iterable[Tensor]) -> float:
    return max(abs(end.item()) for t in tensors if t.numel() for end in t.aminmax())
