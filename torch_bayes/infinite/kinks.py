"""Finds where an activation is not smooth, so that integrals can be split there."""

import torch
from torch import Tensor
from torch.nn import functional

from .moments import Function

_REACH, _SPACING = 32, 2**-10
_APART = 8  # Grid points from a kink to where the function is taken to be smooth again.


@torch.no_grad()
def find_kinks(function: Function, device: torch.device) -> list[float]:
    """Jumps in the function or its first two derivatives: spikes in its fourth differences."""
    z = torch.arange(-_REACH, _REACH, _SPACING, dtype=torch.float64, device=device) + _SPACING / 3
    bends, z = _bends(function, z), z[2:-2]
    around = torch.stack([bends.roll(shift) for shift in (-_APART - 1, -_APART, _APART)]).amax(0)
    highest = functional.max_pool1d(bends[None], 2 * _APART + 1, 1, _APART)[0]
    spikes = (bends == highest) & (bends > 100 * around) & (bends > 1e-8 * (1 + function(z).abs()))
    return sorted({_refined(function, place) for place in z[spikes][:16]})


def _refined(function: Function, place: Tensor) -> float:
    offsets = torch.arange(-16, 17).to(place)
    for zoom in range(1, 9):
        z = place + offsets * _SPACING / 4**zoom
        place = z[2 + _bends(function, z).argmax()]
    return round(place.item(), 6) + 0.0  # Kinks are nearly always at round numbers.


def _bends(function: Function, z: Tensor) -> Tensor:
    return function(z).diff(n=4).abs()
