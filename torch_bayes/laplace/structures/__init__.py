"""Ways to hold the Gauss-Newton matrix: whole, by rows, as Kronecker factors, or its diagonal."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...checks import check_fits, limit_on
from ..blocks import Block
from .base import COPIES, Account, BlockPosterior, Structure
from .correlated import Correlated
from .diagonal import Diagonal
from .factorised import Factorised
from .full import Dense, Full
from .gram import Gram
from .kronecker import Kronecker
from .stand_ins import warn_of_diagonals

__all__ = [
    "STRUCTURES",
    "Account",
    "BlockPosterior",
    "Correlated",
    "Dense",
    "Factorised",
    "Full",
    "Gram",
    "Structure",
    "check_prior",
    "check_size",
    "empty_curvatures",
    "kinds",
    "stored_bytes",
    "warn_of_diagonals",
]

STRUCTURES = ("full", "gram", "kron", "diag")


def kinds(structure: str, blocks: Sequence[Block]) -> list[tuple[type[Structure], list[Block]]]:
    """The independent pieces of the curvature, in the order of the blocks."""
    if structure in ("full", "gram"):
        return [(Full if structure == "full" else Gram, list(blocks))]
    # Kronecker factors would ignore that a shared layer's calls add up before they are squared.
    return [
        (Kronecker if structure == "kron" and b.factored and not b.shared else Diagonal, [b])
        for b in blocks
    ]


def check_prior(structure: str, blocks: Sequence[Block], precisions: Mapping[str, Tensor]) -> None:
    for kind, (block, *_) in kinds(structure, blocks):
        if kind is Kronecker and ((alphas := block.join(precisions)) != alphas[0]).any():
            raise ValueError(
                f"The prior precision of layer {block.layer!r} differs between its output units, "
                'which structure="kron" cannot hold. Use "diag" or "full".'
            )


def stored_bytes(structure: str, blocks: Sequence[Block], parts: int = 1) -> int:
    layouts = (kind.layout(own, parts) for kind, own in kinds(structure, blocks))
    return 8 * sum(math.prod(shape) for layout in layouts for shape in layout.values())


def check_size(structure: str, blocks: Sequence[Block], device: torch.device) -> None:
    sizes = {name: COPIES * stored_bytes(name, blocks) for name in STRUCTURES}
    needed = sizes[structure]
    del sizes["gram"]  # It grows with the data, and is checked as it does.
    limit = limit_on(device)
    fitting = [f'"{name}" ({size / 1e9:.2g} GB)' for name, size in sizes.items() if size <= limit]
    others = f"structure={' or '.join(fitting)}, or " if fitting else ""
    check_fits(
        needed,
        f'structure="{structure}" for {sum(block.size for block in blocks):,} weights',
        f'Use {others}fewer weights, such as subset="last_layer".',
        device,
    )


def empty_curvatures(
    structure: str, blocks: Sequence[Block], parts: int, device: torch.device
) -> list[Structure]:
    def zeros(shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=device)

    return [
        kind(own, {name: zeros(shape) for name, shape in kind.layout(own, parts).items()})
        for kind, own in kinds(structure, blocks)
    ]
