"""Randomness that depends on a seed and a position alone, so that a run resumes exactly."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from .checks import as_seed


def keyed_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


@contextlib.contextmanager
def seeded(*key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the global generators of the CPU and ``device``, and puts them back afterwards.

    Dropout, shuffling loaders and users' own callables all draw from those.
    """
    seed, saved = keyed_seed(*key), torch.get_rng_state()
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_rng_state, saved)
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type != "cpu":
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


@contextlib.contextmanager
def keeping_other_generators() -> Iterator[None]:
    """Puts back Python's and NumPy's, which augmentations draw from."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def all_seeded(*key: int | str) -> Iterator[None]:
    """``seeded``, for Python's and NumPy's generators too."""
    with seeded(*key), keeping_other_generators():
        random.seed(seed := keyed_seed(*key) % 2**32)
        np.random.seed(seed)
        yield


def as_generator(seed: int | None, generator: torch.Generator | None) -> torch.Generator | None:
    """From either spelling. None stands for the global one."""
    if seed is None:
        return generator
    if generator is not None:
        raise ValueError("Give seed= or generator=, not both.")
    return torch.Generator().manual_seed(as_seed(seed))
