"""Checks many targets against a likelihood at once, where a step cannot, or has lost their rows."""

import re

from torch import Tensor

from ..data.batches import Batch, tensors_in
from ..data.targets import Target
from .base import Likelihood


class TargetCheck:
    """``output`` is the model's on a few examples, whose targets are ``target``."""

    def __init__(self, likelihood: Likelihood, output: Tensor, target: Target) -> None:
        self._likelihood, self._form = likelihood, _form(target)
        rows = {len(tensor) if tensor.ndim else None for tensor in tensors_in(target)}
        # A likelihood of the user's own may have other targets than one for each row.
        self._row = output.detach()[:1].clone() if output.ndim and rows == {len(output)} else None

    def __call__(self, target: Target, where: str = "") -> None:
        """``where`` follows the row's number. Targets of another shape pass unseen."""
        if self._row is None or _form(target) != self._form:
            return
        output = self._row.expand(len(next(tensors_in(target))), *self._row.shape[1:])
        try:
            self._likelihood.check_targets(output, target)
        except ValueError as error:
            raise ValueError(re.sub(r"in row \d+", rf"\g<0>{where}", str(error), count=1)) from None

    def stacked(self, targets: Target) -> None:
        """Of minibatches with leading axes (step, chain)."""
        stack = Batch(None, targets).mapped(lambda tensor: tensor.flatten(0, 1))
        if self._row is None:
            return
        try:
            self(stack.mapped(lambda tensor: tensor.flatten(0, 1)).targets)
        except ValueError:
            for index in range(stack.size()):
                self(stack.mapped(lambda t, index=index: t[index]).targets, " of a batch")  # type: ignore[misc]
            raise


def _form(target: Target) -> list[object]:
    return [(tensor.ndim, tensor.shape[1:]) for tensor in tensors_in(target)]
