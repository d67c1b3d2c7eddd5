"""Finds what moves in a transition and where it starts, and refuses closures that spoil it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...distributed.shards import is_sharded
from .. import groups
from ..base import Sampler
from ..groups import Group
from .target import Point, Target, as_loss, call


class Member(NamedTuple):
    """A parameter, with its place among all the sampler's."""

    param: Tensor
    group: Group
    lr: float
    place: int
    mean: Tensor | None


Beginning = tuple[list[Member], Target, Point, Any]


def members_of(sampler: Sampler) -> list[Member]:
    pairs = ((param, group) for group in sampler.param_groups for param in group["params"])
    members = [
        Member(param, group, groups.learning_rate(group), index, sampler.mean_of(param))
        for index, (param, group) in enumerate(pairs)
        if param.requires_grad and param.numel()
    ]
    if any(member.param.itemsize < 4 for member in members):
        raise TypeError(
            "The acceptance test needs the energy to a fraction of a nat, which 16-bit weights "
            "cannot give. Call model.float(), or use tb.SGLD or tb.SGHMC."
        )
    if any(is_sharded(member.param) for member in members):
        raise TypeError(
            "The Metropolis family moves all the weights as one vector, which cannot be sharded. "
            "Use DistributedDataParallel, or tb.SGLD or tb.SGHMC."
        )
    return members


def target_of(closure: Any, members: Sequence[Member], settings: Group) -> Target:
    if not members:
        raise ValueError("There is nothing to sample: no parameter has requires_grad=True.")
    count = settings["num_data"]
    precisions = [count * groups.weight_decay(member.group) for member in members]
    params, means = [m.param for m in members], [m.mean for m in members]
    return Target(params, precisions, closure, count, settings["temperature"], means)


def evaluated(
    closure: Any, members: list[Member], settings: Group, with_gradient: bool, number: int
) -> Beginning:
    params = [member.param for member in members]
    earlier = as_loss(call(closure, params)) if is_checked(number) else None
    value = as_loss(loss := call(closure, params))
    check_start([value])
    if with_gradient and members:  # As in SGD, a parameter without a gradient stays where it is.
        members = [member for member in members if member.param.grad is not None]
        if not members:
            raise ValueError("The closure left no gradients: call loss.backward() in it.")
    target = target_of(closure, members, settings)
    if earlier is not None:
        check_repeats(earlier, value, target)
    point = Point(target.join(target.params), value, target.gradient() if with_gradient else None)
    if point.grad is not None and not point.grad.isfinite().all():
        raise ValueError(
            "The gradient at the starting parameters is NaN or infinite. Start elsewhere, and look "
            "for a root or a norm taken at zero."
        )
    return members, target, point, loss


def reused(
    cached: tuple[list[Tensor], Point] | None, closure: Any, members: list[Member], settings: Group
) -> Beginning | None:
    """The last step's result, if the parameters are still where it left them."""
    if cached is None:
        return None
    moved, point = cached
    if list(map(id, moved)) != [id(member.param) for member in members]:
        return None
    target = target_of(closure, members, settings)
    position = target.join(target.params)
    same = position.dtype == point.position.dtype and position.device == point.position.device
    if not same or not torch.equal(position, point.position):
        return None
    return members, target, point, position.new_tensor(point.loss)


def is_checked(number: int) -> bool:
    """Checking that the closure repeats itself costs a call, so it is for steps 1, 4, 16, …."""
    return number == 4 ** round(math.log(number, 4))


def check_start(losses: Sequence[float]) -> None:
    if not all(map(math.isfinite, losses)):
        raise ValueError(
            "The loss at the starting parameters is NaN or infinite. Start where the density is "
            "positive, and check that the data are finite."
        )


def has_changed(last: Point, target: Target, point: Point) -> bool:
    """Whether the loss differs from the last step's, at the same position."""
    same = last.position.shape == point.position.shape and torch.equal(
        last.position.to(point.position), point.position
    )
    return same and not _agree(last.loss, point.loss, target)


def _agree(earlier: float, later: float, target: Target) -> bool:
    # Sums on a GPU, or on several threads, may round differently from one call to the next.
    rounding = 16 * torch.finfo(torch.float32).eps * abs(later)
    return abs(earlier - later) <= rounding + 1e-4 * target.temperature / target.num_data


def check_repeats(earlier: float, later: float, target: Target) -> None:
    if not _agree(earlier, later, target):
        raise ValueError(
            f"The closure is not deterministic: it gave {earlier:.7g} and then {later:.7g} at the "
            "same parameters, which breaks the acceptance test. Call model.eval() to turn dropout "
            "off, and use the same data in every call. For minibatches use tb.SGLD or tb.SGHMC."
        )
