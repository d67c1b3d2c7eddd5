"""A hash of a data set that ignores its order, its batching, its padding and its float type."""

from typing import NamedTuple

import torch
from torch import Tensor

from .batches import Batch, tensors_in
from .targets import IGNORED, Target

_MODULUS = 2**64
# SplitMix64's constants, as signed numbers. Products wrap around.
_GOLDEN, _FIRST, _SECOND = (
    constant - _MODULUS for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class Fingerprint(NamedTuple):
    """Sums of the examples' hashes: of their targets, and of their inputs and targets together."""

    examples: int = 0
    targets: int = 0
    pairs: int = 0

    def including(self, batch: Batch, targets: Target) -> "Fingerprint":
        of_targets, of_pairs = example_hashes(batch, targets)
        return Fingerprint(
            self.examples + len(of_targets),
            (self.targets + int(_mixed(of_targets).sum())) % _MODULUS,
            (self.pairs + int(_mixed(of_pairs).sum())) % _MODULUS,
        )


def example_hashes(batch: Batch, targets: Target) -> tuple[Tensor, Tensor]:
    """Of each example's targets, and of its inputs and targets together."""
    of_targets, *others = (_row_hashes(own, padding=IGNORED) for own in tensors_in(targets))
    for other in others:
        of_targets = _mixed(of_targets) + other
    of_pairs = _mixed(of_targets)
    for tensor in tensors_in(batch.inputs):
        if tensor.ndim:
            of_pairs = of_pairs + _row_hashes(tensor, padding=0)
    return of_targets, of_pairs


def _row_hashes(tensor: Tensor, padding: int) -> Tensor:
    # Adding zero turns −0 into 0.
    rows = tensor.detach().to_dense().reshape(len(tensor), tensor.shape[1:].numel()).float() + 0.0
    bits = rows.view(torch.int32) ^ rows.new_tensor(padding).view(torch.int32)
    return (bits * (_mixed(torch.arange(rows.shape[1], device=rows.device)) | 1)).sum(1)


def _mixed(values: Tensor) -> Tensor:
    values = values + _GOLDEN
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        values = (values ^ (values >> shift) & (1 << 64 - shift) - 1) * factor
    return values
