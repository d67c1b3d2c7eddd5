"""Stochastic-gradient chains: every weight, buffer and momentum gains a first axis of chains."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..compiling.effort import Effort, fastest
from ..compiling.objective import Objective
from ..compiling.plan import plan, rules_at
from ..compiling.replay import Replay
from ..compiling.tracing import Function, over_chains, restoring
from ..data.batches import Batch
from ..data.minibatches import Minibatches
from ..devices import host_float64, placed, wide_device
from ..kernels import stream_keys
from ..randomness import seeded
from ..samplers import bounds, groups
from ..samplers.padding import has_gradient
from ..samplers.stochastic_gradient import StochasticGradientSampler
from ..samples.collecting import Report, identity, sampled_precisions
from ..samples.snapshots import Snapshot
from .chains import Chains
from .hierarchy import NOISE, Hierarchy, Outputs
from .template import Template


class GradientChains(Chains):
    """One sampler moves the stacks, and each chain has its own minibatches."""

    def __init__(
        self,
        objective: Objective,
        template: Template,
        stacks: Snapshot,
        device: torch.device,
        minibatches: Minibatches,
        outputs: Outputs,
        effort: Effort,
    ) -> None:
        super().__init__(objective, template, stacks, device)
        self.minibatches, self.most_steps = minibatches, minibatches.most_steps
        template.sampler.keep_padding(objective.subject)
        self.sampler = cast(StochasticGradientSampler, self._sampler_on(self.weights))
        for group in self.sampler.param_groups:
            bounds.check_start(group)
        # These never step. Their groups hold each chain's precisions, for Gibbs to draw.
        self._holders = [] if template.gibbs is None else self._samplers_on_rows()
        self._decays: dict[Tensor, Tensor] = {}
        if template.gibbs is not None:
            self.hierarchy = Hierarchy(template.gibbs, self._holders, stacks.get(NOISE), outputs)
            self._follow_hierarchy()
        self._keys = self._adapt_sampler()
        #: The tables whose padding row has turned out to have a gradient; None until one comes.
        self._tied: list[str] | None = None
        self.scheduler = template.schedule(self.sampler)
        self.sampler.step()  # Moves nothing, but a scheduler warns unless it has seen one.

        self._effort, self._draw_weight = effort, 0.0
        self._gradients: Function | None = None
        self._replay = Replay(device, required=effort.required)

    def reports(self, chains: Sequence[int]) -> dict[int, Report]:
        reports = {}
        for chain in chains if self._draw_weight > 0 else ():
            precisions = sampled_precisions(self._holders[chain]) if self._holders else {}
            run = identity(self.sampler, chain)[0]
            reports[chain] = Report(run, self._draw_weight, {}, precisions)
        return reports

    def state_dict(self) -> dict[str, Any]:
        self.sampler.set_steps_taken(self.steps_taken)
        state = super().state_dict() | ({"tied": self._tied} if self._tied else {})
        return state | {
            "sampler": self.sampler.state_dict(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "precisions": [holder.state_dict() for holder in self._holders],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.sampler.load_state_dict(state["sampler"])
        self._adapt_sampler()
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        for holder, saved in zip(self._holders, state["precisions"], strict=True):
            holder.load_state_dict(saved)
        if "tied" in state:  # A Gibbs step may come before the next gradient.
            self._release(state["tied"])
        self._follow_hierarchy()

    def _take(self, count: int) -> None:
        for block in self.minibatches.take(self.steps_taken, count):
            planned = plan(self.sampler, self.scheduler, self.steps_taken, block.steps)
            if block.unusual is not None:
                grads = self._in_turn([batch.to(self.device) for batch in block.unusual])
                place = wide_device(self.device)
                self._move(grads, planned.numbers.to(place), planned.rules.to(place), 0)
            else:
                if self._gradients is None:
                    self._gradients = self._fastest([t[0].to(self.device) for t in block.tensors])
                own = planned.numbers, planned.rules
                self._replay(self._take_steps, block.tensors, block.steps, own)
            self.steps_taken += block.steps
        self._draw_weight = planned.draw_weights[-1]

    def _has_just_explored(self) -> bool:
        return self.sampler.explored

    def _follow_hierarchy(self) -> None:
        """A group has one weight decay, so each chain's own goes into its gradient instead."""
        stacks = set(self.weights.values())
        for index, group in enumerate(self.sampler.param_groups):
            if not (self._holders and group.get("gibbs")):
                continue
            group |= {"weight_decay": 0.0, "prior_precision": None}
            each = (groups.weight_decay(holder.param_groups[index]) for holder in self._holders)
            decays = torch.stack([host_float64(d) for d in each])
            for stack in stacks.intersection(group["params"]):
                shape = (self.count, *[1] * (stack.ndim - decays.ndim), *decays.shape[1:])
                if stack not in self._decays:
                    wide = torch.promote_types(stack.dtype, torch.float32)
                    self._decays[stack] = stack.new_empty(shape, dtype=wide)
                    stack.grad_dtype = None  # In 16 bits the sum would lose the prior's part.
                self._decays[stack].copy_(decays.view(shape))  # In place, for a CUDA graph.

    def _adapt_sampler(self) -> dict[Tensor, Tensor]:
        """Put its settings where planned steps need them, and return each stack's noise keys."""
        keys, indices = {}, itertools.count()
        for group in self.sampler.param_groups:
            group["lr"] = float(group["lr"])
            for name in ("weight_decay", "prior_precision"):
                if isinstance(group[name], Tensor):
                    group[name] = placed(group[name], self.device)
            chains = range(group["chain"], group["chain"] + self.count)
            for stack in group["params"]:
                keys[stack] = stream_keys(
                    group["seed"], chains, next(indices), wide_device(self.device)
                )
        return keys

    def _take_steps(self, numbers: Tensor, rules: Tensor, *tensors: Tensor) -> list[Tensor]:
        assert self._gradients is not None
        for step in range(len(numbers)):
            self._move(self._gradients(*(t[step] for t in tensors)), numbers, rules, step)
        return []

    def _move(self, grads: Sequence[Tensor], numbers: Tensor, rules: Tensor, step: int) -> None:
        if self._tied is None:
            self._find_tied(grads)
        for stack, grad in zip(self.weights.values(), grads, strict=True):
            if (decay := self._decays.get(stack)) is not None:
                mean = self.sampler.mean_of(stack)
                grad = grad.addcmul(decay, stack if mean is None else stack - mean)
            stack.grad = grad
        number = int(numbers[step]) if numbers.is_cpu else numbers[step]
        self.sampler.move(rules_at(rules, step), number, self._keys)
        for stack in self.weights.values():
            stack.grad = None

    def _find_tied(self, grads: Sequence[Tensor]) -> None:
        rows, pairs = self.sampler.padding_rows.rows, zip(self.weights.items(), grads, strict=True)
        self._release([n for (n, w), grad in pairs if w in rows and has_gradient(grad, rows[w])])

    def _release(self, tied: list[str]) -> None:
        self._tied, tables = tied, {self.weights[name] for name in tied}
        samplers = [self.sampler, *self._holders]
        params = ([p for group in s.param_groups for p in group["params"]] for s in samplers)
        for copies in zip(*params, strict=True):
            if copies[0] in tables:
                for sampler, param in zip(samplers, copies, strict=True):
                    sampler.padding_rows.release(param)

    def _fastest(self, example: list[Tensor]) -> Function:
        """The quickest way to the gradients that suits the model."""
        # Trials must not use up the block's random numbers: a resumed run has them elsewhere.
        with restoring(self.buffers.values()), seeded("trial", device=self.device):
            function, is_fixed = fastest(self._batched, example, self.count, self._effort)
        self._replay.capturing &= is_fixed
        return self._one_by_one if function is None else function

    def _batched(self, *tensors: Tensor) -> list[Tensor]:
        def gradients(weights: Snapshot, buffers: Snapshot, own: list[Tensor]) -> list[Tensor]:
            return self.objective.by_transform(weights, buffers, self.minibatches.batch(own))[0]

        grads = over_chains(gradients, self.count)(self.weights, self.buffers, list(tensors))
        return [grad.contiguous() for grad in grads]

    def _one_by_one(self, *tensors: Tensor) -> list[Tensor]:
        own = ([tensor[chain] for tensor in tensors] for chain in range(self.count))
        return self._in_turn(list(map(self.minibatches.batch, own)))

    def _in_turn(self, batches: list[Batch]) -> list[Tensor]:
        grads = [
            self.objective.by_autograd(*self.own_tensors(chain), batch)[0]
            for chain, batch in enumerate(batches)
        ]
        if self.count == 1:  # Stacking would copy.
            return [grad[None] for grad in grads[0]]
        return [torch.stack(each) for each in zip(*grads, strict=True)]
