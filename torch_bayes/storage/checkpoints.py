"""Nested state dicts as single files, with no pickle."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..distributed import shards
from . import files

_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, Counter, OrderedDict, dict)
}


def save_checkpoint(state: Mapping[str, Any], path: files.PathLike) -> None:
    """Write nested state dicts to a file. A crash or a full disk leaves the old file whole.

    Args:
        state: Tensors, numbers, strings and None, in any nesting of dicts, lists and tuples.
        path: The file to write or replace.

    Examples:
        >>> tb.save_checkpoint({"model": nn.Linear(2, 1).state_dict(), "epoch": 3}, "run.ckpt")
        >>> tb.load_checkpoint("run.ckpt")["epoch"]
        3
    """
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, where: str) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            if shards.is_sharded(value):
                raise TypeError(
                    f"Cannot save {where}, of which this rank holds only a shard. Use "
                    "torch.distributed.checkpoint."
                )
            name = f"{len(tensors)}:{where}"
            tensors[name] = value
            return {"tensor": name}
        kinds = [name for name, kind in _CONTAINERS.items() if isinstance(value, kind)]
        if not kinds:
            raise TypeError(
                f"Cannot save {where}, a {type(value).__name__}. Convert it to a tensor or a plain "
                "Python value; for a model or an optimizer, pass its state_dict()."
            )
        if not isinstance(value, dict):
            return {kinds[0]: [encode(item, where) for item in value]}
        items = [encode_item(key, item, where) for key, item in value.items()]
        # Modules note their layout's version on their state dict, and read it when loading.
        return {kinds[0]: items, "versions": getattr(value, "_metadata", None)}

    def encode_item(key: Any, item: Any, where: str) -> Any:
        return [encode(key, where), encode(item, f"{where}/{key}")]

    files.write(path, "checkpoint", {"state": encode(state, "state")}, tensors)


def load_checkpoint(path: files.PathLike) -> dict[str, Any]:
    """Read what ``save_checkpoint`` wrote, with its tensors on the CPU.

    Args:
        path: The file. A damaged, foreign or newer one raises ``ValueError``, saying which.

    Examples:
        >>> tb.save_checkpoint({"betas": (0.9, 0.99)}, "run.ckpt")
        >>> tb.load_checkpoint("run.ckpt")
        {'betas': (0.9, 0.99)}
    """
    with files.reading(path, "checkpoint") as file:
        tensors = file.tensors()
        with files.parsing(path):
            return _decoded(file.metadata["state"], tensors)


def _decoded(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    [kind] = value.keys() - {"versions"}
    if kind == "tensor":
        return tensors[value[kind]].clone()
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](_decoded(item, tensors) for item in value[kind])
    items = {_decoded(key, tensors): _decoded(item, tensors) for key, item in value[kind]}
    mapping = _CONTAINERS[kind](items)
    if value["versions"] is not None:
        mapping._metadata = value["versions"]
    return mapping
