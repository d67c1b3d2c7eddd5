"""Starts a regression's head on its targets' scale, so that they need no standardising."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.examples import checked_targets
from ..data.targets import as_columns, matched
from ..likelihoods.base import Likelihood
from .fitting import noise_of, peek
from .linearisation import Plan, chunks
from .network import Network

_FRESH = 0.9  # A network that leaves this share of the targets' variance has learnt nothing.
_FRESH_NORM = 0.5  # Of a unit's weights, about as torch initialises them.


class Survey(NamedTuple):
    """The number of examples, and each Gaussian output's mean and standard deviation."""

    examples: int
    means: Tensor
    spreads: Tensor

    def spread_like(self, std: Tensor) -> Tensor:
        if std.shape == self.spreads.shape:
            return self.spreads
        return self.spreads.square().mean().sqrt().expand(std.shape)


def survey(data: Any, likelihood: Likelihood) -> Survey:
    """Checks all the data, so that training cannot fail on them halfway."""
    is_gaussian, examples, count, origin = noise_of(likelihood) is not None, 0, 0, None
    moments = torch.zeros(2, 1, dtype=torch.float64)
    for batch in peek(data, None)[1]:
        examples += len(targets := checked_targets(batch))
        if is_gaussian:
            rows = as_columns(targets).detach().flatten(0, -2).cpu().double()
            origin = (
                rows[0] if origin is None else origin
            )  # Or a large mean would swamp the spread.
            count, moments = (
                count + len(rows),
                moments + torch.stack([rows - origin, (rows - origin).square()]).sum(1),
            )
    means, squares = moments / max(count, 1)
    spreads = (squares - means.square()).clamp(min=0).sqrt()
    return Survey(
        examples, means + (0 if origin is None else origin), spreads.where(spreads > 0, 1)
    )


@torch.no_grad()
def start_head(
    network: Network, plan: Plan, data: Any, found: Survey
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Rescales a fresh head.

    Returns for its parameters the length of a natural step, by output, and the size that the first
    prior must allow.
    """
    if plan.head is None or (head := plan.blocks[plan.head]).units != len(found.spreads):
        return {}, {}
    batch = next(chunks(network, plan, data, None, columns=1))
    output = network(batch.inputs).cpu().double()
    targets = matched(checked_targets(batch), output.shape).cpu()
    errors, variances = (
        (targets - each).square().flatten(0, -2).sum(0) for each in (output, found.means)
    )
    is_fresh = bool((errors > _FRESH * variances).all())

    sizes = found.spreads.hypot(found.means)
    spreads, strides, reaches = found.spreads if head.has_bias else sizes, {}, {}
    for name, shape in head.shapes.items():
        param = network.parameters[name]
        strides[name] = spreads.to(param).view(-1, *[1] * (len(shape) - 1))
        reaches[name] = float((spreads if len(shape) > 1 else sizes).max())
        if is_fresh and len(shape) == 1:
            param.copy_(found.means)
        elif is_fresh:
            norms = param.flatten(1).norm(dim=1).view_as(strides[name])
            param.mul_(_FRESH_NORM * strides[name] / norms.where(norms > 0, 1))
    return strides, reaches
