"""Levenberg-Marquardt steps on all the data, with the curvature that the evidence needs anyway."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..likelihoods import Likelihood
from .evidence import Hyperparameters, assess, reestimated
from .fitting import Fit, checked_targets
from .linearisation import chunks
from .outputs import observe
from .problem import Problem, floored
from .structures import Full, Gram
from .structures.correlated import as_matrices, as_vector

_STEPS = 300
_WARM_UP = 0.15  # The share of the steps, unless the weights settle sooner.
_TOLERANCE = 1e-5
_RETRIES = 12
# Early steps may climb by this many nats. Strict descent stalls on the kinks of a ReLU network.
_SLACK = 0.3


class _Energy:
    """−log p(data | w) + ½·Σ α·w², for weights w as one vector."""

    def __init__(self, problem: Problem) -> None:
        self.network, self.blocks = problem.network, problem.plan.blocks
        self.params = {name: self.network.parameters[name] for name in problem.plan.shapes}
        strides = problem.strides.items()
        self.metric = self.vector({n: self.params[n].new_tensor(s**-2) for n, s in strides})
        self.batches = []
        for batch in chunks(self.network, problem.plan, problem.data, None, columns=1):
            with torch.no_grad():
                output = self.network(batch.inputs)
            hessian = observe(problem.likelihood, output, targets := checked_targets(batch))[2]
            self.batches.append((batch.inputs, targets, int(hessian.counted.sum())))

    def vector(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return as_vector([block.join(tensors) for block in self.blocks], self.blocks).double()

    def move_to(self, weights: Tensor) -> None:
        for block, matrix in zip(self.blocks, as_matrices(weights, self.blocks), strict=True):
            for name, value in block.split(matrix).items():
                self.params[name].detach().copy_(value)

    def at(self, likelihood: Likelihood, alphas: Tensor, slope: bool) -> tuple[float, Tensor]:
        """The energy at the network's weights, and its gradient if ``slope``."""
        weights = self.vector(self.params)
        energy, gradient = float(alphas @ weights.square()) / 2, alphas * weights
        params = list(self.params.values())
        with self.network.tracking(params if slope else []):
            for inputs, targets, count in self.batches:
                loss = count * likelihood.loss(self.network(inputs).double(), targets)
                energy += loss.item()
                if slope:
                    grads = torch.autograd.grad(loss, params, materialize_grads=True)
                    dense = (grad.to_dense() for grad in grads)
                    gradient += self.vector(dict(zip(self.params, dense, strict=True)))
        return energy, gradient


def train_by_gauss_newton(
    problem: Problem, hyper: Hyperparameters, steps: int | None, bar: "tqdm[Any]"
) -> tuple[Hyperparameters, bool, int]:
    """The hyperparameters, whether they and the weights settled, and the steps taken."""
    bar.total = steps = steps or _STEPS
    first, previous, warming, damping = hyper, hyper, True, math.nan
    with problem.network.differentiating():
        energy = _Energy(problem)
        for step in range(steps):
            fit, change = problem.fit(hyper), math.inf
            if not warming:
                try:
                    found = assess(fit, hyper, problem.groups)
                except FloatingPointError:  # A perfect fit sends β past what float64 can resolve.
                    return previous, False, step
                proposal, _ = reestimated(fit, hyper, found, problem.groups, problem.noise)
                previous, hyper = hyper, floored(proposal, first)
                change = hyper.distance(previous)
                bar.set_postfix(log_evidence=found.evidence.log_evidence, refresh=False)
            slack = _SLACK * max(0.0, 1 - 1.25 * step / steps)
            gain, damping = _descend(
                energy, fit, problem.likelihood_at(hyper), hyper, damping, slack
            )
            bar.update()
            if max(change, abs(gain)) < _TOLERANCE:
                return hyper, True, step + 1
            warming = warming and step + 1 < _WARM_UP * steps and abs(gain) > _TOLERANCE
    return hyper, False, steps


def _descend(
    energy: _Energy,
    fit: Fit,
    likelihood: Likelihood,
    hyper: Hyperparameters,
    damping: float,
    slack: float,
) -> tuple[float, float]:
    """One step that lowers the energy. Returns what it gained, and the next damping."""
    [curvature], scales = fit.curvatures, fit.scales(hyper.std)
    assert isinstance(curvature, Full | Gram)
    if math.isnan(damping):
        damping = 0.01 * curvature.largest_diagonal()
    alphas, start = energy.vector(hyper.precisions), energy.vector(energy.params)
    before, gradient = energy.at(likelihood, alphas, slope=True)
    # Near the minimum the gain is below the energy's rounding, while the step is still sound.
    rounding = torch.finfo(next(iter(energy.params.values())).dtype).eps * fit.targets
    for _ in range(_RETRIES):
        prior = as_matrices(alphas + damping * energy.metric, energy.blocks)
        with contextlib.suppress(FloatingPointError):  # More damping cures that too.
            posterior = curvature.posterior(prior, scales, torch.float64)
            energy.move_to(start - posterior.solve(gradient))
            gain = before - energy.at(likelihood, alphas, slope=False)[0]
            if gain > -rounding - slack:
                return gain, damping / 3 if gain > -rounding else 2 * damping
        damping = max(4 * damping, 0.01 * float(alphas.min()))
    energy.move_to(start)
    return 0.0, damping / 4**_RETRIES
