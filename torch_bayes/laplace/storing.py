"""A fit in a file. The weights stay with the user: the file holds their digests."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import files
from ..batches import Forward
from ..fingerprint import Fingerprint
from .blocks import Block
from .fitting import Fit
from .linearisation import Plan
from .network import Network
from .structures import kinds


def save(
    path: files.PathLike, fit: Fit, settings: dict[str, Any], extra: dict[str, Tensor]
) -> None:
    """``settings`` must hold the ``structure``."""
    tensors = {
        f"curvature.{index}.{name}": tensor
        for index, curvature in enumerate(fit.curvatures)
        for name, tensor in curvature.tensors.items()
    }
    metadata = {
        "settings": settings,
        "model": _description(fit.network),
        "layers": _layers(fit.network),
        "has_forward": fit.network.forward is not None,
        "plan": fit.plan._asdict() | {"blocks": [block._asdict() for block in fit.plan.blocks]},
        "parts": fit.parts,
        "std": None if fit.std is None else fit.std.tolist(),
        "squares": fit.squares.tolist(),
        "log_likelihood": fit.log_likelihood,
        "targets": fit.targets,
        "fingerprint": fit.fingerprint._asdict(),
    }
    files.write(path, "laplace", metadata, tensors | {f"extra.{k}": t for k, t in extra.items()})


def load(
    path: files.PathLike, model: nn.Module, forward: Forward | None
) -> tuple[Fit, dict[str, Any], dict[str, Tensor]]:
    with files.reading(path, "laplace") as (file, metadata):
        network = Network(model, forward)
        _check_matches(metadata["model"], _description(network), path)
        _check_call(metadata, network, path)
        blocks = [
            Block(**block | {"shapes": {n: tuple(shape) for n, shape in block["shapes"].items()}})
            for block in metadata["plan"]["blocks"]
        ]
        settings, parts, curvatures = metadata["settings"], metadata["parts"], []
        for index, (kind, own) in enumerate(kinds(settings["structure"], blocks)):
            tensors = {
                name: file.get_tensor(f"curvature.{index}.{name}").to(network.device, copy=True)
                for name in kind.layout(own, parts)
            }
            curvatures.append(kind(own, tensors))
        keys = file.keys()
        extra = {k[6:]: file.get_tensor(k).clone() for k in keys if k.startswith("extra.")}
    fit = Fit(
        network,
        Plan(**metadata["plan"] | {"blocks": blocks}),
        curvatures,
        parts,
        None if metadata["std"] is None else torch.tensor(metadata["std"], dtype=torch.float64),
        torch.tensor(metadata["squares"], dtype=torch.float64),
        metadata["log_likelihood"],
        metadata["targets"],
        Fingerprint(**metadata["fingerprint"]),
    )
    return fit, settings, extra


def _description(network: Network) -> dict[str, dict[str, Any]]:
    state = network.model.state_dict()
    return {
        name: {"shape": list(state[name].shape), "type": str(state[name].dtype), "digest": digest}
        for name, digest in network.digests().items()
    }


def _layers(network: Network) -> dict[str, str]:
    """The kinds of torch's own layers. The user's classes may be renamed."""
    kinds = ((name, type(module)) for name, module in network.model.named_modules())
    return {name: kind.__name__ for name, kind in kinds if kind.__module__.startswith("torch.nn")}


def _check_call(metadata: dict[str, Any], network: Network, path: files.PathLike) -> None:
    there, here = metadata["layers"], _layers(network)
    if changed := [name for name in there if there[name] != here.get(name, there[name])]:
        raise ValueError(
            f"{path} belongs to another model: layer {changed[0]!r} is {there[changed[0]]} there, "
            f"and {here[changed[0]]} in this one. Pass the model that was fitted."
        )
    if metadata["has_forward"] and network.forward is None:
        raise ValueError(f"{path} was fitted with forward=, which no file can hold: pass it again.")


def _check_matches(there: dict[str, Any], here: dict[str, Any], path: files.PathLike) -> None:
    def form(tensors: dict[str, Any], name: str) -> str:
        found = tensors.get(name)
        return "missing" if found is None else f"{found['type']} of shape {tuple(found['shape'])}"

    for name in there | here:
        if form(there, name) != form(here, name):
            raise ValueError(
                f"{path} belongs to another model: {name} is {form(there, name)} there, and "
                f"{form(here, name)} in this one. Pass the model that was fitted."
            )
    if changed := [name for name in there if there[name]["digest"] != here[name]["digest"]]:
        raise ValueError(
            f"{path} was fitted at other weights ({changed[0]} differs), and does not hold them. "
            "Load the trained weights into the model first."
        )
