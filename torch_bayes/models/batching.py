"""What a model needs in order to run on several sets of weights at once, under ``vmap``."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..data.batches import tensors_in

_WITHOUT_A_RULE = {
    *("gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell", "embedding_bag", "bilinear"),
    *("histc", "bincount", "grouped_mm", "_grouped_mm", "scatter_reduce", "scatter_reduce_"),
}
_VALUES_IN_A_TOKEN = 256  # About what an embedding makes of an integer.


class Batchable(TorchFunctionMode):
    """Has attention take its plain forms, and raises at what is better run a draw at a time.

    Args:
        most_values: That an operation's argument may have for one draw.
    """

    def __init__(self, most_values: float = math.inf) -> None:
        super().__init__()
        self.most_values = most_values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _WITHOUT_A_RULE or kwargs.get("max_norm"):
            raise NotImplementedError("vmap would loop over the draws, with a warning.")
        if self.most_values < math.inf:
            for own in args:
                if isinstance(own, Tensor) and own.numel() > self.most_values:
                    raise MemoryError("The activations are too large to batch.")
        if func is functional.multi_head_attention_forward:
            if any(kwargs.get(mask) is not None for mask in ("attn_mask", "key_padding_mask")):
                raise NotImplementedError("The plain form gives NaN where a whole row is masked.")
            output, weights = func(*args, **kwargs | {"need_weights": True})
            return output, weights if kwargs.get("need_weights", True) else None
        if func is functional.scaled_dot_product_attention and len(args) > 2:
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
