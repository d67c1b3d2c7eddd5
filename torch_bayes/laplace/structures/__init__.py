"""Ways to hold the Gauss-Newton matrix: whole, by rows, as Kronecker factors, or its diagonal."""

import math
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...checks import check_fits, limit_on
from ..blocks import Block
from .base import COPIES, Account, BlockPosterior, Structure
from .correlated import Correlated
from .diagonal import Diagonal
from .factorised import Factorised
from .full import Dense, Full
from .gram import Gram
from .kronecker import Kronecker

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
_ALWAYS_DIAGONAL = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_MOST_FOR_FULL = 20_000  # Weights, whose whole curvature takes 3.2 GB.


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


def warn_of_diagonals(structure: str, blocks: Sequence[Block], model: nn.Module) -> None:
    """Norms and embeddings are diagonal as a matter of course, but other parameters are news."""
    matrices, bare = [], []
    for block in blocks if structure == "kron" else ():
        for name, shape in block.shapes.items() if block.shared or not block.factored else ():
            owner = model.get_submodule(name.rpartition(".")[0])
            if sum(size > 1 for size in shape) > 1:
                matrices += [] if isinstance(owner, _ALWAYS_DIAGONAL) else [name]
            elif not _is_layer(owner):
                bare.append(name)
    if matrices:
        warnings.warn(
            f"Kronecker factors are not to be had for {_listed(matrices)}, so the exact diagonal "
            "stands in there. Factors need a Linear layer or an ungrouped convolution that runs "
            "once, with weights of its own and examples on its first axis.",
            stacklevel=3,
        )
    # In a large network such a parameter is a detail, such as a class token, and "full" no option.
    if bare and sum(block.size for block in blocks) <= _MOST_FOR_FULL:
        warnings.warn(
            f'structure="kron" ignores how {_listed(bare)}, beside the layers, trades off against '
            'their weights, so its error bar can be several times too narrow. Use "full".',
            stacklevel=3,
        )


def _is_layer(module: nn.Module) -> bool:
    """One of torch's, or a norm of the user's. Other parameters stand in their own right."""
    if isinstance(module, nn.Sequential | nn.ParameterList | nn.ParameterDict):
        return False
    kinds = type(module).__mro__[: type(module).__mro__.index(nn.Module)]
    return any(k.__module__.startswith("torch.nn") or "Norm" in k.__name__ for k in kinds)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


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
