"""A last layer's posterior as one module, for serving."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from ..checks import as_count, check_fits
from ..data.batches import Forward, call_model
from ..likelihoods import Likelihood
from ..prediction import moments
from ..prediction.base import Tensors
from ..samples.copies import private_copy
from .adjustment import Adjustment, adjusted_forward, adjusted_likelihood
from .gaussian import WeightGaussian

_MOST_EXACT, _PAIRS = 1024, 128


class StackedLinear(nn.Module):
    """Gives every draw's outputs as further rows, draw after draw."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        outputs = nn.functional.linear(input, self.weight.flatten(0, 1), self.bias.flatten())
        return outputs.unflatten(-1, self.bias.shape).movedim(-2, 0).flatten(0, 1)


class LastLayerModule(nn.Module):
    """What ``Laplace.as_module`` gives. Its results are those of ``Samples.as_module``."""

    def __init__(
        self, model: nn.Module, likelihood: Likelihood, draws: int, forward: Forward | None
    ) -> None:
        super().__init__()
        self.model, self.likelihood, self.draws, self._call = model, likelihood, draws, forward
        super().train(False).requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """The posterior is of the network in eval mode."""
        self.training = mode
        return self

    def forward(self, x: object) -> Tensors:
        output = call_model(self.model, x, self._call)
        rows = moments.moments_of(self.likelihood.predictive(output))
        each = moments.mapped(lambda own: own.unflatten(0, (self.draws, -1)), rows)
        weights = torch.full((self.draws,), 1 / self.draws, device=output.device)
        return moments.served(moments.mixed(each, weights), self.likelihood.class_dims())


def as_module(
    weights: WeightGaussian,
    model: nn.Module,
    likelihood: Likelihood,
    adjustment: Adjustment,
    draws: int | None,
    seed: int,
) -> LastLayerModule:
    """The outputs are linear in a last layer, so its draws are those of the linearised network."""
    plan, model = weights.plan, private_copy(model)
    name = plan.blocks[0].layer or ""
    if not plan.head_only or type(layer := model.get_submodule(name)) is not nn.Linear:
        raise ValueError(
            "as_module needs a posterior over the nn.Linear that gives the outputs, and no other "
            'layer. Fit with subset="last_layer", or distil a student, which is a plain module.'
        )
    pairs = max(_PAIRS, plan.size if plan.size <= _MOST_EXACT else 0)
    pairs = pairs if draws is None else math.ceil(as_count("draws", draws, least=2) / 2)
    check_fits(24 * pairs * plan.size, f"{2 * pairs} draws of the last layer", "Pass fewer draws=.")
    bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    means = {"weight": layer.weight.detach(), "bias": bias.detach()}
    stacks = {kind: mean.expand(2 * pairs, *mean.shape).clone() for kind, mean in means.items()}
    for index, deviations in enumerate(_deviations(weights, pairs, seed)):
        for full_name, own in deviations.items():
            stack, change = stacks[full_name.rpartition(".")[2]], own / adjustment.logits
            stack[2 * index] += change
            stack[2 * index + 1] -= change
    head = StackedLinear(**stacks)
    if name:
        model.set_submodule(name, head)
    forward = adjusted_forward(weights.network.forward, likelihood, adjustment)
    own_likelihood = copy.deepcopy(adjusted_likelihood(likelihood, adjustment))
    return LastLayerModule(model if name else head, own_likelihood, 2 * pairs, forward)


def _deviations(weights: WeightGaussian, count: int, seed: int) -> Iterator[Tensors]:
    """With one for each weight or more, their covariance is made exact."""
    if count < weights.plan.size:
        return itertools.islice(weights.draws(seed), count)
    rows = torch.empty(count, weights.plan.size, dtype=torch.float64, device="cpu")
    nn.init.orthogonal_(rows, math.sqrt(count), torch.Generator().manual_seed(seed))
    return (weights.deviation(functools.partial(_shaped, row)) for row in rows)


def _shaped(normals: Tensor, like: Tensor) -> Tensor:
    return normals.reshape(like.shape).to(like)
