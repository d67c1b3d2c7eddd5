"""The linearised predictive: outputs are N(f(x, w), J·Σ·Jᵀ), and then meet the likelihood.

Immer, Korzepa and Bauer (2021), "Improving predictions of Bayesian neural nets via local
linearization".
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..checks import all_finite, check_fits
from ..data.batches import NO_INPUTS, Batch, Forward, batches
from ..likelihoods import Likelihood
from ..likelihoods.slips import check_outputs
from ..predicting.logits import average_over_outputs
from ..prediction import ClassPrediction, Prediction
from ..prediction.averaging import Average
from ..prediction.base import concatenate, join, lacks
from ..prediction.gaussian import GaussianPrediction
from ..priors.padding import restore_padding
from ..samples import Samples
from ..samples.copies import samples_on_a_copy
from ..storage.files import PathLike
from . import covariances
from .blocks import Block
from .covariances import BlockSpread, Rotated, Spread
from .evidence import Hyperparameters
from .fitting import Fit
from .linearisation import Linearisation, Plan, chunks, for_each_pass
from .network import Network
from .structures import BlockPosterior

MOST_JOINT_OUTPUTS = 512
"""Past this many outputs an example, only a head keeps the covariances among them."""


@dataclasses.dataclass
class Predictor:
    """A Gaussian posterior, as independent pieces that each cover some of the plan's blocks."""

    network: Network
    plan: Plan
    pieces: list[tuple[list[Block], BlockPosterior]]
    last_resort: Plan | None = None

    @classmethod
    def of(cls, fit: Fit, hyper: Hyperparameters) -> "Predictor":
        dtype, pieces = next(iter(fit.weights().values())).dtype, []
        with torch.inference_mode(False):  # Or gradients could never pass through the result.
            scales = fit.scales(hyper.std)
            for curvature in fit.curvatures:
                prior = [block.join(hyper.precisions) for block in curvature.blocks]
                pieces.append((curvature.blocks, curvature.posterior(prior, scales, dtype)))
        return cls(fit.network, fit.plan, pieces)

    def with_forward(self, forward: Forward | None) -> "Predictor":
        """Another forward pass may use the layers in other ways, as one for a derivative does."""
        if (network := self.network.with_forward(forward)) is self.network:
            return self
        return Predictor(network, self.plan, self.pieces, self.plan.by_plain_autograd())

    def sample(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        n: int,
        seed: int,
        directory: PathLike | None,
    ) -> Samples:
        mean = self.network.parameters

        def draws() -> Iterator[dict[str, Tensor]]:
            for deviations in self.draws(seed):
                draw = {name: mean[name] + deviation for name, deviation in deviations.items()}
                restore_padding(model, draw)
                yield draw

        return samples_on_a_copy(model, likelihood, draws(), n, directory, self.network.forward)

    def draws(self, seed: int) -> Iterator[dict[str, Tensor]]:
        """Endless deviations of the weights from their mean."""
        generator = torch.Generator(self.network.device).manual_seed(seed)
        while True:
            yield {
                name: deviation.to(self.network.parameters[name])
                for blocks, posterior in self.pieces
                for block, matrix in zip(blocks, posterior.draw(generator), strict=True)
                for name, deviation in block.split(matrix).items()
            }

    def regress(
        self,
        x: Any,
        likelihood: Likelihood,
        batch_size: int | None,
        differentiable: bool,
        joint: bool,
    ) -> Prediction:
        outputs, spreads, jacobians = list[Tensor](), list[Spread](), list[list[Rotated]]()
        held = 0

        def add(batch: Batch, linear: Linearisation) -> None:
            nonlocal held
            likelihood.predictive(linear.output)  # Refuses outputs of the wrong shape.
            outputs.append(linear.output)
            if joint:
                jacobians.append(self._rotated(linear, range(linear.output[0].numel())))
                covariances.check_joint_size(jacobians)
                return
            spreads.append(self._spread(linear, whole=True))
            held += spreads[-1].covariances.nbytes if isinstance(spreads[-1], BlockSpread) else 0
            check_fits(held, "The outputs' covariances", "Pass fewer inputs at a time.")

        self._for_each_pass(x, batch_size, differentiable, add)
        output, covariance = concatenate(outputs, 0), None
        if joint:
            covariance = covariances.joint_covariance(jacobians).to(output.dtype)
            variances = covariance.diagonal().reshape(output.shape)
        else:
            variances = torch.cat([spread.variances for spread in spreads]).view_as(output)
        _check_finite(output, variances)
        return _gaussian(likelihood, output, variances, spreads, covariance)

    def average(
        self,
        x: Any,
        likelihood: Likelihood,
        batch_size: int | None,
        differentiable: bool,
        joint: bool,
        *,
        probit: bool,
        draws: int,
        seed: int,
    ) -> Prediction:
        parts, waiting = list[Prediction](), list[Batch]()

        def add(batch: Batch, linear: Linearisation) -> None:
            likelihood.predictive(output := linear.output)
            if not (parts or waiting):
                with torch.no_grad():
                    again = functools.partial(self.network, batch.inputs)
                    check_outputs(likelihood, output, self.network.model, again)
            if joint or waiting or not (probit or self._has_whole_spread(linear)):
                waiting.append(batch)
                return
            spread, sampled = self._spread(linear, whole=not probit), None
            if type(spread) is not Spread:
                sampled = average_over_outputs(
                    likelihood, output, spread.deviations, draws, seed, keep=not probit
                )
            if probit or sampled is None:
                sampled = _probit(likelihood, output, spread, sampled)
            parts.append(sampled)

        self._for_each_pass(x, batch_size, differentiable, add)
        if waiting:
            parts += self._sample_weights(waiting, likelihood, differentiable, draws, seed)
        if any(isinstance(part, _WithoutDraws) for part in parts):
            return _WithoutDraws.like(join([_WithoutDraws.like(part) for part in parts]))
        return join(parts, joint=joint)

    def _for_each_pass(
        self,
        x: Any,
        batch_size: int | None,
        differentiable: bool,
        use: Callable[[Batch, Linearisation], None],
    ) -> None:
        data = self._chunks(x, batch_size)
        for_each_pass(self.network, self.plan, data, differentiable, use, self.last_resort)

    def _chunks(self, x: Any, batch_size: int | None) -> Iterator[Batch]:
        inputs = (Batch(batch.inputs, None) for batch in batches(x, batch_size))
        outputs = self.plan.output_size
        columns = 0 if self.plan.head_only else outputs if outputs <= MOST_JOINT_OUTPUTS else 16
        plan, empty = self.plan, True
        if any(posterior.writes_jacobians_out for _, posterior in self.pieces):
            plan = plan._replace(column_size=plan.column_size + 4 * plan.size)
        for batch in chunks(self.network, plan, inputs, None, columns):
            empty = False
            yield batch
        if empty:
            raise ValueError(NO_INPUTS)

    def _has_whole_spread(self, linear: Linearisation) -> bool:
        if (size := linear.output[0].numel()) <= MOST_JOINT_OUTPUTS:
            return True
        is_head = self.plan.head_only and linear.head_inputs() is not None
        is_head = is_head and self.pieces[0][1].has_head_spread
        return is_head and size == linear.output.shape[-1]

    def _spread(self, linear: Linearisation, whole: bool) -> Spread:
        """With ``whole``, a sequence's positions are not taken one by one if that can be helped."""
        size, posterior = linear.output[0].numel(), self.pieces[0][1]
        few = size <= MOST_JOINT_OUTPUTS
        inputs = linear.head_inputs() if self.plan.head_only else None
        spread = None if inputs is None else posterior.head_spread(inputs, not (whole and few))
        if spread is None and few:
            spread = BlockSpread(self._covariances(linear, range(size), diagonal=False))
        elif spread is None:
            groups = linear.column_groups(range(size))
            spread = Spread(
                torch.cat([self._covariances(linear, g, diagonal=True) for g in groups], 1)
            )
        _check_finite(linear.output, spread.variances)
        return spread

    def _covariances(self, linear: Linearisation, columns: Sequence[int], diagonal: bool) -> Tensor:
        shares = (each.covariances(diagonal) for each in self._rotated(linear, columns))
        return functools.reduce(torch.add, shares).to(linear.output.dtype)

    def _rotated(self, linear: Linearisation, columns: Sequence[int]) -> list[Rotated]:
        jacobians = linear.jacobians(linear.unit_directions(columns))
        return [
            Rotated(posterior.rotated([jacobians.pop(0) for _ in blocks]), posterior.variances)
            for blocks, posterior in self.pieces
        ]

    def _sample_weights(
        self,
        inputs: list[Batch],
        likelihood: Likelihood,
        differentiable: bool,
        draws: int,
        seed: int,
    ) -> list[Prediction]:
        """Averages over f + J·δw, with a forward-mode pass a draw in place of one an output."""
        run, averages = self.network.functional(), [Average(draws) for _ in inputs]
        weights = {name: self.network.parameters[name].detach() for name in self.plan.shapes}

        def along(deviation: dict[str, Tensor], x: Any) -> Any:
            return torch.func.jvp(lambda values: run(values, x), (weights,), (deviation,))

        # The fused attention kernels have no forward mode.
        with self.network.differentiating(), sdpa_kernel(SDPBackend.MATH):
            for deviation in itertools.islice(self.draws(seed), math.ceil(draws / 2)):
                for batch, average in zip(inputs, averages, strict=True):
                    output, change = along(deviation, batch.inputs)
                    for logits in (output + change, output - change):
                        logits = logits if differentiable else logits.detach()
                        average.add(likelihood.predictive(logits), 1.0)
        return [average.result() for average in averages]


