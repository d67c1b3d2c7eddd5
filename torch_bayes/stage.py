"""Runs a user's model with other weights or modes, where nobody else can see them."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .batches import evaluating, tensors_in
from .replicas import Module, replica

Result = TypeVar("Result")
StandIns = dict[Tensor, Tensor]

# No replica is made while a user's own modules hold stand-ins, so only their thread sees them.
_SWAPPING = threading.RLock()
_swaps: list[None] = []


class Stage(Generic[Module]):
    """A replica of ``original`` on which functions run, each with its own stand-ins for tensors.

    Code can reach past the replica, as ``forward=lambda _, x: model(x)`` does. The first run looks
    for that, and from then on ``module`` is the original itself, with a warning. So it is from the
    start for sharded and lazy models, which manage their own weights.

    Args:
        original: It is only read.
        eval_mode: Whether to run in eval mode, or in the modes that the original has now.
        differentiable: Whether runs keep a graph for gradients.
    """

    def __init__(
        self, original: Module, *, eval_mode: bool = True, differentiable: bool = False
    ) -> None:
        self.original, self._eval_mode, self._differentiable = original, eval_mode, differentiable
        is_managed = any(map(_manages_its_weights, original.modules()))
        with _SWAPPING:
            # Whether modes are set at each run, and put back after it.
            self._switches = self._is_proven = is_managed or bool(_swaps)
            self._holder = _Holder(original if self._is_proven else replica(original))
        self._slots: dict[str, Tensor] = {}
        self._fragile: set[Tensor] = set()  # What a run may change in place.
        for prefix, module in self.module.named_modules(prefix="own"):
            self._survey(prefix, module)
        with torch.inference_mode(False), torch.enable_grad():
            tensors = () if is_managed else set(self._slots.values())
            self._stand_ins = {
                own: self._stand_in(own)
                for own in tensors
                if own.requires_grad or own in self._fragile
            }
        if eval_mode and not self._switches:
            self.module.eval()

    @property
    def module(self) -> Module:
        return cast(Module, self._holder.own)

    def another(self) -> Module:
        """After a run: a new replica with the original's own tensors, if one serves."""
        if self.module is self.original:
            return self.original
        with _SWAPPING:
            return replica(self.original)

    def run(
        self, function: Callable[[Module], Result], values: Mapping[Tensor, Tensor] | None = None
    ) -> Result:
        """``function(module)``, with ``values`` for those of its tensors. Neither changes.

        The result must hold the model's output, as itself or in a tuple.
        """
        with contextlib.nullcontext() if self._is_proven else torch.inference_mode(False):
            given = (values or {}).items()
            stand_ins = self._stand_ins | {t: v.to(t, copy=t in self._fragile) for t, v in given}
            if not self._is_proven and (first := self._watched(function, stand_ins)):
                return first[0]
        with torch.set_grad_enabled(self._differentiable):
            return self._call(function, stand_ins)

    def _survey(self, prefix: str, module: nn.Module) -> None:
        params = dict(module.named_parameters(prefix, recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(prefix, recurse=False, remove_duplicate=False))
        self._slots |= params | buffers
        self._fragile.update(buffers.values())
        # A layer's own train() may merge adapters into its weights, and max_norm rescales them.
        switches = (type(module).train, type(module).eval) != (nn.Module.train, nn.Module.eval)
        if switches or vars(module).get("max_norm") is not None:
            self._fragile.update(params.values())
        self._switches |= switches

    def _stand_in(self, own: Tensor) -> Tensor:
        value = own.view_as(own) if self._differentiable and own.requires_grad else own.detach()
        return value.clone() if own in self._fragile else value

    def _call(self, function: Callable[[Module], Result], stand_ins: StandIns) -> Result:
        def call(module: Module) -> Result:
            switching = self._eval_mode and self._switches
            with evaluating(module) if switching else contextlib.nullcontext():
                return function(module)

        placed = {slot: stand_ins[own] for slot, own in self._slots.items() if own in stand_ins}
        with swapping() if placed and self.module is self.original else contextlib.nullcontext():
            # Each slot is named once: torch's own untying fails on a module that is used twice.
            return torch.func.functional_call(self._holder, placed, (call,), tie_weights=False)

    def _watched(self, function: Callable[[Module], Result], stand_ins: StandIns) -> list[Result]:
        """The result, or nothing if the function must run again.

        With autograd on, and no stand-in that needs a gradient, a pass builds no graph and costs no
        more. One that reaches the original's parameters does, and that graph leads to them.
        """
        self._is_proven, random_state = True, torch.get_rng_state()
        try:
            with torch.enable_grad():
                result = self._call(function, stand_ins)
        except RuntimeError as error:
            if self._differentiable or "grad" not in str(error):  # As numpy() refuses a graph.
                raise
            return []
        if not (outputs := [tensor for tensor in tensors_in(result) if tensor.requires_grad]):
            return [result]
        if _leaves(outputs, stand_ins).isdisjoint(self.original.parameters()):
            return [result] if self._differentiable else []
        torch.set_rng_state(random_state)  # The original has run in its own modes.
        for buffer in self._stand_ins.keys() & self.original.buffers():
            buffer.detach().copy_(self._stand_ins[buffer])
        warnings.warn(
            "The forward pass reaches the model's layers through a global name or another object, "
            "so weights and modes are swapped into the model itself, and no other thread may use "
            "it meanwhile. Have forward= call the model that it is given, and layers use self.",
            stacklevel=2,
        )
        self._holder, self._switches = _Holder(self.original), True
        return []


@contextlib.contextmanager
def swapping() -> Iterator[None]:
    """For as long as a user's own modules hold stand-ins. Other threads' predictions wait."""
    with _SWAPPING:
        _swaps.append(None)
        try:
            yield
        finally:
            _swaps.pop()


class _Holder(nn.Module):
    def __init__(self, own: nn.Module) -> None:
        super().__init__()
        self.own = own

    def forward(self, function: Callable[[Any], Result]) -> Result:
        return function(self.own)


def _manages_its_weights(module: Any) -> bool:
    kind = type(module)
    is_sharded = hasattr(kind, "unshard") or kind.__name__ == "FullyShardedDataParallel"
    return is_sharded or (issubclass(kind, LazyModuleMixin) and module.has_uninitialized_params())


def _leaves(outputs: list[Tensor], stand_ins: StandIns) -> set[Tensor]:
    """The tensors that the outputs' gradients would reach, other than through a stand-in."""
    seen = {None, *(tensor.grad_fn for tensor in stand_ins.values())}
    waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
    leaves = set(outputs)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            leaves.update([node.variable] if hasattr(node, "variable") else ())
    return leaves
