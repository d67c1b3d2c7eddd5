"""A sampler's coefficients for a block of steps, worked out on the host before any is taken."""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..kernels import Rule
from ..samplers import Sampler
from ..samplers.base import declarer
from ..samplers.stochastic_gradient import StochasticGradientSampler

_CLOSURES_OF_THEIR_OWN = {
    "per_example": "needs each example's gradient",
    "rows": "reads other rows in each chain and step",
}


class StepPlan(NamedTuple):
    #: Each step's number, which keys its noise.
    numbers: Tensor
    #: Shaped (step, group, coefficient).
    rules: Tensor
    #: The weight that a draw would have after each step.
    draw_weights: list[float]


def plan(
    sampler: StochasticGradientSampler, scheduler: LRScheduler | None, taken: int, count: int
) -> StepPlan:
    """The ``count`` steps after the first ``taken``. The scheduler moves past them."""
    rules, weights = [sampler.rules()] if scheduler is None else [], []
    for step in range(taken + 1, taken + count + 1):
        weights.append(sampler.weight_at(step))
        if scheduler is not None:
            rules.append(sampler.rules())
            sampler.note_phase()
            scheduler.step()
    table = torch.tensor(rules, dtype=torch.float64, device="cpu").repeat(count // len(rules), 1, 1)
    return StepPlan(torch.arange(taken + 1, taken + count + 1, device="cpu"), table, weights)


def rules_at(rules: Tensor, step: int) -> list[Rule]:
    """One step's rules. On a GPU they are views, which a graph reads anew at each replay."""
    return [Rule(*row) for row in (rules[step].tolist() if rules.is_cpu else rules[step])]


def why_not_runnable(sampler: object) -> str | None:
    if not isinstance(sampler, Sampler):
        return f"{type(sampler).__name__} is not a sampler such as tb.SGLD or tb.HMC"
    need = _CLOSURES_OF_THEIR_OWN.get(sampler.closure_kind)
    return need and f"{type(sampler).__name__} {need}"


def why_step_matters(sampler: Sampler) -> str | None:
    """The fast loops go past ``step``, and would skip whatever else it does."""
    own, replaced = type(sampler).step, declarer(sampler, "fast_loop").step
    if sampler.fast_loop is None or inspect.unwrap(own) is not inspect.unwrap(replaced):
        return f"{type(sampler).__name__} has a step of its own"
    return "the sampler has step hooks" if has_step_hooks(sampler) else None


def why_not_plannable(sampler: Sampler) -> str | None:
    if getattr(sampler, "fast_loop", None) != "planned":
        name = type(sampler).__name__
        return f"{name} is not a sampler such as tb.SGLD or tb.SGHMC, with a fused update"
    return why_step_matters(sampler)


def has_step_hooks(optimizer: Optimizer) -> bool:
    # torch lists them nowhere in public, but a hook's handle leads to the others.
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False
