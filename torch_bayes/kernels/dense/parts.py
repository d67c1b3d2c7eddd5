"""A dense network's loss as plain data. This file loads no compiler."""

from typing import NamedTuple

from torch import Tensor


class Operand(NamedTuple):
    """A tensor whose elements are each sampled or fixed."""

    #: Where each lies in the position vector, or −1 if it is fixed.
    sources: Tensor
    #: What the fixed ones are.
    values: Tensor


class DenseLayer(NamedTuple):
    """activation(W·x + b). ``weights`` is (outputs, inputs + 1), with b as its last column."""

    weights: Operand
    activation: str = "identity"
    setting: float = 0.0


class Penalty(NamedTuple):
    """A prior on some elements of the position. Each tensor has an element for each of those."""

    family: str
    sources: Tensor
    centre: Tensor
    scale: Tensor
    shape: Tensor


class DenseParts(NamedTuple):
    """L = Σ terms / Σ counts + Σ penalties / ``num_data``, over some rows of these tensors."""

    layers: list[DenseLayer]
    family: str
    #: The logs of the likelihood's parameters, (parameter, target).
    parameters: Operand
    penalties: list[Penalty]
    num_data: int
    #: (row, input).
    features: Tensor
    #: Each (row, target). The first holds the targets' weights.
    known: list[Tensor]
    #: (row,).
    counts: Tensor
