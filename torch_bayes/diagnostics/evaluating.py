"""Fresh losses and gradients, which leave the model's own gradients and buffers alone."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .. import shards
from ..batches import Batch, Forward, batches, call_model, device_of, is_one_batch
from ..examples import checked_targets
from ..feed import Feed
from ..likelihoods import Categorical, Likelihood, checked_likelihood
from ..priors import Prior
from ..samples.snapshots import Snapshot, Subject
from ..targets import IGNORED
from ..wrappers import unwrapped

Result = TypeVar("Result")

_ROWS_AT_ONCE = 2048


class Evaluator:
    """A model's loss on its training data, in the modes that the model has."""

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        data: Any,
        prior: Prior | None = None,
        forward: Forward | None = None,
    ) -> None:
        self.subject = Subject(unwrapped(model), checked_likelihood(likelihood))
        if any(map(shards.is_sharded, model.parameters())):
            raise TypeError(
                "Diagnostics need the whole model in one process. Collect draws, load them into a "
                "plain copy of it, and pass those to tb.diagnose."
            )
        if isinstance(data, Iterator) or getattr(data, "persistent_workers", False):
            raise ValueError(
                "Diagnostics read the data for themselves, which an iterator or a DataLoader with "
                "persistent_workers does not allow. Pass tensors, a list or another DataLoader."
            )
        if prior is not None and unwrapped(prior.model) is not self.subject.model:
            raise ValueError("prior must be a tb.Prior of this same model.")
        self.likelihood, self.data, self.prior, self.forward = likelihood, data, prior, forward
        self.device, self._run = device_of(model), self.subject.runner()

    def trainable(self) -> Snapshot:
        params = self.subject.model.named_parameters(prefix="model")
        if not (found := {name: param for name, param in params if param.requires_grad}):
            raise ValueError("No parameter has requires_grad=True.")
        return dict(found)

    def everything(self) -> Iterator[Batch]:
        if not is_one_batch(self.data):
            return batches(self.data)
        [whole] = batches(self.data)
        count = -(-whole.size() // _ROWS_AT_ONCE)
        # Interleaved, so that BatchNorm sees fair samples of sorted data.
        return (whole.rows(slice(first, None, count)) for first in range(count))

    def count(self) -> int:
        """What the loss averages over: examples, or tokens that are not ignored."""
        return sum(map(self._count, self.everything()))

    def some_rows(self, most: int) -> Batch:
        """The same rows at every call. Of a loader, as many of its batches as have one shape."""
        stream = Feed(0).stream(self.data, most)
        checked_targets(first := next(stream))
        if is_one_batch(self.data) or not isinstance(first.inputs, Tensor):
            return first.to(self.device)
        more = min(most // first.size(), len(self.data)) - 1 if hasattr(self.data, "__len__") else 0
        parts = [first, *itertools.islice(stream, max(0, more))]
        alike = (part for part in parts if part.inputs.shape[1:] == first.inputs.shape[1:])
        return Batch(*map(torch.cat, zip(*alike, strict=True))).to(self.device)

    def run(self, snapshot: Snapshot, function: Callable[[], Result]) -> Result:
        """Call ``function`` with these tensors in place, and with copies of all the buffers."""
        buffers = {n: snapshot.get(n, b).clone() for n, b in self.subject.named_buffers()}
        with torch.enable_grad():
            return self._run(snapshot | buffers, function)

    def output(self, batch: Batch) -> Tensor:
        return call_model(self.subject.model, batch.inputs, self.forward)

    def loss_of(self, output: Tensor, batch: Batch) -> Tensor:
        return self.likelihood.loss(output, cast(Tensor, batch.targets))

    def gradient(
        self, snapshot: Snapshot, names: list[str], parts: Iterable[Batch], num_data: int
    ) -> Snapshot:
        """Of the mean loss on those batches, and of the prior's penalty."""
        leaves = {name: snapshot[name].detach().requires_grad_() for name in names}

        def accumulate() -> int:
            inputs, total = list(leaves.values()), 0
            for batch in (part.to(self.device) for part in parts):
                total += (count := self._count(batch))
                loss = self.loss_of(self.output(batch), batch)
                loss = loss if self.prior is None else loss + self.prior.penalty(num_data)
                (count * loss).backward(inputs=inputs)
            return max(1, total)

        total = self.run(snapshot | leaves, accumulate)
        return {
            name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense().div_(total)
            for name, leaf in leaves.items()
        }

    def _count(self, batch: Batch) -> int:
        targets = checked_targets(batch) if batch.targets is None else batch.targets
        if isinstance(self.likelihood, Categorical):
            return int((targets != IGNORED).sum())
        return targets.shape[:-1].numel() if targets.ndim > 2 else len(targets)
