"""What tells one run from another: digests of its settings and data, and its schedule's course."""

import copy
import hashlib
import math
import warnings
from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils.data import DataLoader, TensorDataset

from ..randomness import all_seeded
from ..storage.digests import defining_parts, digest
from .reading import digest_of_items, outline
from .template import Template


class Identity:
    """All that must stay the same for a run to resume.

    Args:
        settings: By the names that an error gives them.
        data: As ``tb.sample`` took them.
        template: For its scheduler.
    """

    def __init__(self, settings: dict[str, Any], data: Any, template: Template) -> None:
        self._settings, self._data = settings, data
        self._template, self._schedule = template, _Schedule(template, seed=0)
        self._digests = {name: digest(value) for name, value in settings.items()}
        self._digests["data"], self._items = digest(outline(data)), digest_of_items(data)
        self.origin = digest([self._digests, self._items])

    def state_at(self, step: int) -> dict[str, Any]:
        return {"digests": self._digests, "items": self._items, "rates": self._schedule.at(step)}

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """From the run of a checkpoint."""
        changed = self._differences(saved)
        # Chains that go through step() keep a sampler each, and the others one for all.
        were_apart = isinstance(saved["chains"]["sampler"], list)
        if were_apart != isinstance(self._settings["scheduler"], list) and "sampler" not in changed:
            changed.append("the sampler's step hooks, or a step of its own")
        return changed

    def _differences(self, saved: dict[str, Any]) -> list[str]:
        rates = self._schedule.at(step := saved["chains"]["steps_taken"])
        if "rates" not in saved:
            return self._differences_in_format_1(saved, step)
        digests = self._digests | {"scheduler": digest(self._scheduler_as_in(saved))}
        changed = [name for name, own in digests.items() if own != saved["digests"][name]]
        # A dataset with a random generator of its own gives other items at each reading.
        if self._items != saved["items"] and self._items == digest_of_items(self._data):
            changed.append("data")
        return list(dict.fromkeys(changed)) or self._scheduler_unless(rates, saved["rates"], step)

    def _scheduler_as_in(self, saved: dict[str, Any]) -> Any:
        """Its first state, held as that run held it: once, or for each of its chains."""
        own, theirs = self._settings["scheduler"], saved["chains"]["sampler"]
        states = own if isinstance(own, list) else [own] * (own is not None)
        if isinstance(theirs, list):
            return states if len(states) == len(theirs) else states[:1] * len(theirs)
        return states[0] if states else None

    def _scheduler_unless(self, now: list[float], then: list[float], step: int) -> list[str]:
        if _are_close(now, then):
            return []
        is_random = not _are_close(self._schedule.at(step), _Schedule(self._template, 1).at(step))
        return [] if is_random else ["scheduler"]

    def _differences_in_format_1(self, saved: dict[str, Any], step: int) -> list[str]:
        """It holds digests of a sample of the values, and the schedule's last rates alone."""
        own = self._settings | {"data": _outline_in_format_1(self._data)}
        own["scheduler"] = self._scheduler_as_in(saved)
        if changed := [n for n in own if _digest_in_format_1(own[n]) != saved["digests"][n]]:
            return changed
        if not (rates := self._schedule.last_rates()):
            return []
        sampler = saved["chains"]["sampler"]
        groups = (sampler[0] if isinstance(sampler, list) else sampler)["param_groups"]
        return self._scheduler_unless(rates, [float(group["lr"]) for group in groups], step)


def structure_of(model: nn.Module) -> list[Any]:
    """Each layer's kind and mode, and dropout's rate."""
    return [[type(m).__name__, m.training, getattr(m, "p", None)] for m in model.modules()]


class _Schedule:
    """Steps a scheduler of its own, since no state dict holds a ``LambdaLR``'s function."""

    def __init__(self, template: Template, seed: int) -> None:
        params = (param for group in template.sampler.param_groups for param in group["params"])
        sampler = copy.deepcopy(template.sampler, {id(param): param.detach() for param in params})
        for group in sampler.param_groups if sampler.fast_loop != "requests" else ():
            group["lr"] = float(group["lr"])  # As the chains have it.
        with all_seeded("schedule", seed):
            self._scheduler, self._step, self._seed = template.schedule(sampler), 0, seed
        self._groups = [] if self._scheduler is None else sampler.param_groups
        self._sums = [0.0, 0.0]

    def at(self, step: int) -> list[float]:
        """Sums over the settings so far. Unlike a hash, they allow for another machine's cosine."""
        with all_seeded("schedule", self._seed), warnings.catch_warnings():  # It sees no step().
            warnings.filterwarnings("ignore", ".*before `optimizer.step")
            while self._scheduler is not None and self._step < step:
                self._add_settings()
                self._scheduler.step()
                self._step += 1
        return [*self._sums, *self.last_rates()]

    def last_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups]

    def _add_settings(self) -> None:
        for index, group in enumerate(self._groups):
            weight = 2 + math.sin(self._step + index / 3)  # So that their order counts.
            self._sums[0] += weight * float(group["lr"])
            self._sums[1] += weight * sum(
                group.get(name) or 0 for name in ("momentum", "temperature")
            )


def _are_close(now: list[float], then: list[float]) -> bool:
    return all(math.isclose(*pair, rel_tol=1e-9) for pair in zip(now, then, strict=True))


def _outline_in_format_1(data: Any) -> Any:
    if not isinstance(data, DataLoader):
        return data[:8] if isinstance(data, list) else data
    tensors = data.dataset.tensors if isinstance(data.dataset, TensorDataset) else None
    return [data.batch_size, len(data.dataset) if isinstance(data.dataset, Sized) else 0, tensors]


def _digest_in_format_1(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(_sampled(value)).encode(), digest_size=7).digest())


def _sampled(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.detach().flatten()[:: value.numel() // 4096 | 1].tolist()
    if isinstance(value, Distribution | Transform):
        return type(value).__name__, _sampled(defining_parts(value))
    if isinstance(value, Mapping):
        return [(key, _sampled(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_sampled, value))
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__
