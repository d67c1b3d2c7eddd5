"""Maximises the evidence over the logarithms of the prior's scales and of the noise."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fitting import Problem
from .variances import Variances

_REACH = math.log(1e4)  # How far a scale may move in one call, either way.
_NUDGE = 1e-3
# Of the prior's sd. With less noise, the kernel's rounding would decide the evidence.
_LEAST_NOISE = 1e-5
_FLAT = 0.05  # In nats of evidence for a factor of e.


class ScaleTuning(NamedTuple):
    """The outcome of tuning an infinite network.

    Attributes:
        converged: Whether the evidence stopped rising before it ran into a bound.
        degrees: For each direction among the log precisions, twice the evidence's curvature. Like
            a group's γ in the Laplace approximation, it is 2 over their posterior variance.
    """

    converged: bool
    iterations: int
    log_evidence: float
    degrees: list[float]


def tune(
    problem: Problem,
    groups: list[list[str]],
    by_input: Mapping[str, int],
    variances: Variances,
    std: Tensor | None,
    noise: bool,
    max_iterations: int,
    count_fit: Callable[[], object],
) -> tuple[Variances, Tensor | None, ScaleTuning]:
    """``by_input`` gives the number of inputs of each parameter that gets a scale for each."""
    from scipy.optimize import minimize

    shared = filter(None, ([name for name in group if name not in by_input] for group in groups))
    shapes = [(group, torch.Size()) for group in shared]
    shapes += [([name], torch.Size([inputs])) for name, inputs in by_input.items()]
    sizes = [
        *(shape.numel() for _, shape in shapes),
        std.numel() if noise and std is not None else 0,
    ]
    if not sum(sizes):
        raise ValueError("There is nothing to tune: groups is empty, and the noise is fixed.")

    def moved(logs: Tensor) -> tuple[Variances, Tensor | None]:
        *factors, of_noise = logs.exp().split(sizes)
        own = dict(variances)
        for (group, shape), factor in zip(shapes, factors, strict=True):
            own |= {name: variances[name] * factor.view(shape).square() for name in group}
        if std is None or not sizes[-1]:
            return own, std
        floor = _LEAST_NOISE * problem.kernel.diagonal(problem.inputs, own).mean().sqrt()
        return own, (std.to(floor) * of_noise.view_as(std)).hypot(floor)

    @torch.enable_grad()
    def loss_and_gradient(point: Any) -> tuple[float, Any]:
        logs = problem.targets.new_tensor(point, requires_grad=True)
        loss = -problem.solve(*moved(logs)).log_evidence
        count_fit()
        return loss.item(), torch.autograd.grad(loss, logs)[0].cpu().numpy()

    start = [0.0] * sum(sizes)
    # Within bounds, the first step is as long as the gradient, and would leap to one of them.
    unit = max(1.0, math.hypot(*loss_and_gradient(start)[1]))
    found = minimize(
        lambda point: [each / unit for each in loss_and_gradient(point)],
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_REACH, _REACH)] * len(start),
        options={"maxiter": max_iterations, "gtol": 1e-3 / unit, "ftol": 1e-9 / unit},
    )
    # A line search that fails this near the top has only run into rounding.
    settled = found.success or abs(found.jac[abs(found.x) < _REACH] * unit).max(initial=0) < _FLAT
    # A scale may fall to its bound, as the data do not need it. So may the noise, as on a smooth
    # function without any, unless the evidence would go on rising for ever.
    rising = (found.x <= -_REACH) & (found.jac * unit > _FLAT)
    bounded = found.x.max() >= _REACH or (sizes[-1] and rising[-sizes[-1] :].any())
    tuning = ScaleTuning(
        bool(settled and not bounded),
        int(found.nit),
        -float(found.fun) * unit,
        _degrees(loss_and_gradient, found.x, found.jac * unit),
    )
    return *moved(problem.targets.new_tensor(found.x)), tuning


def _degrees(
    loss_and_gradient: Callable[[Any], tuple[float, Any]], point: Any, gradient: Any
) -> list[float]:
    nudges = _NUDGE * torch.eye(len(point), dtype=torch.float64, device="cpu").numpy()
    rows = [torch.from_numpy(loss_and_gradient(point + nudge)[1] - gradient) for nudge in nudges]
    hessian = torch.stack(rows) / _NUDGE / 4  # A log precision is −2 times a log scale.
    return torch.linalg.eigvalsh(hessian + hessian.T).clamp(min=0).flip(0).tolist()
