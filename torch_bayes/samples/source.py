"""Which of a model's tensors a draw stores, and under which names."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import shards
from ..distributed.ranks import Ranks, all_finite_everywhere, ranks_sharding
from ..likelihoods.base import Likelihood
from ..models.layers import Layers, check_same_layers, layers_of
from ..models.wrappers import plain_names, unwrapped
from .snapshots import Snapshot, Subject

Digests = dict[str, int]

_SLICE = 1 << 18


class Source(Subject):
    """A subject whose names are the plain model's, and whose fixed weights stay out of draws."""

    _layers: Layers | None = None  # As they were at the first draw.

    def __init__(self, model: nn.Module, likelihood: Likelihood | None) -> None:
        super().__init__(unwrapped(model), likelihood)
        self._masks = set(map(plain_names(self), self._masks))
        #: A digest of each parameter that the draws leave out, as it was when they were taken.
        self.fixed: Digests = {}

    @property
    def sharding(self) -> Ranks:
        return ranks_sharding(self.tensors().values())

    def members(self) -> Snapshot:
        plain = plain_names(self)
        return {plain(name): tensor for name, tensor in super().members().items()}

    def stored(self) -> Snapshot:
        """The live tensors that a draw holds."""
        return {name: t for name, t in self.tensors().items() if name not in self.fixed}

    def plain_state(self) -> dict[str, Any]:
        """The model's state dict, as it would be with no wrapper anywhere."""
        state, plain = self.model.state_dict(), plain_names(self.model)
        for key in list(state):  # In place, which keeps the modules' versions that it notes.
            state[plain(key)] = state.pop(key)
        return state

    def is_finite(self) -> bool:
        return all_finite_everywhere(t for n, t in self.stored().items() if n not in self._masks)

    def description(self) -> dict[str, Any]:
        self._layers = self._layers or layers_of(self.model)
        return super().description() | {"fixed": self.fixed, "layers": self._layers}

    def check_matches(self, description: Mapping[str, Any], source: object) -> None:
        super().check_matches(description, source)
        if description.get("layers") is not None:
            check_same_layers(description["layers"], self.model, source)

    def unmoved(self, moved: Container[Tensor] | None = None) -> list[str]:
        """The model's parameters that are frozen or not among ``moved``, unless all of them are."""
        params = {
            name: tensor
            for name, tensor in self.tensors().items()
            if name.startswith("model.") and isinstance(tensor, nn.Parameter)
        }
        names = [
            name
            for name, param in params.items()
            if not param.requires_grad or (moved is not None and param not in moved)
            if not nn.parameter.is_lazy(param)
        ]
        return names if len(names) < len(params) else []

    def digests(self, names: Iterable[str]) -> Digests:
        """The same for any sharding, device, or float type that holds the values."""
        if not (names := list(names)):
            return {}
        live = self.tensors()
        own = [_shard_digest(live[name]) for name in names]
        gathered = ranks_sharding(live[name] for name in names).gather(own)
        # Replicas give equal pairs, which the set counts once.
        totals = (sum(part for _, part in set(parts)) for parts in zip(*gathered, strict=True))
        return {name: total % 2**63 for name, total in zip(names, totals, strict=True)}

    def fix(self, earlier: Mapping[str, int]) -> None:
        """Leave out of draws those parameters that still have their ``earlier`` digests."""
        self.fixed = {
            name: now for name, now in self.digests(earlier).items() if now == earlier[name]
        }

    def check_fixed(self) -> None:
        for name, digest in self.digests(self.fixed).items():
            if digest != self.fixed[name]:
                raise ValueError(
                    f"These draws leave out {len(self.fixed)} parameters that were not sampled, "
                    f"and the model's {name.removeprefix('model.')} is not what it was when they "
                    "were taken. Load the weights that it had then. If such weights are meant to "
                    'change between draws, collect into Samples(model, keep="all").'
                )

    def check_runs_here(self) -> None:
        if self.sharding.groups:
            raise TypeError(
                "A sharded model cannot run on a draw. Build the plain model, and open the draws "
                "with tb.Samples.load(path, plain_model)."
            )
        self.check_fixed()

    def _names(self) -> dict[str, str]:
        plain = plain_names(self)
        return {plain(key): name for key, name in super()._names().items()}


def _shard_digest(tensor: Tensor) -> tuple[int, int]:
    """Where this rank's elements begin, and Σᵢ (2i + 1)·bitsᵢ over them, which adds over shards."""
    start, flat = shards.start_of(tensor), shards.local(tensor).detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    odd = torch.arange(1, 2 * min(_SLICE, len(flat)) + 1, 2, device=flat.device)
    total = odd.new_zeros(())
    for index, part in enumerate(flat.split(_SLICE)):
        bits = part.float().view(torch.int32) if part.is_floating_point() else part
        total += (odd[: len(part)] + 2 * (start + index * _SLICE)).mul_(bits).sum()
    return start, int(total)
