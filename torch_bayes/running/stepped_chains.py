"""Chains of a sampler with its own ``step`` or hooks: one for each, and they step in turn."""

import contextlib
import copy
import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..compiling.objective import Objective
from ..data.batches import Batch
from ..data.minibatches import Minibatches
from ..randomness import keyed_seed, seeded
from ..samplers import Sampler, groups
from ..samplers.base import declarer
from ..samples.collecting import Report, identity, sampled_precisions
from ..samples.snapshots import Snapshot
from .chains import SeparateChains
from .hierarchy import NOISE, Hierarchy, Outputs
from .template import Template


class SteppedChains(SeparateChains):
    """Each step is ``sampler.step(closure)``, with the gradients already in place."""

    def __init__(
        self,
        objective: Objective,
        template: Template,
        stacks: Snapshot,
        device: torch.device,
        minibatches: Minibatches,
        outputs: Outputs,
        seed: int,
    ) -> None:
        super().__init__(objective, template, stacks, device)
        self.minibatches, self.most_steps, self._seed = minibatches, minibatches.most_steps, seed
        self._rows = [
            {name: nn.Parameter(stack[chain]) for name, stack in self.weights.items()}
            for chain in range(self.count)
        ]
        self.samplers = [self._sampler_of(chain) for chain in range(self.count)]
        self.schedulers = [s for s in map(template.schedule, self.samplers) if s is not None]
        if template.gibbs is not None:
            self.hierarchy = Hierarchy(template.gibbs, self.samplers, stacks.get(NOISE), outputs)
        self._draw_weights, self._lost = [0.0] * self.count, set[int]()

    def reports(self, chains: Sequence[int]) -> dict[int, Report]:
        if self.template.sampler.fast_loop is None and self.count > 1 and all(self._draw_weights):
            self._warn_of_twins()
        drawing = {c: self.samplers[c] for c in chains if self._draw_weights[c] > 0}
        return {
            c: Report(identity(s)[0], self._draw_weights[c], s.statistics, sampled_precisions(s))
            for c, s in drawing.items()
        }

    def diverged(self) -> list[int]:
        self._lost.update(lost := super().diverged())
        return lost

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.diverged()

    def _restore(self, sampler: Sampler, saved: dict[str, Any]) -> None:
        if declarer(sampler, "buffer_names") is declarer(sampler, "load_state_dict") is Sampler:
            # Ours would refuse the tensors of a state that it has not been told of.
            torch.optim.Optimizer.load_state_dict(sampler, saved)
        else:
            sampler.load_state_dict(saved)

    def _take(self, count: int) -> None:
        for block in self.minibatches.take(self.steps_taken, count):
            for step in range(block.steps):
                for chain in (c for c in range(self.count) if c not in self._lost):
                    own = [tensor[step, chain] for tensor in block.tensors]
                    batch = block.unusual[chain] if block.unusual else self.minibatches.batch(own)
                    self._step(chain, batch.to(self.device))
                self.steps_taken += 1

    def _follow_hierarchy(self) -> None:
        """Gibbs steps write to these samplers' own groups."""

    def _step(self, chain: int, batch: Batch) -> None:
        sampler, rows = self.samplers[chain], self._rows[chain]
        buffers = {name: stack[chain] for name, stack in self.buffers.items()}

        def evaluate() -> Tensor:
            if not sampler.uses_gradients:
                return self.objective.value(dict(rows), buffers, batch)
            grads, loss = self.objective.by_autograd(dict(rows), buffers, batch)
            for row, grad in zip(rows.values(), grads, strict=True):
                # autograd may give two weights one tensor, which the sampler may change in place.
                row.grad = grad.clone(memory_format=torch.contiguous_format)
            return loss

        # Noise from torch's generator, or from one that the sampler keeps, is the chain's own.
        key = self._seed, identity(sampler)[0], self.steps_taken
        for name, value in vars(sampler).items():
            if isinstance(value, torch.Generator):
                generator = torch.Generator(value.device)
                vars(sampler)[name] = generator.manual_seed(keyed_seed(*key, name))
        with seeded(*key, device=self.device):
            is_whole = sampler.closure_kind == "whole_data"
            sampler.step(evaluate if is_whole else _Closure(evaluate, rows))
            self._draw_weights[chain] = float(sampler.draw_weight)
            if self.schedulers:
                self.schedulers[chain].step()
        sampler.zero_grad()

    def _warn_of_twins(self) -> None:
        def are_equal(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
            return all(torch.equal(tensor, other[name]) for name, tensor in one.items())

        first, second = self._rows[:2]
        is_hot = any(map(groups.temperature, self.samplers[0].param_groups))
        if is_hot and are_equal(first, second) and not are_equal(first, self.objective.constants):
            warnings.warn(
                f"The chains are identical: {type(self.samplers[0]).__name__} must key its noise "
                'by its group\'s "chain" as well as its "seed", or use torch\'s generator.',
                stacklevel=2,
            )

    def _sampler_of(self, chain: int) -> Sampler:
        """Built anew, as a copy would lose hooks and attributes, and then set like the template."""
        template, rows = self.template, self._rows[chain]
        params = dict(self.objective.subject.named_parameters())
        stand_ins = {id(p): rows.get(name, p.detach()) for name, p in params.items()}
        with warnings.catch_warnings(action="ignore"):  # The template has given them.
            sampler = template.rebuild({params[name]: row for name, row in rows.items()})
        if sampler is template.sampler:
            raise ValueError("sampler must return a new sampler at each call: one for each chain.")
        sampler.param_groups = copy.deepcopy(template.sampler.param_groups, dict(stand_ins))
        # "initial" is the model's weights, wherever this chain starts.
        sampler.prior_means = copy.deepcopy(template.sampler.prior_means, dict(stand_ins))
        for group in sampler.param_groups:
            group["chain"] += chain
        state = sampler.state.items()
        sampler.state = defaultdict(dict, {stand_ins.get(id(p), p): own for p, own in state})
        if not {params[name] for name in rows}.isdisjoint(_reached(vars(sampler))):
            raise ValueError(
                f"A hook or an attribute of {type(sampler).__name__} holds the model's own "
                "parameters, but each chain has others. Reach them through the sampler's "
                "param_groups, or through the params that sampler= is given."
            )
        self.objective.call(lambda: sampler.keep_padding(self.objective.subject), dict(rows), {})
        return sampler


class _Closure:
    """Has been called once already, so that hooks, and steps that ignore it, find gradients.

    Its next call keeps what they have made of those, unless they moved the weights or zeroed them.
    """

    def __init__(self, evaluate: Callable[[], Tensor], rows: Mapping[str, Tensor]) -> None:
        self._evaluate, self._loss = evaluate, evaluate()
        self._before = [(row, row.detach().clone()) for row in rows.values()]

    def __call__(self) -> Tensor:
        pairs, self._before = self._before, []
        is_fresh = all(row.grad is not None and torch.equal(row, old) for row, old in pairs)
        if is_fresh and any(cast(Tensor, row.grad).any() for row, _ in pairs):
            return self._loss
        return self._evaluate()


def _reached(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """The tensors in containers, modules, and the variables that functions refer to."""
    parts: list[Any] = []
    if isinstance(value, Tensor | nn.Module):
        yield from value.parameters() if isinstance(value, nn.Module) else [value]
    elif isinstance(value, Mapping | list | tuple):
        parts = list(value.values() if isinstance(value, Mapping) else value)
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # A variable may have no value yet.
            variables = inspect.getclosurevars(value)
            parts = [*variables.nonlocals.values(), *variables.globals.values()]
    for part in parts if depth else ():
        yield from _reached(part, depth - 1)
