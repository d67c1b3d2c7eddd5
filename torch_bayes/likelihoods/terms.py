"""What a loss counts."""

import torch
from torch import Tensor

from ..data.targets import (
    IGNORED,
)
from .base import Likelihood
from .bernoulli import Bernoulli
from .categorical import Categorical


def terms_by_row(likelihood: Likelihood, targets: Tensor, output_axes: int) -> Tensor:
    """Each example's count of what the loss averages over: itself, or its tokens that count.

    Only the output's axes tell whether targets (n, T) are T tokens, or T outputs of one example.
    """
    if isinstance(likelihood, Categorical):
        return (targets != IGNORED).reshape(len(targets), -1).sum(1)
    tokens = targets.shape[1 : output_axes - 1].numel()
    if isinstance(likelihood, Bernoulli):
        return (targets != IGNORED).reshape(len(targets), tokens, -1).any(2).sum(1)
    return torch.full((len(targets),), tokens, device=targets.device)
