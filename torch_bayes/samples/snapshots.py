"""Takes a model's tensors as a draw, and runs the model on a draw without changing it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..checks import all_finite
from ..likelihoods.base import Likelihood, checked_likelihood
from ..likelihoods.storing import check_same, described

Snapshot = dict[str, Tensor]
"""One draw's tensors, named "model.…" and "likelihood.…", with tied ones only once."""

PRIOR = "prior."
"""Begins the names of a snapshot's sampled precisions."""

Result = TypeVar("Result")


class Subject(nn.Module):
    """The model and likelihood that draws are taken from."""

    def __init__(self, model: nn.Module, likelihood: Likelihood | None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
        self.model = model
        self.likelihood = None if likelihood is None else checked_likelihood(likelihood)
        # Attention masks and the like hold infinities on purpose.
        buffers = [pair for pair in self.named_buffers() if not nn.parameter.is_lazy(pair[1])]
        self._masks = {name for name, buffer in buffers if buffer.isinf().any()}

    def forward(self, function: Callable[[], Result]) -> Result:
        return function()

    def tensors(self) -> Snapshot:
        """The live parameters and persistent buffers."""
        names, own = self._names(), self.members()
        return {name: own[name] for name in names.values()}

    def members(self) -> Snapshot:
        """The live parameters and all buffers."""
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def slots(self) -> dict[str, str]:
        """The name of the member that each module's each attribute holds."""
        # Each slot is named once: torch's own untying fails to restore a module that is used twice.
        names = {id(tensor): name for name, tensor in self.members().items()}
        return {
            f"{prefix}.{local}": names[id(tensor)]
            for prefix, module in self.named_modules()
            for members in (module.named_parameters, module.named_buffers)
            for local, tensor in members(recurse=False, remove_duplicate=False)
        }

    def is_finite(self) -> bool:
        return all_finite(t for name, t in self.tensors().items() if name not in self._masks)

    def as_state_dict(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """What the model's ``load_state_dict`` takes."""
        names = ((key, name) for key, name in self._names().items() if name in snapshot)
        return {key[6:]: snapshot[name] for key, name in names if key.startswith("model.")}

    def runner(self) -> Callable[[Snapshot, Callable[[], Result]], Result]:
        """``run(snapshot, function)`` calls ``function`` with the snapshot's tensors in place."""
        live, slots = self.tensors(), self.slots()

        def run(snapshot: Snapshot, function: Callable[[], Result]) -> Result:
            cast = {name: snapshot[name].to(live[name]) for name in live.keys() & snapshot}
            tensors = {slot: cast[name] for slot, name in slots.items() if name in cast}
            return torch.func.functional_call(self, tensors, (function,), tie_weights=False)

        return run

    def description(self) -> dict[str, Any]:
        """What a file records, so that loading it into the wrong model can be refused."""
        tensors = self.tensors().items()
        return {
            "model": {name[6:]: list(t.shape) for name, t in tensors if name.startswith("model.")},
            **described(self.likelihood),
        }

    def check_matches(self, description: Mapping[str, Any], source: object) -> None:
        """Refuse draws of another model or another kind of likelihood."""
        own = self.description()
        here, there = own["model"], description["model"]
        for name in here | there:
            if here.get(name) != there.get(name):
                raise ValueError(
                    f"{source} holds draws of another model: {name} {_shape(there, name)} there, "
                    f"and {_shape(here, name)} in this one. Pass the model that was sampled."
                )
        check_same(description, self.likelihood, source)

    def _names(self) -> dict[str, str]:
        """The snapshot's name for each key of the state dict."""
        # This comes first: it makes FSDP2 put back the shards that a forward pass has gathered.
        state = self.state_dict(keep_vars=True)
        own = {id(tensor): name for name, tensor in self.members().items()}
        return {key: own[id(value)] for key, value in state.items() if id(value) in own}


def _shape(shapes: Mapping[str, list[int]], name: str) -> str:
    return f"has shape {tuple(shapes[name])}" if name in shapes else "is missing"
