"""Counts the modes that give the same function: with hidden units swapped, or signs flipped."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .blocks import Block
from .linearisation import Plan
from .network import Network

_SAME = 0.02  # Units whose incoming weights differ by less than this share of them coincide.
_ZERO = 1e-3  # Weights below this share of the layer's largest unit's are zero.


class HiddenLayer(NamedTuple):
    """The blocks, by index, that lead into and out of some units; and whether those are odd."""

    incoming: int
    outgoing: int
    odd: bool


def find_hidden_layers(
    network: Network, plan: Plan, calls: Sequence[str], inputs: Any
) -> list[HiddenLayer]:
    """Try each symmetry on the network itself, so that any way of writing it is understood."""
    indices = {b.layer: i for i, b in enumerate(plan.blocks) if b.has_weight and not b.shared}
    order = [indices[name] for name in calls if name in indices]
    run, found = network.functional(), []
    with network.differentiating(), torch.no_grad():
        output = network(inputs).nan_to_num(0, 0, 0) if len(order) > 1 else None
        for first, second in itertools.pairwise(order):
            into, out_of = plan.blocks[first], plan.blocks[second]
            [(name, weight)] = _weight(network, out_of).items()
            if output is None or weight[0].numel() % into.units:
                continue
            own = {key: network.parameters[key] for key in into.shapes}
            by_unit = weight.reshape(len(weight), into.units, -1)
            swapped = {key: value.roll(1, 0) for key, value in own.items()}
            swapped[name] = by_unit.roll(1, 1).reshape(weight.shape)
            flipped = {key: -value for key, value in (own | {name: weight}).items()}
            if _is_same(run(swapped, inputs), output):
                found.append(HiddenLayer(first, second, _is_same(run(flipped, inputs), output)))
    return found


def log_mode_count(network: Network, plan: Plan, layers: Sequence[HiddenLayer]) -> float:
    """Σ log H!, plus H·log 2 for odd units, over the H distinct, non-zero units of each layer."""
    total = 0.0
    for first, second, odd in layers:
        incoming = plan.blocks[first].join(network.parameters).double()
        [weight] = _weight(network, plan.blocks[second]).values()
        outgoing = weight.reshape(len(weight), len(incoming), -1).norm(dim=(0, 2))
        lengths = incoming.norm(dim=1)
        alive = (lengths > _ZERO * lengths.max()) & (outgoing > _ZERO * outgoing.max())
        units, lengths = incoming[alive], lengths[alive]
        distances = torch.cdist(units, units)
        if odd:
            distances = distances.minimum(torch.cdist(units, -units))
        repeats = (distances <= _SAME * lengths).tril(-1).any(1)
        distinct = len(units) - int(repeats.sum())
        total += math.lgamma(distinct + 1) + odd * distinct * math.log(2)
    return total


def _weight(network: Network, block: Block) -> dict[str, Tensor]:
    return {
        name: network.parameters[name] for name, shape in block.shapes.items() if len(shape) > 1
    }


def _is_same(changed: Tensor, output: Tensor) -> bool:
    tolerance = 1e-4 if output.is_cpu else 3e-3  # Convolutions on a GPU round to ten bits.
    return bool((changed.nan_to_num(0, 0, 0) - output).norm() <= tolerance * output.norm())
