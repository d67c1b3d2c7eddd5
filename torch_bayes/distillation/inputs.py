"""Where the student learns. Each is a callable from a batch of training inputs to the student's.

A student matches its teacher only on inputs like these, so they should reach wherever its error
bars will be used. They draw from torch's global generator, which ``Distiller`` seeds for each
step and then restores.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

from ..checks import as_count, as_real
from ..data.batches import Batch, as_batch, batches, is_one_batch
from ..devices import host_float64
from ..randomness import seeded


class NoisyInputs:
    """The training inputs with Gaussian noise: x′ = x + std·z.

    Args:
        std: The noise's standard deviation, in the inputs' units.

    Examples:
        >>> tb.NoisyInputs(0.1)(torch.zeros(8, 3)).shape
        torch.Size([8, 3])

    Korattikara, Rathod, Murphy and Welling (2015), "Bayesian dark knowledge".
    """

    def __init__(self, std: float) -> None:
        self.std = as_real("std", std)

    def __call__(self, x: Tensor) -> Tensor:
        x = _continuous(x, self)
        return x.add(torch.randn_like(x), alpha=self.std) if self.std else x


class MixedPairs:
    """Points between pairs of training inputs: x′ = u·xᵢ + (1 − u)·xⱼ + std·z, u uniform on [0, 1].

    Args:
        std: The standard deviation of noise added to each mixture.

    Examples:
        >>> mixed = tb.MixedPairs()(torch.tensor([[0.0], [1.0]]))
        >>> bool(((0 <= mixed) & (mixed <= 1)).all())
        True

    Zhang, Cissé, Dauphin and Lopez-Paz (2018), "mixup: beyond empirical risk minimization".
    """

    def __init__(self, std: float = 0.0) -> None:
        self.noise = NoisyInputs(std)

    def __call__(self, x: Tensor) -> Tensor:
        x = _continuous(x, self)
        partners = x[torch.randperm(len(x), device=x.device)]
        shares = x.new_empty(len(x), *[1] * (x.ndim - 1)).uniform_()
        return self.noise(x.lerp(partners, shares))


class UniformBox:
    """Points spread evenly over a box: x′ = low + u·(high − low). It suits a few dimensions.

    Args:
        low, high: The box's corners: numbers, or values that broadcast to one example.
        count: Points in each step. None takes as many as the training batch has.

    Examples:
        >>> tb.UniformBox([-1, 0], [1, 5], count=100)(torch.zeros(8, 2)).shape
        torch.Size([100, 2])

    Korattikara, Rathod, Murphy and Welling (2015), "Bayesian dark knowledge".
    """

    def __init__(
        self,
        low: float | Sequence[float] | Tensor,
        high: float | Sequence[float] | Tensor,
        count: int | None = None,
    ) -> None:
        self.low = host_float64(low)
        self.high = host_float64(high)
        try:
            self.width = self.high - self.low
        except RuntimeError:
            raise ValueError(
                f"low and high must have one shape, but are {low} and {high}."
            ) from None
        if not (self.width.isfinite() & (self.width >= 0)).all():
            raise ValueError(f"The box needs finite low ≤ high, but has {low} and {high}.")
        self.count = _checked_count(count)

    def __call__(self, x: Tensor) -> Tensor:
        example = _continuous(x, self).shape[1:]
        try:
            width = self.width.expand(example)
        except RuntimeError:
            raise ValueError(
                f"The box has shape {tuple(self.width.shape)}, but one input has {tuple(example)}. "
                "Give low and high as numbers, or one for each feature."
            ) from None
        return self.low.to(x) + width.to(x) * x.new_empty(self.count or len(x), *example).uniform_()


class UnlabelledInputs:
    """Random rows of other data, drawn with replacement. Labels in it are ignored.

    Args:
        data: A tensor, tuple or mapping of tensors, a ``Dataset``, or a ``DataLoader`` over one.
        count: Rows in each step. None takes as many as the training batch has.

    Examples:
        >>> tb.UnlabelledInputs(torch.randn(1000, 3))(torch.zeros(8, 3)).shape
        torch.Size([8, 3])

    Buciluă, Caruana and Niculescu-Mizil (2006), "Model compression".
    """

    def __init__(self, data: Any, count: int | None = None) -> None:
        self.count, self.collate = _checked_count(count), default_collate
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            # Only the rows that its sampler gives: the others may be held out.
            with seeded("loader rows"):
                rows = sorted(row for batch in data.batch_sampler or () for row in batch)
            data, self.collate = Subset(data.dataset, rows), data.collate_fn
        if is_one_batch(data):
            [self.data] = batches(data)
            self.size = self.data.size()
        elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
            self.data, self.size = data, len(data)  # type: ignore[arg-type, assignment]
        else:
            raise TypeError(
                f"Cannot pick random rows of a {type(data).__name__}. Pass a tensor, a mapping of "
                "tensors or an indexable Dataset, or use a callable of your own."
            )
        if self.size == 0:
            raise ValueError("The unlabelled data are empty, or their loader has no batch size.")

    def __call__(self, x: Any) -> Any:
        rows = torch.randint(self.size, (self.count or Batch(x, None).size(),), device="cpu")
        if isinstance(self.data, Batch):
            return self.data.rows(rows).inputs
        return as_batch(self.collate([self.data[row] for row in rows.tolist()])).inputs


STATELESS = (NoisyInputs, MixedPairs, UniformBox, UnlabelledInputs)
"""Those that can be tried out beforehand, which a user's own callable might notice."""


TRACEABLE = (NoisyInputs, MixedPairs)
"""Those that use nothing but tensors on the inputs' device, so that a graph can replay them."""


def _checked_count(count: int | None) -> int | None:
    return None if count is None else as_count("count", count, least=1)


def _continuous(x: Any, generator: object) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(
            f"{type(generator).__name__} needs a floating-point tensor, but the inputs are "
            f"{x.dtype if isinstance(x, Tensor) else type(x).__name__}. For tokens or mappings use "
            "tb.UnlabelledInputs, or a callable of your own."
        )
    return x
