"""Chains of the Metropolis family: a sampler for each, and one batch for all their evaluations."""

import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..compiling.objective import Objective
from ..compiling.tracing import Level
from ..data.batches import Batch
from ..samplers import groups
from ..samplers.metropolis import starting
from ..samplers.metropolis.base import MetropolisSampler
from ..samplers.metropolis.integrator import LEAPFROG
from ..samplers.metropolis.metric import Metric
from ..samplers.metropolis.requests import Asking, Request, Trajectory, Visit
from ..samplers.metropolis.target import Point, Target
from ..samples.collecting import Report, identity, sampled_precisions
from ..samples.snapshots import Snapshot
from .chains import SeparateChains
from .hierarchy import NOISE, Hierarchy, Outputs
from .template import Template
from .trajectories import Trajectories

# Between trajectories a sampler makes many small operations and reads their results, which on a
# GPU would each wait for it. So up to this many weights, only the trajectories go there.
_MOST_ON_HOST = 100_000


class ExactChains(SeparateChains):
    """Each sampler keeps its own step length, mass, precisions and acceptance test."""

    most_steps = 10
    samplers: Sequence[MetropolisSampler]

    def __init__(
        self,
        objective: Objective,
        template: Template,
        stacks: Snapshot,
        device: torch.device,
        whole: Batch,
        outputs: Outputs,
        level: Level,
        required: bool,
    ) -> None:
        super().__init__(objective, template, stacks, device)
        size = sum(stack[0].numel() for stack in self.weights.values())
        # A user's proposal expects the weights where the model is.
        if size <= _MOST_ON_HOST and getattr(template.sampler, "proposal", None) is None:
            self.weights = {name: stack.cpu() for name, stack in self.weights.items()}
            self.stacks = stacks | self.weights
        template.sampler.keep_padding(objective.subject)
        with contextlib.suppress(RuntimeError):  # A random walk's loss need not have a gradient.
            template.sampler.padding_rows.settle(lambda: self._models_gradients(whole))
        self.samplers = cast(list[MetropolisSampler], self._samplers_on_rows())
        self.schedulers = [s for s in map(template.schedule, self.samplers) if s is not None]
        if template.gibbs is not None:
            self.hierarchy = Hierarchy(template.gibbs, self.samplers, stacks.get(NOISE), outputs)
        self._whole, self._points = whole, list[Point]()
        self._closures = [functools.partial(self._closure, c) for c in range(self.count)]
        self._check_repeats()
        self._trajectories = Trajectories(
            objective, self.weights, self.buffers, whole, device, level, required
        )

    def reports(self, chains: Sequence[int]) -> dict[int, Report]:
        drawing = {c: self.samplers[c] for c in chains if self.samplers[c].draw_weight}
        return {
            chain: Report(identity(s)[0], s.draw_weight, s.statistics, sampled_precisions(s))
            for chain, s in drawing.items()
        }

    def _take(self, count: int) -> None:
        if not self._points:
            self._points = self._together([self._start(chain) for chain in range(self.count)])
        self._points = self._together([self._walk(chain, count) for chain in range(self.count)])
        positions = torch.stack([point.position for point in self._points])
        sizes = [stack[0].numel() for stack in self.weights.values()]
        for stack, part in zip(self.weights.values(), positions.split(sizes, 1), strict=True):
            stack.view_as(part).copy_(part)
        self.steps_taken += count

    def _follow_hierarchy(self) -> None:
        if NOISE in self.buffers:  # The precisions are no part of a point.
            self._points = []

    def _together(self, askings: list[Asking[Point]]) -> list[Point]:
        """Run each to its end, and answer in one batch the requests that are alike."""
        points: dict[int, Point] = {}
        waiting: dict[int, Request] = {}
        answers: dict[int, Any] = dict.fromkeys(range(self.count))
        while True:
            for chain, answer in answers.items():
                try:
                    waiting[chain] = askings[chain].send(answer)
                except StopIteration as end:
                    points[chain] = end.value
            if not waiting:
                return [points[chain] for chain in range(self.count)]
            # A chain that is still searching for its step goes first, so that the others share.
            fewest = min(request.steps for request in waiting.values())
            alike = [chain for chain, request in waiting.items() if request.steps == fewest]
            answers = self._trajectories.answer({chain: waiting.pop(chain) for chain in alike})

    def _walk(self, chain: int, count: int) -> Asking[Point]:
        sampler, point = self.samplers[chain], self._points[chain]
        for _ in range(count):
            if not all(map(groups.learning_rate, sampler.param_groups)):
                raise ValueError(
                    f"tb.sample needs lr above 0 in every group of {type(sampler).__name__}, at "
                    "every step. To fix some parameters, leave them out of the sampler."
                )
            point = yield from sampler.move(point, self._closures[chain])
            if self.schedulers:
                with warnings.catch_warnings():  # It has seen no call of step().
                    warnings.filterwarnings("ignore", ".*before `optimizer.step")
                    self.schedulers[chain].step()
        return point

    def _start(self, chain: int) -> Asking[Point]:
        """The loss comes from the same code as a trajectory's, so that resuming keeps every bit."""
        target = self._target(chain)
        position = target.join(target.params)
        if self.samplers[chain].uses_gradients:
            zero, is_dense = position * 0, self.samplers[chain].param_groups[0]["mass"] == "dense"
            still = Metric(zero.diag() if is_dense else zero)
            shares = getattr(self.samplers[chain], "integrator_shares", LEAPFROG)
            start = Point(position, 0, zero)
            point, _ = yield Trajectory(target, still, start, zero, 0.0, 1, shares)
        else:
            point = yield Visit(target, position)
        if not math.isfinite(point.loss) or not (point.grad is None or point.grad.isfinite().all()):
            raise ValueError(
                f"The loss or its gradient is NaN or infinite where chain {chain} starts. Start "
                "where the density is positive, and check that the data are finite."
            )
        return point

    def _target(self, chain: int) -> Target:
        members = starting.members_of(sampler := self.samplers[chain])
        return starting.target_of(self._closures[chain], members, sampler.param_groups[0])

    def _closure(self, chain: int) -> Tensor:
        """One chain's loss alone, for a model that cannot be batched."""
        sampler, (weights, buffers) = self.samplers[chain], self.own_tensors(chain)
        if not sampler.uses_gradients:
            return self.objective.value(weights, buffers, self._whole)
        grads, loss = self.objective.by_autograd(weights, buffers, self._whole)
        for member, grad in zip(starting.members_of(sampler), grads, strict=True):
            member.param.grad = grad.to(member.param.device)
        return loss

    def _models_gradients(self, whole: Batch) -> dict[Tensor, Tensor]:
        params = dict(self.objective.subject.named_parameters())
        weights = {name: params[name] for name in self.weights}
        buffers = {name: stack[0].clone() for name, stack in self.buffers.items()}
        grads = self.objective.by_autograd(dict(weights), buffers, whole)[0]
        return dict(zip(weights.values(), grads, strict=True))

    def _check_repeats(self) -> None:
        earlier, later = (
            self.objective.value(*self.own_tensors(0), self._whole).item() for _ in range(2)
        )
        if math.isfinite(later):
            starting.check_repeats(earlier, later, self._target(0))
