"""Many chains as one batch: every weight, buffer and momentum gains a first axis of chains."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..batches import Batch
from ..kernels import stream_keys
from ..randomness import seeded
from ..samplers.stochastic_gradient import StochasticGradientSampler
from ..samples.snapshots import Snapshot
from .compiling import Function, Level, accelerated, fall_back, restoring
from .minibatches import Minibatches
from .objective import Objective
from .plan import plan, rules_at
from .replay import Replay

MakeScheduler = Callable[[StochasticGradientSampler], LRScheduler]


class Chains:
    """Chain c moves as ``template`` would with ``chain`` raised by c, on its own minibatches.

    Args:
        objective: The loss.
        template: A sampler on the model's own parameters. A copy of it moves the stacks.
        scheduler: Builds a scheduler on that copy.
        stacks: The sampled parameters and the buffers, each shaped (chain, …).
        minibatches: The data.
        level, required: How far to compile the step, and whether a failure to do so raises.
    """

    def __init__(
        self,
        objective: Objective,
        template: StochasticGradientSampler,
        scheduler: MakeScheduler | None,
        stacks: Snapshot,
        minibatches: Minibatches,
        level: Level,
        required: bool,
    ) -> None:
        self.objective, self.stacks, self.minibatches = objective, stacks, minibatches
        params = dict(objective.subject.named_parameters())
        self.weights = {name: stack for name, stack in stacks.items() if name in params}
        self.buffers = {name: stack for name, stack in stacks.items() if name not in params}
        first = next(iter(self.weights.values()))
        self.count, self.device, self.steps_taken = len(first), first.device, 0

        stand_ins = {id(p): self.weights.get(name, p.detach()) for name, p in params.items()}
        self.sampler = copy.deepcopy(template, stand_ins)
        self._keys = self._adapt_sampler()
        self.scheduler = None if scheduler is None else scheduler(self.sampler)
        if not isinstance(self.scheduler, LRScheduler | None):
            raise TypeError(f"scheduler must return a torch scheduler, not {self.scheduler!r}.")
        self.sampler.step()  # Moves nothing, but a scheduler warns unless it has seen one.

        self._level, self._required = level, required
        self._gradients: Function | None = None
        self._replay = Replay(self.device, required=required)

    def advance(self, count: int) -> float:
        """Take ``count`` steps. Returns the weight of a draw taken now."""
        for block in self.minibatches.take(self.steps_taken, count):
            planned = plan(self.sampler, self.scheduler, self.steps_taken, block.steps)
            if block.unusual is not None:
                grads = self._in_turn([batch.to(self.device) for batch in block.unusual])
                self._move(grads, planned.numbers.to(self.device), planned.rules.to(self.device), 0)
            else:
                if self._gradients is None:
                    self._gradients = self._fastest([t[0].to(self.device) for t in block.tensors])
                inputs = [planned.numbers, planned.rules, *block.tensors]
                self._replay(self._take_steps, inputs, block.steps)
            self.steps_taken += block.steps
        return planned.draw_weights[-1]

    def diverged(self) -> list[int]:
        """The chains that hold a weight that is NaN or infinite."""
        rows = (stack.view(self.count, -1) for stack in self.weights.values() if stack.numel())
        extremes = torch.stack([end for row in rows for end in row.aminmax(dim=1)])
        return (~extremes.isfinite().all(0)).nonzero().flatten().tolist()

    def state_dict(self) -> dict[str, Any]:
        self.sampler.set_steps_taken(self.steps_taken)
        return {
            "steps_taken": self.steps_taken,
            "stacks": self.stacks,
            "sampler": self.sampler.state_dict(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only before the first step: a graph would go on with the tensors that it captured."""
        self.steps_taken = state["steps_taken"]
        for name, stack in self.stacks.items():
            stack.copy_(state["stacks"][name])
        self.sampler.load_state_dict(state["sampler"])
        self._adapt_sampler()
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])

    def _adapt_sampler(self) -> dict[Tensor, Tensor]:
        """Put its settings where planned steps need them, and return each stack's noise keys."""
        keys, indices = {}, itertools.count()
        for group in self.sampler.param_groups:
            group["lr"] = float(group["lr"])
            for name in ("weight_decay", "prior_precision"):
                if isinstance(group[name], Tensor):
                    group[name] = group[name].to(self.device)
            chains = range(group["chain"], group["chain"] + self.count)
            for stack in group["params"]:
                keys[stack] = stream_keys(group["seed"], chains, next(indices), self.device)
        return keys

    def _take_steps(self, numbers: Tensor, rules: Tensor, *tensors: Tensor) -> list[Tensor]:
        assert self._gradients is not None
        for step in range(len(numbers)):
            self._move(self._gradients(*(t[step] for t in tensors)), numbers, rules, step)
        return []

    def _move(self, grads: Sequence[Tensor], numbers: Tensor, rules: Tensor, step: int) -> None:
        for stack, grad in zip(self.weights.values(), grads, strict=True):
            stack.grad = grad
        number = int(numbers[step]) if numbers.is_cpu else numbers[step]
        self.sampler.move(rules_at(rules, step), number, self._keys)
        for stack in self.weights.values():
            stack.grad = None

    def _fastest(self, example: list[Tensor]) -> Function:
        """The quickest way to the gradients that suits the model."""
        eager, capturing = self._one_by_one, self._replay.capturing
        self._replay.capturing = False
        # Trials must not use up the block's random numbers: a resumed run has them elsewhere.
        with restoring(self.buffers.values()), seeded("trial", device=self.device):
            if self.count > 1:
                try:
                    self._batched(*example)
                except Exception as error:  # A model can fail to batch in any way.
                    problem = "The model cannot be batched with torch.func.vmap"
                    fall_back(problem, error, "Its chains run in turn", required=self._required)
                    return eager
                eager = self._batched
            if self._level is Level.EAGER:
                return eager
            fast = accelerated(self._batched, example, self._level, required=self._required)
        self._replay.capturing = capturing and fast is not None
        return eager if fast is None else fast

    def _batched(self, *tensors: Tensor) -> list[Tensor]:
        def gradients(weights: Snapshot, buffers: Snapshot, own: list[Tensor]) -> list[Tensor]:
            return self.objective.by_transform(weights, buffers, self.minibatches.batch(own))[0]

        if self.count == 1:  # Plain matrix products are quicker than batches of one.
            grads = [g[None] for g in gradients(*self._chain(0), [t[0] for t in tensors])]
        else:
            over_chains = torch.func.vmap(gradients, randomness="different")
            grads = over_chains(self.weights, self.buffers, list(tensors))
        return [grad.contiguous() for grad in grads]

    def _one_by_one(self, *tensors: Tensor) -> list[Tensor]:
        own = ([tensor[chain] for tensor in tensors] for chain in range(self.count))
        return self._in_turn(list(map(self.minibatches.batch, own)))

    def _in_turn(self, batches: list[Batch]) -> list[Tensor]:
        grads = [
            self.objective.by_autograd(*self._chain(chain), batch)[0]
            for chain, batch in enumerate(batches)
        ]
        if self.count == 1:  # Stacking would copy.
            return [grad[None] for grad in grads[0]]
        return [torch.stack(each) for each in zip(*grads, strict=True)]

    def _chain(self, chain: int) -> tuple[Snapshot, Snapshot]:
        """Views of one chain's weights and buffers."""
        weights = {name: stack[chain] for name, stack in self.weights.items()}
        return weights, {name: stack[chain] for name, stack in self.buffers.items()}
