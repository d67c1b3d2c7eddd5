"""What samplers that take one gradient a step share, whether their update is fused or plain."""

import warnings
from collections.abc import Callable
from typing import Any, Self, overload

import torch
from torch import Tensor

from . import groups
from .base import Loss, Sampler
from .scaler import refuse_scaled_closure

# The state that has its parameter's shape, and the value at which each buffer starts.
_STARTS = {"momentum": 0.0, "friction": 0.0, "square_average": 1.0}
_SHAPED = (*_STARTS, "master")


class OneGradientSampler(Sampler):
    """Its ``step`` calls any closure, and leaves the rest to ``_advance``."""

    _holds_padding = True

    @property
    def draw_weight(self) -> float:
        """The integrator's step, up to a constant (the largest, if groups differ).

        It is 0, so that nothing is collected, while the sampler adapts or explores.
        """
        return self.weight_at(self.steps_taken)

    def weight_at(self, step: int) -> float:
        """``draw_weight`` after that step, if it is taken with the present settings."""
        if any(group.get("exploring") for group in self.param_groups):
            return 0.0
        return max(map(groups.learning_rate, self.param_groups))

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Move every parameter that has a gradient, and return the closure's loss if there is one.

        A step in which nothing moves, for want of gradients or at lr = 0, is not counted.
        """
        loss = None
        if closure is not None:
            refuse_scaled_closure()
            with torch.enable_grad():
                loss = closure()
        self._advance()
        return loss

    def spread_over(self, group: Any = None, *, local_data: int | None = None) -> Self:
        if local_data is not None:
            raise ValueError(
                f"{type(self).__name__} takes the gradient as you or DDP have averaged it, and "
                "cannot weigh it by local_data. Give the ranks equal shares of the data."
            )
        return super().spread_over(group)

    def note_phase(self) -> None:
        """Remember whether this step explores, before a scheduler moves on to the next."""
        for group in self.param_groups:
            if "exploring" in group:
                group["explored"] = group["exploring"]

    def _advance(self) -> None:
        raise NotImplementedError

    def _state_of(self, param: Tensor) -> dict[str, Any]:
        state = self.state[param]
        state.setdefault("step", 0)
        for name in self.buffer_names:
            if name not in state:
                state[name] = _working_copy(param).fill_(_STARTS[name])
        # Even at lr = 0: a distributed checkpoint restores only the state that such a step makes.
        if param.itemsize < 4 and "master" not in state:
            state["master"] = _working_copy(param)
        return state

    def _note_missing_gradient(self, param: Tensor) -> None:
        step = self.state.get(param, {}).get("step")
        has_moved = isinstance(step, Tensor) or step
        if has_moved and param.requires_grad and any(p.grad is not None for p in self.state):
            warnings.warn(
                "A parameter that is being sampled has no gradient in this step. It is skipped, as "
                "in SGD, so its prior and noise act too rarely and its posterior comes out too "
                "narrow. Call zero_grad(set_to_none=False), or set its requires_grad to False.",
                stacklevel=6,
            )


def _working_type(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def _working_copy(param: Tensor) -> Tensor:
    layout = torch.contiguous_format
    return param.detach().to(_working_type(param), copy=True, memory_format=layout)


def _conform(state: dict[str, Any], param: Tensor) -> None:
    """Let the state follow a parameter that has been cast or moved."""
    for name in _SHAPED:
        if name in state:
            _check_shape(state[name], param)
            state[name] = state[name].to(param.device, _working_type(param)).contiguous()


def _check_shape(tensor: Tensor, param: Tensor) -> None:
    if tensor.shape != param.shape:
        raise ValueError(
            f"A parameter has shape {tuple(param.shape)}, but its gradient or momentum has "
            f"{tuple(tensor.shape)}. Build a new sampler after resizing a parameter."
        )
