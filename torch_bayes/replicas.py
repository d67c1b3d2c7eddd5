"""New module objects that hold a model's own tensors."""

import collections
import copy
import functools
import types
from typing import Any, TypeVar

import torch
from torch import nn

from .wrappers import is_compiled_or_ddp

Module = TypeVar("Module", bound=nn.Module)

_PLAIN = frozenset({bool, int, float, str, types.NoneType})
_MAPPINGS = frozenset({dict, collections.OrderedDict, collections.defaultdict})
_SEQUENCES = frozenset({list, tuple, set})


def replica(model: Module) -> Module:
    """A model whose modes, attributes and hooks can change, and whose tensors can be swapped.

    Unlike ``copy.deepcopy`` it copies no weight, and leaves alone what it does not know, such as a
    lock or a trainer. Compiled parts run eagerly, and DDP sends no message.
    """
    made: dict[int, Any] = {}
    plain = []
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            made[id(module)] = object.__new__(type(module))
            plain.append(module)
        elif id(module) not in made:  # Its state is not Python's, and cannot be shared.
            scripted = zip(module.modules(), copy.deepcopy(module).modules(), strict=True)
            made |= {id(own): other for own, other in scripted}
    # All at once, so that no id is used again. The base class leaves out module.compile()'s work.
    states = [nn.Module.__getstate__(module) for module in plain]
    for module, state in zip(plain, states, strict=True):
        attributes = vars(made[id(module)])
        if is_compiled_or_ddp(module):
            state["forward"] = next(module.children()).__call__
        for name, value in state.items():
            attributes[name] = value if type(value) in _PLAIN else _copied(value, made)
    return made[id(model)]


def _copied(value: Any, made: dict[int, Any]) -> Any:
    kind = type(value)
    if kind not in _MAPPINGS and kind not in _SEQUENCES:
        return value if kind in _PLAIN else _rebound(value, made)
    if not value:
        return value if kind is tuple else value.copy()
    if id(value) not in made:
        made[id(value)] = value  # For a container that holds itself.
        # Each is copied in one call first: another thread may be changing it.
        if kind in _SEQUENCES:
            made[id(value)] = kind([_copied(item, made) for item in tuple(value)])
        else:
            made[id(value)] = other = value.copy()
            for key, item in tuple(other.items()):
                other[key] = _copied(item, made)
    return made[id(value)]


def _rebound(value: Any, made: dict[int, Any]) -> Any:
    """A method, partial or closure that holds a module gets its replica, and keeps all else."""
    if isinstance(value, nn.Module):
        return made.get(id(value), value)
    if isinstance(value, types.MethodType):
        return types.MethodType(_rebound(value.__func__, made), _rebound(value.__self__, made))
    if type(value) is functools.partial:
        keywords = {name: _rebound(item, made) for name, item in value.keywords.items()}
        function, *arguments = (_rebound(item, made) for item in (value.func, *value.args))
        vars(bound := functools.partial(function, *arguments, **keywords)).update(vars(value))
        return bound
    if not isinstance(value, types.FunctionType) or not value.__closure__:
        return value
    if id(value) not in made:
        made[id(value)] = value  # For a function that calls itself.
        cells = tuple(_cell(cell, made) for cell in value.__closure__)
        if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
            code, defaults = value.__code__, value.__defaults__
            other = types.FunctionType(code, value.__globals__, None, defaults, cells)
            other.__kwdefaults__ = value.__kwdefaults__
            made[id(value)] = functools.update_wrapper(other, value)
    return made[id(value)]


def _cell(cell: types.CellType, made: dict[int, Any]) -> types.CellType:
    try:
        content = cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return cell
    return cell if (other := _rebound(content, made)) is content else types.CellType(other)
