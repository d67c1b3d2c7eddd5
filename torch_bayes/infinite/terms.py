"""A kernel as a graph of small calculations, and what the reader knows of each tensor."""

import dataclasses
import graphlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .moments import Function


class Term:
    """``function`` of the results of other terms."""

    def __init__(self, function: Callable[..., Any], *inputs: "Term") -> None:
        self.function, self.inputs = function, inputs


#: The two sets of inputs, and the prior's variance for each parameter. Callers give their results.
INPUTS, VARIANCES = Term(tuple), Term(dict)


class Program:
    """The terms that a result needs, in order."""

    def __init__(self, result: Term) -> None:
        needs, waiting = dict[Term, tuple[Term, ...]](), [result]
        while waiting:
            if (term := waiting.pop()) not in needs:
                needs[term] = term.inputs
                waiting += term.inputs
        order = graphlib.TopologicalSorter(needs).static_order()
        self.terms = [term for term in order if term not in (INPUTS, VARIANCES)]
        self.last_user = {each: term for term in self.terms for each in term.inputs}

    def __call__(self, first: Tensor, second: Tensor, variances: dict[str, Tensor]) -> Any:
        results: dict[Term, Any] = {INPUTS: (first, second), VARIANCES: variances}
        for term in self.terms:
            results[term] = term.function(*(results[each] for each in term.inputs))
            for each in term.inputs:
                if self.last_user[each] is term:
                    results.pop(each, None)
        return results[self.terms[-1]]


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the model's forward pass.

    Attributes:
        root, function: The tensor is ``function`` of the inputs, or elementwise of Gaussian units
            whose moments are ``root``. There is no root for a sum that is not Gaussian.
        moments: Of its units. None before the first layer, where nothing is random.
        means: None if they are zero.
        layers: Those whose outputs it is made from, unit by unit. Values that share none are
            independent in the limit.
        positions: The shape of one channel of a convolution's output, even once it is flattened.
    """

    root: Term | None
    function: Function = unchanged
    moments: Term | None = None
    means: Term | None = None
    gaussian: bool = False
    layers: frozenset[str] = frozenset()
    positions: tuple[int, ...] = ()
