"""The step that stochastic-gradient samplers share: gather tensors, and hand them to a kernel."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ..distributed import shards
from ..kernels import Coefficient, Rule, Update, UpdateKernel, choose_kernel, reference, stream_key
from . import bounds, groups, working
from .groups import Group
from .one_gradient import OneGradientSampler

# The state that kernels read, which has its parameter's shape.
_SHAPED = ("momentum", "friction", "square_average", "master", "prior_mean")


def sqrt(value: Coefficient) -> Coefficient:
    return value.sqrt() if isinstance(value, Tensor) else math.sqrt(value)


class KernelMove(NamedTuple):
    #: The parameter, or this rank's shard of it.
    param: Tensor
    state: dict[str, Any]
    kernel: UpdateKernel
    update: Update


class StochasticGradientSampler(OneGradientSampler):
    """A sampler whose step is one kernel update, with coefficients given by ``_rule``."""

    fast_loop: ClassVar[Literal["planned", "requests"] | None] = "planned"

    def _rule(self, group: Group, lr: Coefficient, num_data: int, temperature: float) -> Rule:
        raise NotImplementedError

    def _checked_settings(self, group: Group) -> Group:
        if group["fused"] not in (None, True, False):
            raise ValueError(f"fused must be None, True or False, but is {group['fused']!r}.")
        if group["fused"]:
            for param in group.get("params", ()):
                choose_kernel(param.device, True)
        bounds.check_start(group)
        own = {"bounds": bounds.of(group)} if "bounds" in group else {}
        return super()._checked_settings(group) | own

    def rules(self) -> list[Rule]:
        """Each group's coefficients, from its settings as they are now."""
        return [self._rule_at(group, groups.learning_rate(group)) for group in self.param_groups]

    def move(
        self, rules: Sequence[Rule], step: int | Tensor, keys: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """The update alone, for loops that plan their steps ahead: no hook, count or check.

        Args:
            rules: What ``rules`` gave for this step, as numbers or as tensors on the device.
            step: The step's number, which keys its noise.
            keys: The ``stream_keys`` of parameters that hold several chains on their first axis.
        """
        self.padding_rows.settle(self._gradients)
        self._apply(self._gather(rules, keys), step)

    def state_of(self, param: Tensor) -> dict[str, Any]:
        """With its buffers made, for a loop that gives them to the kernel itself."""
        return self._state_of(param)

    def set_steps_taken(self, count: int) -> None:
        """Record the steps that ``move`` has made."""
        for state in self.state.values():
            state["step"] = count

    def _rule_at(self, group: Group, lr: Coefficient) -> Rule:
        temperature = 0.0 if group.get("exploring") else groups.temperature(group)
        return self._rule(group, lr, groups.num_data(group), temperature)

    def _advance(self) -> None:
        rules: list[Rule | None] = []
        count_on = None
        for group in self.param_groups:
            if (lr := groups.lr_on_device(group)) is not None:
                rules.append(self._rule_at(group, lr.double().clamp(min=0).reshape(())))
                count_on = lr.device
            else:
                rule = self._rule_at(group, rate := groups.learning_rate(group))
                rules.append(rule if rate > 0 else None)
        # Gathering comes first, so that a bad setting in any group leaves every weight as it was.
        if not (moves := self._gather(rules)):
            return
        self._meet_ranks(with_gradients=True)
        step = self._count_step(count_on, moves[0].param.is_cuda)
        self._look(self._gradients)
        self._end_step([move.state for move in moves], step, self._apply(moves, step))

    def _count_step(self, device: torch.device | None, is_cuda: bool) -> int | Tensor:
        """This step's number. It lives on the device if lr does, so that a CUDA graph counts on."""
        if device is not None:
            for state in self.state.values():
                if isinstance(state["step"], Tensor):
                    return state["step"].add_(1)
        if is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "Each replay of this CUDA graph would draw the same noise. Build the sampler with "
                'lr=torch.tensor(lr, device="cuda"), which keeps its step count on the GPU too, '
                "and take one step before capturing."
            )
        if (step := self.steps_taken + 1) == 1:
            for group in self.param_groups:
                bounds.check_start(group)
            self._record_origin()
        return step if device is None else torch.full((), step, device=device)

    def _gather(
        self, rules: Sequence[Rule | None], keys: Mapping[Tensor, Tensor] | None = None
    ) -> list[KernelMove]:
        moves, first_index = [], 0
        for group, rule in zip(self.param_groups, rules, strict=True):
            decay, mirrors = groups.weight_decay(group), bounds.of(group)
            for index, param in enumerate(group["params"], first_index):
                if param.grad is None:
                    self._note_missing_gradient(param)
                    continue
                state = self._state_of(param)
                if rule is not None:
                    key = keys[param] if keys else stream_key(group["seed"], group["chain"], index)
                    own, update = _update_of(param, state, decay, rule, key)
                    if mirrors is not None:
                        update = update._replace(bounds=mirrors)
                    device = "cpu" if param.is_cpu else param.device  # The first is quicker.
                    moves.append(
                        KernelMove(own, state, choose_kernel(device, group["fused"]), update)
                    )
            first_index += len(group["params"])
        return moves

    def _apply(self, moves: list[KernelMove], step: int | Tensor) -> bool:
        """Returns False if a kernel saw a position that is not finite."""
        updates: defaultdict[UpdateKernel, list[Update]] = defaultdict(list)
        for move in moves:
            updates[move.kernel].append(move.update)
        held = self.padding_rows.saved(self.state) if self.padding_rows.rows else ()
        finite = [kernel(batch, step) for kernel, batch in updates.items()]
        for param, _, _, update in moves:
            if update.position is not param and update.rounded is None:
                param.detach().copy_(update.position)
        for row, value in held:  # Their momenta go on, and so keep the kinetic temperature right.
            row.copy_(value)
        torch.clear_autocast_cache()  # Or an enclosing autocast block would keep the old weights.
        return all(finite)


