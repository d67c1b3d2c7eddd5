"""Forward passes that differentiate the network, as force fields and physics-informed ones do."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Result = TypeVar("Result")


class InnerDerivatives:
    """Runs one model's forward passes so that any derivatives in them can be differentiated again.

    The first pass shows whether there are any. If not, later passes cost nothing more.
    """

    def __init__(self) -> None:
        self.found: bool | None = None

    def run(self, forward: Callable[[], Result], *, may_look: bool = True) -> Result:
        """``forward()``, which at the first look may be called twice."""
        if self.found is False or (self.found is None and not may_look):
            return forward()
        with _Differentiable(plain_norms=bool(self.found)) as seen:
            result = forward()
        self.found = self.found or seen.derivative
        return self.run(forward) if self.found and seen.fused_norm else result


class _Differentiable(TorchFunctionMode):
    def __init__(self, plain_norms: bool) -> None:
        super().__init__()
        self.plain_norms, self.derivative, self.fused_norm = plain_norms, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad:
            self.derivative = True
            # Force fields pass create_graph=self.training, which in eval mode hides the weights.
            if torch.is_grad_enabled():
                kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        elif name.endswith("make_dual"):  # Forward mode starts so.
            self.derivative = True
        elif name == "requires_grad_":
            return _require_grad(*args, **kwargs)
        elif func is functional.layer_norm:
            if self.plain_norms:
                return _layer_norm(*args, **kwargs)
            self.fused_norm = True
        return func(*args, **kwargs)


def _require_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """``torch.func`` refuses the method but not the attribute, and so chains can be batched."""
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    return tensor


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """torch's own has wrong third derivatives, and wrong second ones in forward mode."""
    axes = tuple(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    output = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    output = output if weight is None else output * weight
    return output if bias is None else output + bias
