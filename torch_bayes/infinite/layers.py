"""The rules for layers with weights, and for sums.

A layer's output has the covariance σ_b² + fan_in·σ_w²·(the mean of its inputs' second moments).
Weights at different places in a filter, or after a Flatten, are independent. So without pooling,
only the covariance between the same positions of two inputs is ever needed.

Novak and others (2019), "Bayesian deep convolutional networks with many channels are Gaussian
processes".
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .moments import Means, Moments

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
Affine = nn.Linear | Convolution


def from_features(first: Tensor, second: Tensor, variance: Tensor) -> Moments:
    """Σᵢ variance·xᵢ·xᵢ′ over features or channels, on axis 1. Each may have its own variance."""
    variance = variance.reshape(-1, *[1] * (first.ndim - 2))
    weighted = first * variance
    return Moments(
        torch.einsum("ai...,bi...->ab...", weighted, second),
        torch.linalg.vecdot(weighted, first, dim=1).unsqueeze(1),
        torch.linalg.vecdot(second * variance, second, dim=1).unsqueeze(0),
    )


def from_units(layer: Affine, moments: Moments, variance: Tensor) -> Moments:
    """The same sum over hidden units or channels, which are all alike."""
    factor = layer.weight.shape[1] * variance  # in_features misses a weight that was replaced.
    if isinstance(layer, nn.Linear):
        return moments.map(lambda m: factor * (m.flatten(2).mean(2) if m.ndim > 2 else m))
    return moments.map(lambda m: factor * m)


def finished(layer: Affine, moments: Moments, bias_variance: Tensor | None) -> Moments:
    """Sums a convolution's windows, and adds the bias."""
    if not isinstance(layer, nn.Linear):
        moments = moments.map(lambda m: _window_sums(layer, m))
    return moments if bias_variance is None else moments.map(lambda m: m + bias_variance)


def added(one: Moments, other: Moments) -> Moments:
    """The sum of independent units, at least one of which has mean zero."""
    return Moments(*map(torch.add, one, other))


def with_means(total: Moments, one: Means, other: Means) -> Moments:
    """What ``added`` leaves out if neither has."""
    return Moments(
        total.cross + one.first * other.second + other.first * one.second,
        total.first + 2 * one.first * other.first,
        total.second + 2 * one.second * other.second,
    )


def _window_sums(layer: Convolution, values: Tensor) -> Tensor:
    sizes = layer.weight.shape[2:]
    spans = [gap * (size - 1) for gap, size in zip(layer.dilation, sizes, strict=True)]
    if isinstance(layer.padding, str):
        totals = [span if layer.padding == "same" else 0 for span in spans]
    else:
        totals = [2 * each for each in layer.padding]
    pads = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    values = functional.pad(values, pads, mode)
    for axis, (span, stride, gap) in enumerate(
        zip(spans, layer.stride, layer.dilation, strict=True), 2
    ):
        first, *others = values.unfold(axis, span + 1, stride)[..., ::gap].unbind(-1)
        values = sum(others, first)
    return values
