"""Sees through the modules that DDP, ``torch.compile`` and activation checkpointing wrap in."""

from collections.abc import Callable, Iterator

from torch import nn

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_BY_NAME = ("OptimizedModule", "CheckpointWrapper", "OffloadWrapper")  # torch exports none.


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any outer wrappers, which runs without compiling or waiting for a rank."""
    while is_wrapper(model):
        model = next(model.children())
    return model


def plain_names(model: nn.Module, prefix: str = "") -> Callable[[str], str]:
    """Gives each of the model's tensors the name that it would have with no wrapper anywhere."""
    cuts: dict[str, list[str]] = {}  # From a plain path to the parts that wrappers add after it.

    def plain(name: str) -> str:
        if not cuts:
            return name
        path, added = "", cuts.get("", [])
        for part in name.split("."):
            if part in added:  # Some wrappers hide their own part from the state dict.
                added = added[added.index(part) + 1 :]
            else:
                added = cuts.get(path := f"{path}.{part}" if path else part, [])
        return path

    for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        if is_wrapper(module):
            cuts.setdefault(plain(path), []).append(next(module.named_children())[0])
    return plain


def plain_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """``named_modules``, as they would be with no wrapper anywhere. Reused ones come each time."""
    plain, modules = plain_names(model), model.named_modules(remove_duplicate=False)
    return ((plain(name), module) for name, module in modules if not is_wrapper(module))


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or type(module).__name__ in _BY_NAME


def is_compiled_or_ddp(module: nn.Module) -> bool:
    """Whether it is a wrapper that keeps its own hold on the model, and changes no result."""
    return isinstance(module, _PARALLEL[0]) or type(module).__name__ == _BY_NAME[0]
