"""Per-example gradients of parameters that BackPACK cannot serve, such as tied ones."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Batch
from .network import Network


def vectorised_gradients(
    network: Network, names: Sequence[str], inputs: Any, directions: Tensor
) -> list[Tensor]:
    """For each name, (directions, n, size). Not every model can run under ``vmap``.

    Its results must not be differentiated again: for LayerNorm that is silently wrong.
    """
    run, batch = network.functional(), Batch(inputs, None)
    values = {name: network.parameters[name].detach() for name in names}

    def of_row(row: Tensor, own_directions: Tensor) -> Any:
        alone = batch.rows(row.unsqueeze(0)).inputs
        output, pull_back = torch.func.vjp(lambda values: run(values, alone), values)[:2]
        return torch.func.vmap(lambda each: pull_back(each.view_as(output))[0])(own_directions)

    rows = torch.arange(batch.size(), device=network.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        grads = torch.func.vmap(of_row, (0, 1))(rows, directions.contiguous())
    # Not by out_dims=1, which in torch 2.11 fails on a gradient that is zero for every row.
    return [grads[name].transpose(0, 1).reshape(*directions.shape[:2], -1) for name in names]


def looped_gradients(
    network: Network, names: Sequence[str], inputs: Any, directions: Tensor
) -> list[Tensor]:
    """The same by plain autograd, with a backward pass for each example and direction."""
    run, batch = network.functional(), Batch(inputs, None)
    differentiable = torch.is_grad_enabled()
    values = {name: network.parameters[name].detach().requires_grad_() for name in names}
    results = [value.new_zeros(*directions.shape[:2], value.numel()) for value in values.values()]
    for row in range(batch.size()):
        with torch.enable_grad():
            output = run(values, batch.rows(slice(row, row + 1)).inputs)
        for column, direction in enumerate(directions[:, row] if output.requires_grad else ()):
            grads = torch.autograd.grad(
                output,
                list(values.values()),
                direction.reshape(output.shape),
                retain_graph=True,
                create_graph=differentiable,
                materialize_grads=True,
            )
            for result, grad in zip(results, grads, strict=True):
                result[column, row] = grad.to_dense().flatten()
    return results
