"""Checks of arguments, sizes and chains, with errors that name the cause and the fix."""

import functools
import math
import numbers
from collections.abc import Iterable

import torch
from torch import Tensor


class DivergenceError(RuntimeError):
    """Weights or outputs have become NaN or infinite."""


def divergence_message(step: int | None) -> str:
    when = "" if step is None else f" by step {step}"
    return (
        f"The chain has diverged: it reached NaN or infinity{when}. Lower lr, and check that the "
        "data are finite and that the loss is a mean over examples, not a sum."
    )


def all_finite(tensors: Iterable[Tensor]) -> bool:
    # The extremes show NaN and infinity without the temporary that isfinite would make.
    floats = (
        tensor.detach() for tensor in tensors if tensor.is_floating_point() and tensor.numel()
    )
    return all(math.isfinite(extreme) for tensor in floats for extreme in tensor.aminmax())


def as_real(name: str, value: object, *, positive: bool = False, hint: str = "") -> float:
    """``value`` as a finite float that is at least 0, or above 0 if ``positive``."""
    if type(value) is float and 0 < value < math.inf:  # Samplers come here at every step.
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if 0 < number < math.inf or (number == 0 and not positive):
            return number
    bound = "above 0" if positive else "that is not negative"
    raise ValueError(f"{name} must be a finite number {bound}, but is {value!r}. {hint}".strip())


def as_count(name: str, value: object, *, least: int = 0, hint: str = "") -> int:
    """``value`` as an int that is at least ``least``. Whole floats such as 6e4 count."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least:
        return int(value)
    raise ValueError(
        f"{name} must be a whole number of at least {least}, but is {value!r}. {hint}".strip()
    )


def as_seed(seed: object) -> int:
    """``seed`` as an int below 2⁶⁴; None draws one from the global generator."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    if (number := as_count("seed", seed)) >= 2**64:
        raise ValueError(f"seed must be below 2**64, but is {number}.")
    return number


@functools.cache
def memory_limit() -> int:
    """The most bytes that one result may take: half of the machine's memory."""
    import psutil  # type: ignore[import-untyped, unused-ignore]

    return psutil.virtual_memory().total // 2


def limit_on(device: torch.device | None) -> int:
    """``memory_limit``, or half of a GPU's own memory."""
    if device is not None and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    return memory_limit()


def check_fits(size: int, what: str, fix: str, device: torch.device | None = None) -> None:
    """Refuse to allocate ``size`` bytes past the limit."""
    if size > (limit := limit_on(device)):
        owner = "the GPU's" if device is not None and device.type == "cuda" else "this machine's"
        raise MemoryError(
            f"{what} would take {size / 1e9:.3g} GB, past the limit of {limit / 1e9:.3g} GB (half "
            f"of {owner} memory). {fix}"
        )
