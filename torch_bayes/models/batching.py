"""What a model needs in order to run on several sets of weights at once, under ``vmap``."""

from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..data.batches import tensors_in

_VALUES_IN_A_TOKEN = 256  # About what an embedding makes of an integer.


class BatchableAttention(TorchFunctionMode):
    """Fused attention has no rule for ``vmap``. While this is on, torch takes its plain forms."""

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            self.was_needed = True
            output, weights = func(*args, **kwargs | {"need_weights": True})
            return output, weights if kwargs.get("need_weights", True) else None
        if func is functional.scaled_dot_product_attention and len(args) > 2:
            self.was_needed = True
            return func(*(own[None] for own in args[:3]), *args[3:], **kwargs)[0]  # Five axes.
        return func(*args, **kwargs)


def leave_fast_paths(model: nn.Module) -> None:
    """Of torch's transformer layers, in a private model that stays in eval mode."""
    for module in model.modules():
        if type(module) is nn.MultiheadAttention:
            module.training, module.dropout = True, 0.0
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def has_hooks(model: nn.Module) -> bool:
    """A hook may keep what it sees, which under ``vmap`` is of no use outside it."""
    return any(
        value and name.endswith("_hooks") and "state_dict" not in name
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, dict)
    )


def breadth(inputs: Any) -> int:
    """A measure of the activations that these inputs will need."""
    sizes = (
        tensor.numel() * (1 if tensor.is_floating_point() else _VALUES_IN_A_TOKEN)
        for tensor in tensors_in(inputs)
    )
    return max([1, *sizes])