class _WithoutDraws(ClassPrediction):
    @classmethod
    def like(cls, other: Prediction) -> Prediction:
        return cls(other.kept()["log_probs"], labelling=other.labelling)

    @property
    def mutual_information(self) -> Tensor:
        lacks(
            "mutual_information",
            f"with over {MOST_JOINT_OUTPUTS} outputs an example, the probit has only their "
            'variances. Pass link="monte_carlo" to predict',
        )


def _check_finite(output: Tensor, variances: Tensor) -> None:
    if output.isnan().any() or not all_finite([variances]):
        raise ValueError(
            "The prediction holds NaN or infinity. Look for those in the inputs, and for a "
            "prior_precision that is too small for the model's float type."
        )


def _probit(
    likelihood: Likelihood, output: Tensor, spread: Spread, sampled: Prediction | None
) -> Prediction:
    moderation = (1 + math.pi / 8 * spread.variances.reshape(output.shape)).rsqrt()
    moderated = likelihood.predictive(output * moderation)
    if sampled is None:
        return _WithoutDraws.like(moderated)
    # The draws' entropies are set against their own average, not the probit's, so that the
    # probit's error does not pass for disagreement.
    mean_entropy = (moderated.entropy - sampled.mutual_information).clamp(min=0)
    return ClassPrediction(
        moderated.kept()["log_probs"], mean_entropy, labelling=moderated.labelling
    )


def _gaussian(
    likelihood: Likelihood,
    output: Tensor,
    variances: Tensor,
    spreads: Sequence[Spread],
    covariance: Tensor | None,
) -> Prediction:
    means: Tensor | None = None
    mean, noise = output, likelihood.noise_under(output, variances)
    if (count := noise.shape[-1]) < output.shape[-1]:
        mean, variances = output[..., :count], variances[..., :count]
        indices = torch.arange(output.numel(), device=output.device).view_as(output)[..., :count]
        means = indices[0].flatten()
        if covariance is not None:
            covariance = covariance[indices.reshape(-1, 1), indices.flatten()]
    blocks: Callable[[], Iterator[Tensor]] | None = functools.partial(_blocks, spreads, means)
    known = all(spread.whole for spread in spreads)
    return GaussianPrediction(
        mean, variances, noise, blocks if known else None, covariance, likelihood.labelling
    )


def _blocks(spreads: Sequence[Spread], means: Tensor | None) -> Iterator[Tensor]:
    for spread in spreads:
        for blocks in spread.blocks():
            yield blocks if means is None else blocks[:, means.unsqueeze(1), means]
