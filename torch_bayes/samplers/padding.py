"""The padding rows that a sampler holds still."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import shards
from ..priors.padding import padding_rows, row_of

Gradients = Callable[[], Mapping[Tensor, Tensor]]


class Padding:
    """Each table's row is held unless its first gradient shows it to be a weight after all.

    That finds a table which ``forward`` also uses as its output layer, as no module tells.
    """

    def __init__(self) -> None:
        self.rows: dict[Tensor, int] = {}
        #: The parameters of which it is known whether they have such a row.
        self.settled: set[Tensor] = set()

    def learn(self, model: nn.Module) -> None:
        found = padding_rows(model.modules())
        self.rows |= {param: row for param, row in found.items() if param not in self.settled}
        self.settled.update(p for p in model.parameters() if p.requires_grad and p not in found)

    def settle(self, gradients: Gradients) -> None:
        """Look once at each table's gradient, which waits for the device."""
        if new := [p for p in self.rows if p not in self.settled and p.requires_grad]:
            found = gradients()
            self.settled.update(new)
            for param in new:
                if has_gradient(found.get(param), self.rows[param]):
                    self.release(param)

    def release(self, param: Tensor) -> None:
        self.settled.add(param)
        self.rows.pop(param, None)

    def among(self, params: Container[Tensor]) -> "Padding":
        part = Padding()
        part.rows = {param: row for param, row in self.rows.items() if param in params}
        part.settled = {param for param in self.settled if param in params}
        return part

    def saved(self, states: Mapping[Tensor, dict[str, Any]]) -> list[tuple[Tensor, Tensor]]:
        """Each held row, and that of any master copy, with the value to put back after a move."""
        views = []
        for param, row in self.rows.items():
            if param in states:
                tables = (param, states[param].get("master"))
                views += [row_of(table, row) for table in tables if table is not None]
        return [(view, view.clone()) for view in views]

    def mask(self, param: Tensor) -> Tensor:
        """Whether each element moves. It broadcasts to the parameter."""
        if param not in self.rows:
            return torch.ones((), dtype=torch.bool, device=param.device)
        return (torch.arange(len(param), device=param.device) != self.rows[param]).unsqueeze(1)


def may_be_padded(matrix: Tensor, grad: Tensor | None) -> bool:
    """Whether some rows of its gradient are all zero; or of itself, if that says nothing."""
    for tensor in (matrix,) if grad is None else (grad, matrix):
        filled = shards.local(tensor).detach().to_dense().any(1)
        if filled.any():
            return not filled.all()
    return False


def has_gradient(grad: Tensor | None, row: int) -> bool:
    return grad is not None and bool(row_of(grad.to_dense(), row).any())
