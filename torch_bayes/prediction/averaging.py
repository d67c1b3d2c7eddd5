"""The weighted average of single networks' predictions, built up one draw at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import DivergenceError, all_finite, check_fits
from ..devices import placed
from .base import Prediction, Tensors


class Average:
    """Keeps running sums, and whatever else of each draw its kind of prediction asks for.

    Args:
        expected: The number of draws to come, if known, so as to refuse too many at the first.
    """

    def __init__(self, expected: int = 0) -> None:
        self.expected = expected
        self.weights: list[float] = []
        self.sums: Tensors = {}
        self.kept: dict[str, list[Tensor]] = {}
        #: A single network's prediction of the kind that is averaged.
        self.example: Prediction | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"example": None} | state)  # Release 0.1.0 pickled none.

    def add(self, prediction: Prediction, weight: float) -> None:
        self.add_stack(prediction, {n: own[None] for n, own in prediction.kept().items()}, [weight])

    def add_stack(self, prediction: Prediction, each: Tensors, weights: Sequence[float]) -> None:
        """Networks like that one. ``each`` is what is kept of them, with a first axis of draws."""
        if self.example is not None and _form(prediction) != _form(self.example):
            raise ValueError(
                f"{prediction} cannot be averaged with {self.example}: they must be of the same "
                "inputs, and from the same kind of likelihood."
            )
        sums, kept = prediction.accumulated(self.sums, each, weights)
        draws = max(self.expected, len(self.weights) + len(weights))
        size = draws * sum(stack[0].nbytes for stack in kept.values())
        check_fits(size, f"The outputs of {draws} draws", "Use fewer inputs, or fewer draws.")
        for name, stack in kept.items():
            # A model may return a view of its own parameter, which the next step would change.
            self.kept.setdefault(name, []).extend(stack.clone().unbind())
        self.sums, self.example = sums, prediction
        self.weights += weights

    def copy(self) -> "Average":
        """One that later draws leave as it is. No tensor is copied."""
        other = copy.copy(self)
        other.weights, other.kept = [*self.weights], {n: [*own] for n, own in self.kept.items()}
        return other

    def result(self) -> Prediction:
        assert self.example is not None
        return self.example.averaged(self.sums, self._stacks(), self.weights)

    def state_dict(self) -> dict[str, Any]:
        weights = torch.tensor(self.weights, dtype=torch.float64)
        return {"weights": weights, "sums": dict(self.sums), "kept": self._stacks()}

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None) -> None:
        """``example`` is still to be set."""
        self.weights = state["weights"].tolist()
        self.sums = {name: placed(tensor, device) for name, tensor in state["sums"].items()}
        self.kept = {name: list(tensor.to(device)) for name, tensor in state["kept"].items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        each = self.sums | {name: tensors[0] for name, tensors in self.kept.items()}
        return {name: tuple(tensor.shape) for name, tensor in each.items()}

    def _stacks(self) -> Tensors:
        return {name: torch.stack(tensors) for name, tensors in self.kept.items()}


def folded(prediction: Prediction, count: int) -> Prediction:
    """The plain average of ``count`` draws, whose rows one prediction holds draw after draw."""
    kept = {
        name: own.expand(count, *own.shape) if "state." in name else own.unflatten(0, (count, -1))
        for name, own in prediction.kept().items()
    }
    return prediction.averaged({}, kept, [1.0] * count)


def finite_average(prediction: Prediction) -> Prediction:
    """A diverging chain's outputs overflow some steps before its weights do."""
    with torch.no_grad():
        if all_finite([prediction.summary()]):
            return prediction
    raise DivergenceError(
        "The average holds NaN or infinity: either the inputs do, or the chain was diverging. "
        "Lower lr. To keep a run's earlier draws, use samples.discard_after(step)."
    )


def _form(prediction: Prediction) -> object:
    return prediction.kind(), {name: own.shape for name, own in prediction.kept().items()}
