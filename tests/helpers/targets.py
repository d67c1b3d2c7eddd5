"""Densities with known moments, as closures that set the gradient by hand, and chains on them."""

import math

import torch
from torch import nn

from support import assert_within_error


def closure_of(theta, energy_and_slope, calls=None):
    def closure():
        if calls is not None:
            calls.append(theta.detach().clone())
        energy, theta.grad = energy_and_slope(theta.detach())
        return energy

    return closure


def gaussian(covariance, mean=0.0):
    precision = torch.atleast_2d(torch.as_tensor(covariance, dtype=torch.float64)).inverse()

    def energy_and_slope(theta):
        slope = precision @ (theta - mean)
        return (theta - mean) @ slope / 2, slope

    return energy_and_slope


def start(sampler_class, size=1, at=0.5, lr=0.5, **settings):
    theta = nn.Parameter(torch.full((size,), at, dtype=torch.float64))
    return theta, sampler_class(
        [theta], lr, **{"num_data": 1, "weight_decay": 0, "seed": 0} | settings
    )


def chain(sampler, theta, closure, draws, **options):
    while sampler.warming_up:
        sampler.step(closure, **options)
    kept = torch.empty(draws, len(theta), dtype=torch.float64)
    for row in kept:
        sampler.step(closure, **options)
        row.copy_(theta.detach())
    return kept


def assert_mean(values, expected, resolves=None):
    """Within Monte Carlo error, which the means of 40 stretches of the chain give."""
    length = math.floor(len(values) / 40)
    assert_within_error(
        values[: 40 * length].unflatten(0, (40, length)).mean(1), expected, resolves=resolves
    )
