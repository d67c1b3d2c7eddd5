"""Sees through the modules that DDP, ``torch.compile`` and activation checkpointing wrap in."""

from collections.abc import Callable

from torch import nn

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_BY_NAME = ("OptimizedModule", "CheckpointWrapper", "OffloadWrapper")  # torch exports none.


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any outer wrappers, which runs without compiling or waiting for a rank."""
    while _is_wrapper(model):
        model = next(model.children())
    return model


def plain_names(model: nn.Module, prefix: str = "") -> Callable[[str], str]:
    """Gives each of the model's tensors the name that it would have with no wrapper anywhere."""
    cuts: list[tuple[str, str]] = []

    def plain(name: str) -> str:
        for inner, outer in cuts:
            if name.startswith(inner):
                name = outer + name.removeprefix(inner)
        return name

    for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        if _is_wrapper(module):
            outer = plain(f"{path}.") if path else ""
            cuts.append((f"{outer}{next(module.named_children())[0]}.", outer))
    return plain


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or type(module).__name__ in _BY_NAME