def _update_of(
    param: Tensor, state: dict[str, Any], decay: float | Tensor, rule: Rule, key: int | Tensor
) -> tuple[Tensor, Update]:
    """This rank's part of a parameter, and its update in the form that kernels take."""
    assert param.grad is not None
    grad, start, kept = param.grad, 0, state
    if shards.is_sharded(param):
        working.conform(state, _SHAPED, param)
        kept = {name: shards.local(t) for name, t in state.items() if name in _SHAPED}
        if isinstance(decay, Tensor):
            decay = shards.local(shards.placed_like(decay.expand(param.shape), param))
        grad, start = shards.local(shards.placed_like(grad, param)), shards.start_of(param)
        param = shards.local(param)

    is_16_bit = param.itemsize < 4
    if isinstance(decay, float) and _is_ready(param, grad, kept):
        position, rounded = (kept["master"], param) if is_16_bit else (param, None)
        return param, Update(
            position, grad, kept.get("momentum"), decay, rule, key, rounded, start, *_others(kept)
        )

    with torch.no_grad():
        working.conform(kept, _SHAPED, param)
        working.check_shape(grad, param)
        position = reference.follow(kept["master"], param) if is_16_bit else param.contiguous()
        grad = grad.to_dense().to(position)
        if isinstance(decay, Tensor):
            offset = position - kept["prior_mean"] if "prior_mean" in kept else position
            grad, decay = grad.addcmul(decay.to(position).expand_as(position), offset), 0.0
    grad, momentum = grad.contiguous(), kept.get("momentum")
    return param, Update(position, grad, momentum, decay, rule, key, None, start, *_others(kept))


def _others(state: dict[str, Any]) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return state.get("square_average"), state.get("friction"), state.get("prior_mean")


def _is_ready(param: Tensor, grad: Tensor, state: dict[str, Any]) -> bool:
    """Whether a kernel can take the tensors as they are, which is the usual case.

    Kernels work on raw memory, and the model may have been cast, moved or resized at any time.
    """
    device, shape = param.device, param.shape
    buffers = [(state[name], working.type_of(param)) for name in _SHAPED if name in state]
    for other, dtype in ((grad, param.dtype), *buffers):
        if other.dtype is not dtype or other.device != device or other.shape != shape:
            return False
        if other.layout is not torch.strided or not other.is_contiguous():
            return False
    return param.is_contiguous()
