"""An embedding's padding row is a constant of the model, and no weight to be drawn."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from ..distributed import shards


def padding_rows(modules: Iterable[nn.Module]) -> dict[Tensor, int]:
    """The padding row of each table. One that another kind of layer holds too has none."""
    rows: dict[Tensor, int | None] = {}
    for module in modules:
        row = module.padding_idx if isinstance(module, nn.Embedding | nn.EmbeddingBag) else None
        for name, param in module.named_parameters(recurse=False):
            own = row % len(param) if row is not None and name == "weight" else None
            rows[param] = own if rows.get(param, own) == own else None
    return {param: row for param, row in rows.items() if row is not None}


def named_padding_rows(model: nn.Module) -> dict[str, int]:
    rows = padding_rows(model.modules())
    return {name: rows[param] for name, param in model.named_parameters() if param in rows}


def row_of(table: Tensor, row: int) -> Tensor:
    """A view of that row, in each of any stacked tables. It is empty if another rank holds it."""
    if shards.is_sharded(table):
        row -= shards.start_of(table) // table.shape[1]
    return shards.local(table).detach()[..., max(0, row) : max(0, row + 1), :]


def restore_padding(model: nn.Module, draws: Mapping[str, Tensor]) -> None:
    """Write the model's own padding rows into a draw, or into stacks of draws, by name."""
    for name, row in named_padding_rows(model).items():
        if name in draws:
            row_of(draws[name], row).copy_(row_of(model.get_parameter(name), row))
