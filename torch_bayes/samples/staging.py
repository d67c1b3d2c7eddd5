"""Runs a model and its likelihood on one draw after another, where nobody else can see them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..data.batches import Forward, call_model
from ..likelihoods.base import Likelihood, checked_likelihood
from ..likelihoods.slips import check_outputs
from ..models.stage import Stage
from ..prediction.base import Prediction
from .snapshots import Snapshot
from .source import Source

Result = TypeVar("Result")


class DrawStage:
    """For one call, in one thread. The weights that draws leave out are the model's, uncopied."""

    def __init__(self, source: Source, forward: Forward | None, differentiable: bool) -> None:
        source.check_runs_here()
        self._stage = Stage(source, differentiable=differentiable)
        self.forward, self._differentiable = forward, differentiable
        self._members = self._stage.module.members()

    def run(self, snapshot: Snapshot, function: Callable[[Source], Result]) -> Result:
        """As ``Stage.run``."""
        members = self._members
        values = {members[name]: tensor for name, tensor in snapshot.items() if name in members}
        return self._stage.run(function, values)

    def output(self, snapshot: Snapshot, inputs: Any) -> Tensor:
        return self.run(snapshot, lambda own: self._output(own, inputs))

    def predict(
        self, snapshot: Snapshot, inputs: Any, likelihood: Likelihood | None, *, checked: bool
    ) -> Prediction:
        """Under ``likelihood`` as it is, or else under the source's with the draw's own noise."""

        def both(own: Source) -> tuple[Tensor, Prediction]:
            output = self._output(own, inputs)
            return output, checked_likelihood(own.likelihood).predictive(output)

        if likelihood is None:
            output, prediction = self.run(snapshot, both)
        else:
            output = self.output(snapshot, inputs)
            with torch.set_grad_enabled(self._differentiable):
                prediction = likelihood.predictive(output)
        if checked:
            source = self._stage.module
            used = checked_likelihood(source.likelihood if likelihood is None else likelihood)
            check_outputs(used, output, source.model, lambda: self.output(snapshot, inputs))
        return prediction

    def _output(self, own: Source, inputs: Any) -> Tensor:
        output = call_model(own.model, inputs, self.forward)
        # A forward pass may enable gradients for itself.
        return output if self._differentiable else output.detach()
