"""What GPUs do otherwise: Apple's have no float64, and NVIDIA's have TF32 and cuDNN."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

Scope = contextlib.AbstractContextManager[None]

_HOST = torch.device("cpu")


def wide_device(device: torch.device) -> torch.device:
    """Where float64 work on that device's tensors is done."""
    return _HOST if device.type == "mps" else device


def widened(tensor: Tensor) -> Tensor:
    """In float64, which for Apple's GPUs means on the host."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def host_float64(value: Any) -> Tensor:
    """In two steps: in one, torch 2.14.0 gives zeros for a tensor on Apple's GPUs."""
    own = value.cpu() if isinstance(value, Tensor) else value
    return torch.as_tensor(own, dtype=torch.float64, device="cpu")


def placed(tensor: Tensor, device: torch.device | None) -> Tensor:
    """On the device, and in float32 if it has nothing wider."""
    if device is not None and device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return tensor.to(device)


def require_float64(device: torch.device | None, subject: str, other_fix: str = "") -> None:
    if device is not None and device.type == "mps":
        raise TypeError(
            f"{subject} needs float64, which Apple's GPUs lack. Call model.cpu() first{other_fix}."
        )


def moved(distribution: Distribution, device: torch.device) -> Distribution:
    """A twin whose tensors are on the device. Gradients pass to the original's."""
    twins: dict[int, Any] = {}

    def twin_of(value: Any) -> Any:
        """Not by ``copy``, which drops the transform that an inverse transform stands for."""
        if isinstance(value, Tensor):
            if device.type == "cuda" and value.is_cpu and not value.ndim:
                # A sum can be captured in a graph, and a copy from the host cannot.
                return torch.zeros((), dtype=value.dtype, device=device) + value
            return placed(value, device)
        if type(value) in (list, tuple):
            return type(value)(map(twin_of, value))
        if not isinstance(value, Distribution | Transform) or isinstance(value, nn.Module):
            return value
        if id(value) not in twins:  # A transform and its inverse may refer to each other.
            twins[id(value)] = twin = object.__new__(type(value))
            vars(twin).update({name: twin_of(item) for name, item in vars(value).items()})
        return twins[id(value)]

    return twin_of(distribution)


def without_tf32(device: torch.device | None) -> Scope:
    """TF32 keeps three digits of a product, and cuDNN uses it by default."""
    return _without_tf32() if device and device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Torch's older switches would not come back as they were, so only the newer are set."""
    try:
        with _TF32.held():
            yield
    except RuntimeError as error:
        if "TF32" not in str(error).upper():
            raise
        raise RuntimeError(
            "TF32 is turned off for this work, and the model reads torch's older switches for it, "
            "as cudnn.flags() does. Turn those off first: set torch.backends.cudnn.allow_tf32 and "
            "torch.backends.cuda.matmul.allow_tf32 to False."
        ) from error


def has_cudnn_layers(model: nn.Module) -> bool:
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return any(param.is_cuda for module in recurrent for param in module.parameters())


def needs_cudnn_off(model: nn.Module) -> bool:
    """For a backward pass through the model as it stands."""
    return any(
        isinstance(module, nn.RNNBase) and not module.training and has_cudnn_layers(module)
        for module in model.modules()
    )


def without_cudnn(is_needed: bool) -> Scope:
    """Its recurrent layers move their weights in memory, and have no backward pass in eval mode."""
    return _CUDNN.held() if is_needed else contextlib.nullcontext()


class _Override:
    """Of the process's settings. They come back when the last thread that holds it lets go."""

    def __init__(self, change: Callable[[contextlib.ExitStack], None]) -> None:
        self._change, self._undo = change, contextlib.ExitStack()
        self._lock, self._holders = threading.Lock(), 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._change(self._undo)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


def _turn_tf32_off(undo: contextlib.ExitStack) -> None:
    """A setting that is "none" reads as the one above it, so only what still differs is touched."""
    backends: Any = torch.backends
    cudnn = backends.cudnn  # Its own setting stands above all three of the others.
    inherited = backends.fp32_precision == cudnn.fp32_precision
    undo.callback(setattr, cudnn, "fp32_precision", "none" if inherited else cudnn.fp32_precision)
    cudnn.fp32_precision = "ieee"
    for operation in (backends.cuda.matmul, cudnn.conv, cudnn.rnn):
        if operation.fp32_precision == "tf32":
            undo.callback(setattr, operation, "fp32_precision", "tf32")
            operation.fp32_precision = "ieee"


def _turn_cudnn_off(undo: contextlib.ExitStack) -> None:
    # cudnn.flags() would also read the older switches for TF32, which raise once the newer are set.
    undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
    torch.backends.cudnn.enabled = False


_TF32, _CUDNN = _Override(_turn_tf32_off), _Override(_turn_cudnn_off)
