"""The operations that the reader knows, however a model spells them: module, function or method."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..priors import Erf, FractionalStep, Step

LayerRule = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


class Registration(NamedTuple):
    rule: LayerRule | None
    gaussian: bool


REGISTERED: dict[type[nn.Module], Registration] = {}

RECTIFIERS = {"relu", "leaky_relu", "abs"}
ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "pow"}
ELEMENTWISE = RECTIFIERS | ARITHMETIC | {"activation", "sign", "erf", "tanh", "sigmoid"}
ELEMENTWISE |= {"gelu", "silu", "mish", "elu", "celu", "selu", "relu6", "softplus", "softsign"}
ELEMENTWISE |= {"hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink"}
ELEMENTWISE |= {"logsigmoid", "threshold", "clamp", "clip", "maximum", "minimum", "square", "sqrt"}
ELEMENTWISE |= {"sin", "cos", "atan", "asinh", "exp", "expm1", "log", "log1p"}
RESHAPES = {"flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"}
UNCHANGING = {"identity", "dropout", "contiguous", "clone", "float", "double"}

_ACTIVATIONS = (
    *(nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.CELU, nn.SELU, nn.Softplus, nn.Softsign, nn.Hardtanh),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink, nn.LogSigmoid),
    *(nn.Threshold, FractionalStep),
)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_MODULES: dict[type, str] = {
    **dict.fromkeys((nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d), "affine"),
    **dict.fromkeys(_ACTIVATIONS, "activation"),
    **dict.fromkeys((nn.Identity, *_DROPOUTS), "identity"),  # The model is read in eval mode.
    **dict.fromkeys((nn.ReLU, nn.LeakyReLU, nn.RReLU), "leaky_relu"),
    **{nn.Tanh: "tanh", nn.Sigmoid: "sigmoid", Step: "sign", Erf: "erf"},
    **{nn.Flatten: "flatten", nn.Unflatten: "unflatten"},
}
_FUNCTIONS: dict[Any, str] = {
    function: name
    for library in (torch, torch.special, functional, operator)
    for known in ELEMENTWISE | RESHAPES | UNCHANGING
    for name in (known, f"{known}_")
    if callable(function := getattr(library, name, None))
}
_FUNCTIONS |= {getattr(operator, f"i{name}"): f"{name}_" for name in ARITHMETIC - {"div", "neg"}}


def known_class(module: nn.Module) -> type | None:
    """The class whose rule serves this module: a subclass must run as its parent does."""
    for kind in type(module).__mro__:
        if kind in REGISTERED or kind in _MODULES:
            heirs = type(module).__mro__[: type(module).__mro__.index(kind)]
            own = {name for each in (module, *heirs) for name in vars(each)}
            methods = {name for name in own if callable(getattr(kind, name, None))}
            harmless = {"__init__", "reset_parameters", "extra_repr", "__repr__"}
            return kind if methods <= harmless else None
    return None


def module_operation(module: nn.Module) -> str | None:
    if (kind := known_class(module)) is None:
        return None
    return "registered" if kind in REGISTERED else _MODULES[kind]


def is_random(module: nn.Module) -> bool:
    return module.training and isinstance(module, (*_DROPOUTS, nn.RReLU))


def function_operation(target: Any) -> str | None:
    """As for a tensor's methods, the name ends in an underscore if it works in place."""
    return _FUNCTIONS.get(target)
