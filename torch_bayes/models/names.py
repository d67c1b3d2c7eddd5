"""Finds parameters by the names that users give: of parameters, of modules, or patterns."""

from collections.abc import Container, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

Names = str | Iterable[str]
Groups = str | Mapping[str, Names]

_SHOWN = 12


def aliases(model: nn.Module, also: Container[str] = (), untie: bool = False) -> dict[str, str]:
    """Every name of each trainable parameter, with its first one. Tied weights have several.

    With ``untie``, tied weights count as a parameter for each module that holds them.
    """
    first: dict[object, str] = {}
    found = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        key = (model.get_submodule(layer_of(name)), id(param)) if untie else id(param)
        is_trainable = param.requires_grad and (nn.parameter.is_lazy(param) or param.numel())
        if is_trainable or name in also or key in first:
            found[name] = first.setdefault(key, name)
    return found


def as_names(patterns: Names, argument: str) -> str | list[str]:
    if isinstance(patterns, str):
        return patterns
    listed = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    if others := [each for each in listed if not isinstance(each, str)]:
        raise TypeError(
            f"{argument} takes names as in model.named_modules() and named_parameters(), not a "
            f"{type(others[0]).__name__}."
        )
    return listed


def chosen(subset: Names, known: Mapping[str, str]) -> list[str]:
    """The parameters of a subset; for the last layer, all that could be in it."""
    if not known:
        raise ValueError(
            "The model has no trainable parameters, and frozen ones are left out. Call "
            "requires_grad_(True) on those that the posterior should cover."
        )
    if not subset and subset != "":
        raise ValueError('subset is empty: pass "all", "last_layer", or some names.')
    argument = 'subset (which may be "all" or "last_layer")'
    return matching("" if subset in ("all", "last_layer") else subset, known, argument)


def matching(patterns: Names, known: Mapping[str, str], argument: str) -> list[str]:
    """The parameters that any of ``patterns`` names, in order. Each pattern must name some."""
    found: set[str] = set()
    patterns = as_names(patterns, argument)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = _named(pattern, known)
        if not hits:
            names = list(known)
            more = f" and {len(names) - _SHOWN} before those" if len(names) > _SHOWN else ""
            raise ValueError(
                f"{argument} names {pattern!r}, which is none of the parameters that it can choose "
                f"from, nor a module that holds one: {', '.join(names[-_SHOWN:])}{more}. Frozen "
                "parameters are left out."
            )
        found |= hits
    if len(found) == 1:
        return list(found)
    return [name for name in dict.fromkeys(known.values()) if name in found]


def refuse_shadowed(pattern: str, matched: list[str], taken: Container[str]) -> None:
    if pattern != "*" and all(name in taken for name in matched):
        raise ValueError(
            f"Earlier patterns already cover all that {pattern!r} names, and the first match wins. "
            "Put it before them."
        )


def grouped(groups: Groups, known: Mapping[str, str]) -> dict[str, list[str]]:
    """The parameters under each label. One that several labels name goes to the first."""
    labels: dict[str, str] = {}
    if isinstance(groups, Mapping):
        for label, patterns in groups.items():
            for name in matching(patterns, known, "groups"):
                labels.setdefault(name, label)
    elif groups in ("all", "layer", "tensor"):
        for name in known.values():
            labels[name] = {"all": "all", "layer": layer_of(name), "tensor": name}[groups]
    else:
        raise ValueError(
            'groups must be "all", "layer", "tensor", or a dict such as {"biases": "*.bias"}, but '
            f"is {groups!r}."
        )
    members: dict[str, list[str]] = {}
    for name, label in labels.items():
        members.setdefault(label, []).append(name)
    return members


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _named(pattern: str, known: Mapping[str, str]) -> set[str]:
    has_wildcards, inside = not set(pattern).isdisjoint("*?["), f"{pattern}." if pattern else ""
    if pattern in known and not has_wildcards:  # A prior may list thousands, each by its name.
        return {known[pattern]}
    return {
        first
        for name, first in known.items()
        if name == pattern
        or name.startswith(inside)
        or (has_wildcards and (fnmatchcase(name, pattern) or fnmatchcase(name, f"{inside}*")))
    }
