"""The interval that a group's weights are kept in."""

import math
import numbers

from torch import Tensor

from ..distributed import shards
from .groups import Group

Bounds = tuple[float | None, float | None]


def of(group: Group) -> tuple[float, float] | None:
    """The group's bounds as numbers, with infinity for an open side."""
    if (given := group.get("bounds")) is None:
        return None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or not all(isinstance(end, numbers.Real | None) for end in given):
        raise ValueError(
            f"bounds must be (low, high), with None for an open side, but is {given!r}. Weights "
            "with other bounds need a group of their own."
        )
    low = -math.inf if given[0] is None else float(given[0])
    high = math.inf if given[1] is None else float(given[1])
    if not low < high:
        raise ValueError(f"bounds must be (low, high) with low below high, but is {given!r}.")
    return low, high


def check_start(group: Group) -> None:
    """Reflection would fold a start from outside to somewhere that the user never chose."""
    if (bounds := of(group)) is None:
        return
    for param in group.get("params", ()):
        if param.is_floating_point() and not param.is_meta and _is_outside(param, *bounds):
            raise ValueError(
                f"A parameter of shape {tuple(param.shape)} starts outside bounds={bounds}. Move "
                f"it inside first, as with param.detach().clamp_{bounds}."
            )


def _is_outside(param: Tensor, low: float, high: float) -> bool:
    values = param.detach()  # Clamping rounds the bounds as the weights themselves are rounded.
    is_inside = values.clamp(low, high) == values  # torch 2.11 has no != for shards.
    return bool(shards.whole(is_inside.sum()) < values.numel())
