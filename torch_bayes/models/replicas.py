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
_MUTABLE = _MAPPINGS | {list, set}
_MOST_ITEMS = 1000  # A longer list of plain values, such as a vocabulary, is shared.


def replica(model: Module) -> Module:
    """A model whose modes, attributes and hooks can change, and whose tensors can be swapped.

    Unlike ``copy.deepcopy`` it copies no weight, and leaves alone what it does not know, such as a
    lock or a trainer. Compiled parts run eagerly, and DDP sends no message.
    """
    return _Copier().replica(model)


class _Copier:
    def __init__(self) -> None:
        #: Each copy, by the id of its original.
        self.made: dict[int, Any] = {}
        #: The other objects that modules hold as attributes.
        self.helpers: dict[int, Any] = {}
        self._unfilled: list[Any] = []
        self._originals: list[Any] = []  # So that no id is used again.

    def replica(self, model: Module) -> Module:
        made, states = self.made, []
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                made[id(module)] = other = _blank(type(module))
                # The base class leaves out the work of module.compile().
                vars(other).update(nn.Module.__getstate__(module))
                if is_compiled_or_ddp(module):
                    vars(other)["forward"] = next(module.children()).__call__
                states.append(vars(other))
            elif id(module) not in made:  # Its state is not Python's, and cannot be shared.
                scripted = zip(module.modules(), copy.deepcopy(module).modules(), strict=True)
                made |= {id(own): other for own, other in scripted}
        # Containers come first, so that a hook which shares one with its module finds the copy.
        others = []
        for state in states:
            for name, value in state.items():
                if (kind := type(value)) in _MUTABLE:
                    state[name] = self._container(value)
                elif kind not in _PLAIN:
                    self.helpers[id(value)] = value
                    others.append((state, name))
        self._fill()
        for state, name in others:
            state[name] = self._item(state[name])
        self._fill()
        return made[id(model)]

    def _container(self, value: Any) -> Any:
        if (other := self.made.get(id(value))) is not None:
            return other
        if len(value) > _MOST_ITEMS:
            first = next(iter(value.values() if type(value) in _MAPPINGS else value))
            if type(first) in _PLAIN:
                return value
        self._originals.append(value)
        self.made[id(value)] = other = value.copy()  # In one call: another thread may change it.
        if other and type(other) is not set:
            self._unfilled.append(other)
        return other

    def _fill(self) -> None:
        while self._unfilled:
            container = self._unfilled.pop()
            items = enumerate(container) if type(container) is list else tuple(container.items())
            for key, item in items:
                if type(item) not in _PLAIN and not isinstance(item, torch.Tensor):
                    container[key] = self._item(item)

    def _item(self, value: Any) -> Any:
        if type(value) in _MUTABLE:
            return self._container(value)
        if type(value) is tuple and len(value) <= _MOST_ITEMS:
            return tuple(item if type(item) in _PLAIN else self._item(item) for item in value)
        return self._rebound(value)

    def _rebound(self, value: Any) -> Any:
        """A method, partial or closure gets the copies of what it holds, and keeps all else."""
        if id(value) in self.made:
            return self.made[id(value)]
        if isinstance(value, types.MethodType):
            return types.MethodType(self._rebound(value.__func__), self._owner(value.__self__))
        if type(value) is functools.partial:
            keywords = {name: self._rebound(item) for name, item in value.keywords.items()}
            function, *arguments = map(self._rebound, (value.func, *value.args))
            vars(bound := functools.partial(function, *arguments, **keywords)).update(vars(value))
            return bound
        if not isinstance(value, types.FunctionType) or not value.__closure__:
            return value
        self._originals.append(value)
        self.made[id(value)] = value  # For a function that calls itself.
        cells = tuple(map(self._cell, value.__closure__))
        if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
            code, defaults = value.__code__, value.__defaults__
            other = types.FunctionType(code, value.__globals__, None, defaults, cells)
            other.__kwdefaults__ = value.__kwdefaults__
            self.made[id(value)] = functools.update_wrapper(other, value)
        return self.made[id(value)]

    def _owner(self, value: Any) -> Any:
        """An attribute whose method is a hook keeps what the hook sees, as timm's features do."""
        if id(value) not in self.made and id(value) in self.helpers and _is_plain_object(value):
            self.made[id(value)] = other = _blank(type(value))
            vars(other).update(vars(value))
            self._unfilled.append(vars(other))
        return self._rebound(value)

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            content = cell.cell_contents
        except ValueError:  # Its variable has no value yet.
            return cell
        return cell if (other := self._rebound(content)) is content else types.CellType(other)


def _is_plain_object(value: Any) -> bool:
    kind: Any = type(value)
    is_python = kind.__new__ is object.__new__ and not hasattr(value, "__slots__")
    return is_python and hasattr(value, "__dict__") and not isinstance(value, nn.Module)


def _blank(kind: type) -> Any:
    if hasattr(kind, "__del__"):  # It would release what the original holds, such as its hooks.
        own = {"__del__": lambda _: None, "__module__": kind.__module__}
        kind = type(kind.__name__, (kind,), own)
    return object.__new__(kind)
