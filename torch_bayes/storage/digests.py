"""Digests of tensors and nested settings. They read every value."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributions import Distribution, Transform

_VALUES_AT_ONCE = 1 << 22  # That are copied, from a device or out of a strided view.


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements in row-major order, with no copy if they lie so on the CPU."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def digest(value: Any) -> int:
    """XXH3 of tensors, arrays and plain values, however nested. Other objects count by class."""
    _update(hashed := xxhash.xxh3_64(), value)
    return hashed.intdigest() >> 8


def digest_of_rows(parts: Iterable[Tensor]) -> int:
    """Of the values of ``torch.cat(parts)``."""
    hashed = xxhash.xxh3_64()
    for part in parts:
        _update_by_rows(hashed, part)
    return hashed.intdigest() >> 8


def defining_parts(value: Distribution | Transform) -> dict[str, Any]:
    """Its arguments alone: the other attributes are caches."""
    if isinstance(value, Transform):
        own = (n for n in vars(value) if not (n.startswith("_") or hasattr(type(value), n)))
        return {name: getattr(value, name) for name in own}
    names = (*value.arg_constraints, "index", "transforms")
    return {n: v for n, v in vars(value).items() if n in names or isinstance(v, Distribution)}


def _update(hashed: xxhash.xxh3_64, value: Any) -> None:
    def note(*words: object) -> None:
        hashed.update(repr(words).encode())

    if isinstance(value, bool | int | float | str | bytes | range | None):
        note(value)
    elif isinstance(value, Tensor):
        note(value.dtype, *value.shape)
        _update_by_rows(hashed, value)
    elif isinstance(value, Mapping):
        _update(hashed, list(value.items()))
    elif isinstance(value, list | tuple):
        note("items", len(value))
        for item in value:
            _update(hashed, item)
    elif isinstance(value, Distribution | Transform):
        _update(hashed, [type(value).__name__, defining_parts(value)])
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # Images too.
        array = np.asarray(value)
        note(array.dtype.str, *array.shape)
        _update(hashed, array.tolist()) if array.dtype.hasobject else hashed.update(array.tobytes())
    else:
        note(type(value).__name__)


def _update_by_rows(hashed: xxhash.xxh3_64, tensor: Tensor) -> None:
    if tensor.is_meta:
        return
    if tensor.layout is not torch.strided:  # Written out, it might not fit in memory.
        sparse = tensor.detach().to_sparse_coo().coalesce()
        _update(hashed, [sparse.indices(), sparse.values()])
    elif tensor.numel() <= _VALUES_AT_ONCE:
        hashed.update(bytes_of(tensor))
    else:
        rows = _VALUES_AT_ONCE // tensor[0].numel()
        for part in tensor.split(rows) if rows else tensor:
            _update_by_rows(hashed, part)
