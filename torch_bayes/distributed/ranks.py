"""Finds the ranks that share one chain, and lets them agree."""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..checks import all_finite
from . import shards
from .heap import modules_that_may_hold

Value = TypeVar("Value")


class Ranks(NamedTuple):
    """The processes that hold one set of weights between them. By default, this one alone."""

    #: A process group for each axis of their mesh.
    groups: tuple[Any, ...] = ()
    #: The modules that average their gradients.
    wrappers: tuple[DistributedDataParallel, ...] = ()
    #: The GPU that this rank's weights are on, or −1.
    gpu: int = -1

    @property
    def are_several(self) -> bool:
        return any(dist.get_world_size(group) > 1 for group in self.groups)

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes."""
        return all(dist.get_rank(group) == 0 for group in self.groups)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value]
        for group in reversed(self.groups):
            parts: list[Any] = [None] * dist.get_world_size(group)
            # NCCL sends from the current device, which is the first unless the user has set it.
            with torch.cuda.device(self.gpu) if self.gpu >= 0 else contextlib.nullcontext():
                dist.all_gather_object(parts, values, group)
            values = [each for part in parts for each in part]
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, with the same bits on every rank."""
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    def first_difference(self, facts: Mapping[str, Any]) -> tuple[str, list[Any]] | None:
        """The first of ``facts`` on which the ranks disagree, with each rank's value."""
        gathered = self.gather(facts)
        columns = ((name, [own[name] for own in gathered]) for name in facts)
        return next((pair for pair in columns if len(set(map(repr, pair[1]))) > 1), None)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none is left waiting for it."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, problem in enumerate(self.gather("")):
            if problem:
                raise RuntimeError(f"Rank {rank} of this chain failed with {problem}")

    @contextlib.contextmanager
    def keeping_gradients_local(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.no_sync())
            yield


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ranks_holding(params: Iterable[Tensor]) -> Ranks:
    """The ranks over which FSDP2 or DDP has spread ``params``. This sends no message."""
    if not has_peers():
        return Ranks()
    params = set(params)
    if (sharing := ranks_sharding(params)).groups:
        return sharing
    if _wrappers_around(params):
        gc.collect()  # A wrapper that the user has dropped may linger in a cycle.
    wrappers = [each for each in _wrappers_around(params) if each.process_group.size() > 1]
    if not all(isinstance(wrapper, DistributedDataParallel) for wrapper in wrappers):
        raise TypeError(
            "FullyShardedDataParallel hides which elements a rank holds, so its shards would all "
            "get the same noise. Use torch.distributed.fsdp.fully_shard instead."
        )
    groups = tuple(wrapper.process_group for wrapper in wrappers[:1])
    return Ranks(groups, tuple(wrappers), _gpu_of(params))


def ranks_sharding(tensors: Iterable[Any]) -> Ranks:
    """The ranks that hold other rows of ``tensors``, and so must take part in reading them."""
    if not (sharded := list(filter(shards.is_sharded, tensors))):
        return Ranks()
    mesh = max((tensor.device_mesh for tensor in sharded), key=lambda mesh: mesh.size())
    return Ranks(tuple(mesh.get_all_groups()), (), _gpu_of(sharded))


def all_finite_everywhere(tensors: Iterable[Tensor]) -> bool:
    """``all_finite``, with one verdict for all the ranks that hold shards."""
    tensors = list(tensors)
    return all(ranks_sharding(tensors).gather(all_finite(map(shards.local, tensors))))


def _gpu_of(tensors: Iterable[Tensor]) -> int:
    return max((tensor.device.index for tensor in tensors if tensor.is_cuda), default=-1)


def _wrappers_around(params: set[Tensor]) -> list[Any]:
    kinds: tuple[type[nn.Module], ...] = (DistributedDataParallel,)
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        kinds += (fsdp.FullyShardedDataParallel,)
    found = (each for each in modules_that_may_hold(params) if isinstance(each, kinds))
    return [wrapper for wrapper in found if not params.isdisjoint(wrapper.parameters())]
