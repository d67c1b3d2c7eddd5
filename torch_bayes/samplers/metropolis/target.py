"""The posterior as a function of one vector: U(θ) = N·L(θ) + ½·Σ α·(θ − m)², from a closure."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...devices import widened, without_tf32


class Point(NamedTuple):
    """A position, with the closure's loss L there and, if it is finite and wanted, ∇L."""

    position: Tensor
    loss: float
    grad: Tensor | None = None

    @classmethod
    def at(cls, position: Tensor, loss: float, grad: Tensor | None) -> "Point":
        return cls(position, loss, grad) if math.isfinite(loss) else cls(position, math.inf)


class Potential:
    """What the integrator needs of U. ``precisions`` holds α for each element, and ``mean`` m."""

    def __init__(self, precisions: Tensor, num_data: int, mean: Tensor | None = None) -> None:
        self.precisions, self.num_data, self.mean = precisions, num_data, mean

    def evaluate(self, position: Tensor) -> Point:
        raise NotImplementedError

    def slope(self, point: Point) -> Tensor:
        """∇U."""
        assert point.grad is not None
        return (self.precisions * self.offset(point.position)).add_(point.grad, alpha=self.num_data)

    def offset(self, position: Tensor) -> Tensor:
        return position if self.mean is None else position - self.mean


class Target(Potential):
    """Moves the parameters to a position, and evaluates the closure there.

    Args:
        params: The parameters that move, in the order of the vector.
        precisions, means: α and m for each of them.
    """

    #: 0 for each element that is a constant, and 1 for the others; None if all move.
    moving: Tensor | None = None

    def __init__(
        self,
        params: Sequence[Tensor],
        precisions: Sequence[float | Tensor],
        closure: Callable[..., Any],
        num_data: int,
        temperature: float,
        means: Sequence[Tensor | None] = (),
    ) -> None:
        self.params, self.closure, self.temperature = params, closure, temperature
        is_double = any(param.dtype == torch.float64 for param in params)
        self.dtype, self.device = torch.float64 if is_double else torch.float32, params[0].device
        self.sizes, self.evaluations = [param.numel() for param in params], 0
        super().__init__(self.spread(precisions), num_data)
        if any(mean is not None for mean in means):
            self.mean = self.spread([0.0 if mean is None else mean for mean in means])

    @functools.cached_property
    def _flat(self) -> list[Tensor] | None:
        """Where the parameters are plain, one call fills them all through these views."""
        own = (self.dtype, self.device, True)
        is_plain = all((p.dtype, p.device, p.is_contiguous()) == own for p in self.params)
        return [param.detach().view(-1) for param in self.params] if is_plain else None

    @property
    def dimensions(self) -> int:
        """The elements that move."""
        return sum(self.sizes) if self.moving is None else int(self.moving.count_nonzero())

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        own, parts = (self.device, self.dtype), (t.detach().reshape(-1) for t in tensors)
        return torch.cat([t if (t.device, t.dtype) == own else t.to(*own) for t in parts])

    def spread(self, values: Sequence[float | Tensor]) -> Tensor:
        """The vector of values that each broadcast to their parameter."""
        if len(set(values)) == 1 and isinstance(values[0], float):
            return torch.full((sum(self.sizes),), values[0], dtype=self.dtype, device=self.device)
        tensors = (torch.as_tensor(value, dtype=self.dtype) for value in values)
        return self.join([t.expand(p.shape) for t, p in zip(tensors, self.params, strict=True)])

    def restrict(self, masks: Sequence[Tensor]) -> Tensor:
        """Make the elements outside ``masks`` constants, with no prior. Returns ``moving``."""
        self.moving = self.spread(masks)
        self.precisions = self.precisions * self.moving
        return self.moving

    def split(self, vector: Tensor) -> list[Tensor]:
        parts = zip(vector.split_with_sizes(self.sizes), self.params, strict=True)
        return [part.view(param.shape) for part, param in parts]

    def move_to(self, position: Tensor) -> None:
        if not position.is_cpu:  # In any forward pass, cuDNN may move weights to new memory.
            vars(self).pop("_flat", None)
        if self._flat is not None:
            torch.split_with_sizes_copy(position, self.sizes, out=self._flat)
            torch.autograd.graph.increment_version(self.params)  # That call does not.
        else:
            for param, part in zip(self.params, self.split(position), strict=True):
                param.detach().copy_(part)
        torch.clear_autocast_cache()  # Or an enclosing autocast block would keep the old weights.

    def evaluate(self, position: Tensor, with_gradient: bool = True) -> Point:
        self.move_to(position)
        self.evaluations += 1
        try:
            loss = as_loss(call(self.closure, self.params))
        except Exception:
            if position.isfinite().all():
                raise
            loss = math.inf  # Many closures refuse parameters that are NaN.
        if not math.isfinite(loss):
            return Point(position, math.inf)
        return Point(position, loss, self.gradient() if with_gradient else None)

    def gradient(self) -> Tensor:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.params]
        try:
            joined = torch.cat([grad if grad.ndim == 1 else grad.flatten() for grad in grads])
        except RuntimeError:  # Some are sparse, or on another device.
            return self.join([grad.to_dense() for grad in grads])
        return joined.detach() if joined.requires_grad else joined

    def prior_energy(self, position: Tensor) -> float:
        return squared_norm(self.offset(position), self.precisions) / 2

    def energy(self, point: Point, momentum: Tensor | None = None) -> float:
        """H/T, in float64. It is infinite, never NaN, where anything is not finite."""
        total = self.num_data * point.loss + self.prior_energy(point.position)
        total += 0.0 if momentum is None else squared_norm(momentum) / 2
        return total / self.temperature if math.isfinite(total) else math.inf


def call(closure: Callable[[], Any], params: Sequence[Tensor]) -> Any:
    for param in params:  # A closure that forgot to zero them would bend every trajectory.
        param.grad = None
    if not (params and params[0].is_cuda):
        return closure() if torch.is_grad_enabled() else torch.enable_grad()(closure)()
    try:
        with torch.enable_grad(), without_tf32(params[0].device):
            return closure()
    except RuntimeError as error:
        if "cudnn RNN backward" not in str(error):
            raise
        raise RuntimeError(
            "cuDNN has no backward pass for a recurrent layer in eval mode. Keep that layer in "
            "train mode with dropout=0, set torch.backends.cudnn.enabled = False, or use tb.sample."
        ) from error


def as_loss(value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.itemsize < 4:
            raise TypeError(
                f"The closure's loss is {value.dtype}, too coarse for the acceptance test. Compute "
                "it outside autocast."
            )
        return value.item()
    if isinstance(value, int | float):
        return float(value)
    found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise TypeError(f"The closure must return the mean loss as one number, but returned {found}.")


def squared_norm(vector: Tensor, weights: Tensor | None = None) -> float:
    wide = widened(vector)
    if weights is None:
        return torch.dot(wide, wide).item()
    return torch.dot(wide, wide * weights.to(wide.device)).item()
