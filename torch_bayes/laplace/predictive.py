"""The linearised predictive: outputs are N(f(x, w), J·Σ·Jᵀ), and then meet the likelihood.

Immer, Korzepa and Bauer (2021), "Improving predictions of Bayesian neural nets via local
linearization".
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..checks import check_fits
from ..data.batches import Batch, batches
from ..likelihoods import Likelihood
from ..likelihoods.slips import check_outputs
from ..predicting.logits import average_over_outputs
from ..prediction import Prediction
from ..prediction.averaging import Average
from ..prediction.base import NO_JOINT_CLASSES, concatenate, join
from . import covariances, links, tangents
from .adjustment import Adjustment, adjusted_likelihood, adjusted_output
from .covariances import BlockSpread, Rotated, Spread
from .gaussian import WeightGaussian, check_finite
from .linearisation import Linearisation
from .links import WithoutDraws


@dataclasses.dataclass
class Predictive:
    """One call of ``predict``."""

    weights: WeightGaussian
    likelihood: Likelihood
    adjustment: Adjustment
    link: str
    draws: int
    seed: int = 0
    differentiable: bool = False
    joint: bool = False
    #: Whether the outputs have been checked for slips.
    has_looked: bool = False

    def __post_init__(self) -> None:
        self.likelihood = adjusted_likelihood(self.likelihood, self.adjustment)
        self._pairs = math.ceil(self.draws / 2)

    def on(self, x: Any, batch_size: int | None = None) -> Prediction:
        if self.joint and self.likelihood.squashing:
            raise ValueError(NO_JOINT_CLASSES)
        link = "monte_carlo" if self.joint else self.link
        inputs = (Batch(batch.inputs, None) for batch in batches(x, batch_size))
        data = self.weights.chunks(inputs, link)
        with self.weights.network.differentiating(), torch.set_grad_enabled(self.differentiable):
            if link == "marginal":
                return join(list(self._marginals(data)))
            if self.likelihood.offers("noise_under"):
                return self._regress(data)
            return self._average(data, link == "probit" and self.likelihood.squashing is not None)

    def _adjusted(self, output: Tensor, batch: Batch) -> Tensor:
        self.likelihood.predictive(output[:1])  # Refuses outputs of the wrong shape.
        if not self.has_looked and not self.likelihood.offers("noise_under"):
            self.has_looked, network = True, self.weights.network
            with torch.no_grad():
                again = functools.partial(network, batch.inputs)
                check_outputs(self.likelihood, output, network.model, again)
        return adjusted_output(output, self.likelihood, self.adjustment)

    def _marginals(self, data: Iterable[Batch]) -> Iterator[Prediction]:
        parts, own, likelihood = list[Prediction](), self.weights, self.likelihood

        def add(batch: Batch, output: Tensor, spread: Spread) -> None:
            output = self._adjusted(output, batch)
            if likelihood.offers("noise_under"):
                variances = spread.variances.view_as(output)
                parts.append(links.independent_gaussians(likelihood, output, variances))
            else:
                parts.append(links.marginal(likelihood, output, spread, self.draws, self.seed))

        def add_head(batch: Batch, linear: Linearisation) -> None:
            spread = own.spread_to_draw_from(linear, self.link, self._pairs, self.seed)
            add(batch, linear.output, spread)

        for batch in data:
            if own.is_head:
                own.for_each_pass([batch], self.differentiable, add_head)
            else:
                add(batch, *own.drawn(batch.inputs, self._pairs, self.seed, self.differentiable))
            while parts:
                yield parts.pop(0)

    def _regress(self, data: Iterable[Batch]) -> Prediction:
        outputs, spreads, jacobians = list[Tensor](), list[Spread](), list[list[Rotated]]()
        held = 0

        def add(batch: Batch, linear: Linearisation) -> None:
            nonlocal held
            outputs.append(self._adjusted(linear.output, batch))
            if self.joint:
                jacobians.append(self.weights.rotated(linear, range(linear.output[0].numel())))
                covariances.check_joint_size(jacobians)
                self.weights.advance(linear.size)
                return
            spreads.append(self.weights.spread(linear, whole=True))
            held += spreads[-1].covariances.nbytes if isinstance(spreads[-1], BlockSpread) else 0
            check_fits(held, "The outputs' covariances", "Pass fewer inputs at a time.")

        self.weights.for_each_pass(data, self.differentiable, add)
        output, covariance = concatenate(outputs, 0), None
        if self.joint:
            covariance = covariances.joint_covariance(jacobians).to(output.dtype)
            variances = covariance.diagonal().reshape(output.shape)
        else:
            variances = torch.cat([spread.variances for spread in spreads]).view_as(output)
        check_finite(output, variances)
        return links.gaussian(self.likelihood, output, variances, spreads, covariance)

    def _average(self, data: Iterable[Batch], probit: bool) -> Prediction:
        parts, waiting, likelihood = list[Prediction](), list[Batch](), self.likelihood

        def add(batch: Batch, linear: Linearisation) -> None:
            output = self._adjusted(linear.output, batch)
            if self.joint or waiting or not (probit or self.weights.has_whole_spread(linear)):
                waiting.append(batch)
                return
            spread, sampled = self.weights.spread(linear, whole=not probit), None
            if type(spread) is not Spread:
                sampled = average_over_outputs(
                    likelihood, output, spread.deviations, self.draws, self.seed, keep=not probit
                )
            if probit or sampled is None:
                sampled = links.probit(likelihood, output, spread, sampled)
            parts.append(sampled)

        self.weights.for_each_pass(data, self.differentiable, add)
        if waiting:
            parts += self._sample_weights(waiting)
        if any(isinstance(part, WithoutDraws) for part in parts):
            return WithoutDraws.like(join([WithoutDraws.like(part) for part in parts]))
        return join(parts, joint=self.joint)

    def _sample_weights(self, inputs: list[Batch]) -> list[Prediction]:
        """Averages over f + J·δw, with a forward-mode pass a draw in place of one an output."""
        averages = [Average(self.draws) for _ in inputs]
        for deviation in itertools.islice(self.weights.draws(self.seed), self._pairs):
            for batch, average in zip(inputs, averages, strict=True):
                output, change = tangents.along(self.weights.network, deviation, batch.inputs)
                output = self._adjusted(output, batch)
                for logits in (output + change, output - change):
                    logits = logits if self.differentiable else logits.detach()
                    average.add(self.likelihood.predictive(logits), 1.0)
                self.weights.advance(len(output) / self._pairs)
        return [average.result() for average in averages]
