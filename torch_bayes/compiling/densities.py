"""Priors from ``torch.distributions``, in the few forms that the fused gradient knows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions

from ..kernels.dense.parts import Penalty

#: From a distribution to its family, centre, scale and shape: see ``kernels.dense.penalties``.
Forms = dict[type, Callable[[Any], tuple[str, Tensor, Tensor | float, Tensor | float]]]

OF_WEIGHTS: Forms = {
    distributions.Normal: lambda d: ("normal", d.loc, d.scale, 1.0),
    distributions.Laplace: lambda d: ("laplace", d.loc, d.scale, 1.0),
    distributions.Cauchy: lambda d: ("student", d.loc, d.scale, 1.0),
    distributions.StudentT: lambda d: ("student", d.loc, d.scale, d.df),
}
# For a positive parameter, whose log is what is sampled.
OF_LOGS: Forms = {
    distributions.LogNormal: lambda d: ("normal", d.loc, d.scale, 1.0),
    distributions.Gamma: lambda d: ("gamma", -d.rate.log(), 1.0, d.concentration),
    distributions.Exponential: lambda d: ("gamma", -d.rate.log(), 1.0, 1.0),
    distributions.InverseGamma: lambda d: ("gamma", d.rate.log(), -1.0, d.concentration),
    distributions.HalfNormal: lambda d: ("gamma", (math.sqrt(2) * d.scale).log(), 0.5, 0.5),
    distributions.HalfCauchy: lambda d: ("half_cauchy", d.scale.log(), 1.0, 1.0),
}


def penalty(forms: Forms, prior: distributions.Distribution, sources: Tensor) -> Penalty | None:
    """``sources`` has the parameter's shape. A subclass may have another density, so it is None."""
    if (form := forms.get(type(prior))) is None:
        return None
    family, *numbers = form(prior)
    spread = (torch.as_tensor(n).detach().float().cpu().expand(sources.shape) for n in numbers)
    return Penalty(family, sources.flatten(), *(each.flatten() for each in spread))
