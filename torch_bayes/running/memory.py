"""Refuses more chains than the memory holds, before any is allocated."""

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor

from .. import checks
from ..compiling.objective import Objective
from ..data.batches import Batch, tensors_in
from ..samplers import Sampler
from ..samples.snapshots import Snapshot

_SHARE_OF_FREE = 0.9
_LARGEST_REUSED = 31 << 20


def bytes_a_chain(
    objective: Objective, weights: Snapshot, buffers: Snapshot, batch: Batch, sampler: Sampler
) -> int:
    """An upper estimate, from one trial step. Mistakes in the model or data raise here."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    copies = {name: buffer.clone() for name, buffer in buffers.items()}
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            objective.by_autograd(weights, copies, batch)
    except RuntimeError:  # torch.func in the model refuses such hooks. Any other fault comes again.
        saved.clear()
    saved = saved or {-1: _bytes_by_layers(objective, weights, copies, batch)}
    for tensor in (*objective.constants.values(), *copies.values()):
        saved.pop(tensor.untyped_storage().data_ptr(), None)

    size = sum(weight.numel() * max(4, weight.itemsize) for weight in weights.values())
    master_copies = any(weight.itemsize < 4 for weight in weights.values())
    held = sampler.copies_held(sum(weight.numel() for weight in weights.values()))
    kept = size * (1 + held + 2 * master_copies) + 2 * _size(buffers.values())
    # Activations meet their gradients and a temporary, and a weight's gradient may be copied. A
    # CUDA graph keeps a second set of all those for itself.
    sets = 2 if next(iter(weights.values())).is_cuda else 1
    return kept + sets * (2 * size + 3 * sum(saved.values()))


def _bytes_by_layers(
    objective: Objective, weights: Snapshot, buffers: Snapshot, batch: Batch
) -> int:
    """The layers' outputs, four times over for each of two derivatives."""
    sizes: list[int] = []
    with contextlib.ExitStack() as hooks:
        for layer in (m for m in objective.subject.modules() if not any(m.children())):
            hook = layer.register_forward_hook(lambda _, __, y: sizes.append(_size(tensors_in(y))))
            hooks.enter_context(hook)
        objective.by_autograd(weights, buffers, batch)
    return 16 * sum(sizes)


def check_chains_fit(chains: int, each: int, device: torch.device) -> None:
    """One chain is always let through, as it needs no more than training does."""
    room = free_memory(device)
    if chains > (most := max(1, room // max(1, each))):
        raise MemoryError(
            f"{chains:,} chains would take about {chains * each / 1e9:.3g} GB, and {device} has "
            f"room for {room / 1e9:.3g} GB. Pass chains={most} or fewer, or a smaller batch_size. "
            "tb.Samples.merge joins runs that had different seeds."
        )


def check_draws_fit(draws: int, snapshot: Snapshot) -> None:
    fix = "Pass directory= to keep them on disk, or raise every=."
    checks.check_fits(draws * _size(snapshot.values()), f"{draws:,} draws in memory", fix)


def warm_allocator() -> None:
    """Free one large, untouched tensor, after which glibc reuses memory for all smaller ones.

    Until then it returns each step's gradients to the system, and faulting their pages in again
    takes a quarter of a small network's step.
    """
    torch.empty(_LARGEST_REUSED, dtype=torch.uint8, device="cpu")


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return checks.memory_limit()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_SHARE_OF_FREE * (torch.cuda.mem_get_info(device)[0] + cached))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
