"""From a table's own units to those that the networks see, in which one prior suits any table."""

import math

import numpy as np
import torch
from torch import Tensor

_LINEAR_SHARE = 0.3
_FURTHEST = 1e6  # In standard deviations. Squares of such inputs still fit in float32.


class Scaling:
    """Learnt from training rows alone. The target is standardised; inputs are also evened out.

    An input becomes its rank plus a share of its value. The rank spreads a skewed column over the
    units' range, and the value keeps a row that is far from the data far from them. A missing value
    becomes the median.
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.centre, self.unit = y.mean().item(), y.std().item() or 1.0
        self._columns = [_Column(column) for column in x.T.numpy()]

    def inputs(self, x: Tensor, *, with_values: bool = False) -> Tensor:
        """``with_values`` adds each input a second time, only standardised."""
        pairs = list(zip(self._columns, x.T.numpy(), strict=True))
        columns = [column.evened(own) for column, own in pairs]
        if with_values:
            columns += [column.standardised(own) for column, own in pairs]
        return torch.from_numpy(np.stack(columns, 1)).clamp(-_FURTHEST, _FURTHEST).float()

    def targets(self, y: Tensor) -> Tensor:
        return ((y - self.centre) / self.unit).float().unsqueeze(1)


class _Column:
    def __init__(self, values: np.ndarray) -> None:
        values = np.zeros(1) if np.isnan(values).all() else values[~np.isnan(values)]
        self.median, self.mean = np.median(values), values.mean()
        self.levels, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks = counts.cumsum() - counts / 2
        if len(self.levels) == 1:  # These rows say nothing of it, so it becomes zero.
            self.ranks, self.slope, self.centre, self.unit = ranks, 0.0, ranks[0], math.inf
            return
        self.ranks, self.slope = ranks / ranks[places].std(), _LINEAR_SHARE / values.std()
        blend = self._blend(values)
        self.centre, self.unit = blend.mean(), blend.std()

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return (np.nan_to_num(values, nan=self.median) - self.mean) * self.slope / _LINEAR_SHARE

    def evened(self, values: np.ndarray) -> np.ndarray:
        return (self._blend(np.nan_to_num(values, nan=self.median)) - self.centre) / self.unit

    def _blend(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.levels, self.ranks) + self.slope * values
