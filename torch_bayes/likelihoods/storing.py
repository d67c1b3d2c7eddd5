"""A likelihood as plain values in a file's header, beside its tensors."""

import contextlib
import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .base import Likelihood, checked_likelihood, stored_name

Record = dict[str, Any]

PREFIX, SETTINGS = "likelihood.", "likelihood_settings"

# Files name these by their class alone, as release 0.1.0 did.
_BY_NAME_ALONE: dict[str, Record] = {
    "Categorical": {},
    "Bernoulli": {},
    "HeteroscedasticGaussian": {},
    "Gaussian": {"std": {"tensor": "std"}},
}


def described(likelihood: Likelihood | None) -> Record:
    """Its class's name, and its settings where those say more and a file can hold them."""
    if likelihood is None:
        return {"likelihood": None}
    name = type(likelihood).__name__
    if name in _BY_NAME_ALONE and likelihood.parameter_priors:
        name += " with a prior"
    tensors = {id(t): key for key, t in likelihood.state_dict(keep_vars=True).items()}
    with contextlib.suppress(NotImplementedError):
        if (record := _encoded(likelihood, tensors))["settings"] != _BY_NAME_ALONE.get(name):
            return {"likelihood": name, SETTINGS: record}
    return {"likelihood": name}


def check_same(
    description: Mapping[str, Any], likelihood: Likelihood | None, source: object
) -> None:
    own, name = described(likelihood), description["likelihood"]
    if name not in (None, own["likelihood"]):
        raise ValueError(
            f"{source} was made with the likelihood {name}, not {own['likelihood']}. Pass the same "
            "one as likelihood=."
        )
    if description.get(SETTINGS) not in (None, own.get(SETTINGS)):
        raise ValueError(
            f"{source} was made with other settings of {name}: {description[SETTINGS]['settings']}."
            " Leave out likelihood=, or pass the same one."
        )


def rebuilt(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Likelihood | None:
    """With those of ``tensors`` that are named "likelihood.…". None if it must be given."""
    name, record = description["likelihood"], description.get(SETTINGS)
    if record is None and name in _BY_NAME_ALONE:
        record = {"likelihood": name, "settings": _BY_NAME_ALONE[name]}
    own = {key.removeprefix(PREFIX): t for key, t in tensors.items() if key.startswith(PREFIX)}
    try:
        likelihood: Likelihood | None = _decoded(record, own)
    except NotImplementedError:
        return None
    return likelihood and _holding(likelihood, own)


def packed(likelihood: Likelihood) -> dict[str, Tensor]:
    return {PREFIX + key: tensor for key, tensor in likelihood.state_dict().items()}


def restored(
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    given: Likelihood | None,
    source: object,
) -> Likelihood:
    """The stored one, or a copy of the ``given`` one that holds the stored tensors."""
    if given is None and (likelihood := rebuilt(description, tensors)) is not None:
        return likelihood
    check_same(description, given and checked_likelihood(given), source)
    own = {key.removeprefix(PREFIX): t for key, t in tensors.items() if key.startswith(PREFIX)}
    likelihood = copy.deepcopy(checked_likelihood(given))
    shapes = [{key: t.shape for key, t in each.items()} for each in (own, likelihood.state_dict())]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"{source} was made with a likelihood that holds {shapes[0]}, but this one holds "
            f"{shapes[1]}. Pass the same one as likelihood=."
        )
    return _holding(likelihood, own)


def _holding(likelihood: Likelihood, tensors: Mapping[str, Tensor]) -> Likelihood:
    for key, own in likelihood.state_dict(keep_vars=True).items():
        own.data = tensors[key].detach().to(own.device, copy=True)  # In the type that it had.
    return likelihood


def _encoded(value: Any, tensors: Mapping[int, str]) -> Any:
    if isinstance(value, Likelihood):
        if "stored_settings" not in vars(type(value)):
            raise NotImplementedError
        settings = value.stored_settings() | ({"ignore_nan": True} if value.ignore_nan else {})
        encoded = {name: _encoded(each, tensors) for name, each in settings.items()}
        return {"likelihood": stored_name(type(value)), "settings": encoded}
    if isinstance(value, Distribution):
        if (kind := type(value)) is not getattr(torch.distributions, kind.__name__, None):
            raise NotImplementedError
        names = [n for n in value.arg_constraints if n in inspect.signature(kind).parameters]
        if not names:
            raise NotImplementedError
        return {"prior": kind.__name__, "settings": {n: getattr(value, n).tolist() for n in names}}
    if isinstance(value, Tensor):
        return (
            {"tensor": tensors[id(value)]} if id(value) in tensors else {"values": value.tolist()}
        )
    if isinstance(value, tuple | list):
        return [_encoded(each, tensors) for each in value]
    if not isinstance(value, bool | int | float | str | None):
        raise NotImplementedError
    return value


def _decoded(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decoded(each, tensors) for each in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value or "values" in value:
        return (
            tensors[value["tensor"]].clone() if "tensor" in value else torch.tensor(value["values"])
        )
    if "prior" in value:
        kind = getattr(torch.distributions, value["prior"], None)
        if not (isinstance(kind, type) and issubclass(kind, Distribution)):
            raise NotImplementedError
        arguments: Record = {name: torch.tensor(own) for name, own in value["settings"].items()}
        return kind(**arguments)
    if value["likelihood"] not in Likelihood.stored_kinds:
        raise NotImplementedError
    settings = {name: _decoded(each, tensors) for name, each in value["settings"].items()}
    return Likelihood.stored_kinds[value["likelihood"]](**settings)
