"""Tensors whose rows are spread over ranks, as FSDP2's are. Plain tensors pass through."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing DTensor to ask would take a second.


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, as a plain tensor that shares their memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return _distributed(tensor).to_local()


def whole(tensor: Tensor) -> Tensor:
    """All the rows. Every rank that holds some must call this."""
    return _distributed(tensor.detach()).full_tensor() if is_sharded(tensor) else tensor


def start_of(tensor: Tensor) -> int:
    """The place of this rank's first element in the whole tensor, in row-major order."""
    if not is_sharded(tensor):
        return 0
    from torch.distributed.tensor import Replicate, Shard

    mesh, placements = _distributed(tensor).device_mesh, _distributed(tensor).placements
    first, rows = 0, len(tensor) if tensor.ndim else 1
    for axis, placement in enumerate(placements):
        if type(placement) is Shard and placement.dim == 0:
            each = -(-rows // mesh.size(axis))  # As torch.chunk cuts: the last may get none.
            skipped = min(rows, each * mesh.get_local_rank(axis))
            first, rows = first + skipped, min(each, rows - skipped)
        elif not isinstance(placement, Replicate):
            raise TypeError(
                f"Cannot sample a parameter that is placed as {placements}: only its first axis "
                "may be sharded. Use fully_shard without shard_placement_fn or tensor parallelism."
            )
    return first * tensor.shape[1:].numel()


def placed_like(tensor: Tensor, example: Tensor) -> Tensor:
    """``tensor``, cut into shards as ``example`` is. A plain one must be alike on every rank."""
    if not is_sharded(example):
        return whole(tensor)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = _distributed(example).device_mesh, _distributed(example).placements
    if not is_sharded(tensor):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    if _distributed(tensor).placements == placements:
        return tensor
    return _distributed(tensor).redistribute(mesh, placements)


def _distributed(tensor: Tensor) -> Any:
    return tensor
