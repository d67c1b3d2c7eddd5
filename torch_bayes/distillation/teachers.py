"""The two kinds of teacher: a chain that is still running, and a posterior that is finished."""

import math
from typing import Any, Protocol

from torch import Tensor, nn

from ..checks import DivergenceError
from ..data.batches import Batch, Forward, call_model, device_of
from ..data.examples import checked_targets
from ..infinite import InfiniteNetwork
from ..likelihoods.base import Likelihood, checked_likelihood
from ..likelihoods.slips import check_batch
from ..models.derivatives import InnerDerivatives
from ..models.stage import Stage
from ..predicting.network import RepeatedPredictions
from ..prediction import GaussianMixture, Prediction
from ..samplers import SGFS, Sampler, SubsampledMetropolis
from ..samples import Samples
from ..samples.collecting import Thinning


class Posterior(Protocol):
    """Anything with a likelihood whose ``predict(x)`` gives a ``Prediction``."""

    @property
    def likelihood(self) -> Likelihood | None: ...
    def predict(self, x: Any) -> Prediction: ...


class Teacher(Protocol):
    likelihood: Likelihood
    #: The objects whose state a checkpoint must hold.
    parts: dict[str, Any]

    def advance(self, batch: Batch) -> tuple[float | None, bool]:
        """Take a step. Returns its loss, if any, and whether the student should learn from it."""

    def predict(self, inputs: Any) -> Prediction: ...


class ChainTeacher:
    def __init__(
        self,
        model: nn.Module,
        sampler: Sampler,
        scheduler: Any,
        likelihood: Likelihood,
        thinning: Thinning,
        forward: Forward | None,
    ) -> None:
        if isinstance(sampler, SGFS | SubsampledMetropolis):
            raise TypeError(
                f"{type(sampler).__name__} needs a closure of its own. Collect its draws in "
                "tb.Samples, and pass those to tb.Distiller.from_posterior."
            )
        self.model, self.sampler, self.scheduler = model, sampler, scheduler
        self.likelihood, self.thinning = checked_likelihood(likelihood), thinning
        self.forward, self._predict = forward, RepeatedPredictions()
        self._derivatives = InnerDerivatives()
        self.parts = {
            "teacher": model,
            "likelihood": likelihood,
            "sampler": sampler,
            "sampler_scheduler": scheduler,
        }

    def advance(self, batch: Batch) -> tuple[float | None, bool]:
        inputs, targets = batch.to(device_of(self.model))
        if targets is None:
            raise ValueError(
                'The teacher needs targets: give (x, y) as a tuple, or a mapping with "labels". A '
                "list [x, y] counts as two batches."
            )

        if not self.sampler.steps_taken:
            self._check(Batch(inputs, targets).mapped(Tensor.detach))

        def closure() -> Tensor:
            self.sampler.zero_grad()
            output = self._derivatives.run(lambda: call_model(self.model, inputs, self.forward))
            loss = self.likelihood.loss(output, targets)
            loss.backward()
            return loss

        loss = self.sampler.step(closure)
        if not math.isfinite(value := loss.item()):
            try:
                checked_targets(batch)
            except ValueError as error:  # A bad row is no fault of lr.
                step = self.sampler.steps_taken
                raise DivergenceError(f"The chain has diverged by step {step}. {error}") from None
        is_draw = self.thinning.is_draw()
        if self.scheduler is not None:
            self.scheduler.step()
        return value, is_draw

    def predict(self, inputs: Any) -> Prediction:
        return self._predict(self.model, (inputs, None), self.likelihood, self.forward)

    def _check(self, batch: Batch) -> None:
        stage = Stage(self.model)

        def run(inputs: Any) -> Tensor:
            return stage.run(lambda own: call_model(own, inputs, self.forward))

        check_batch(self.likelihood, batch, self.model, run)


class PosteriorTeacher:
    def __init__(
        self, posterior: Posterior, draws: int | None, forward: Forward | None, epistemic: bool
    ) -> None:
        if not hasattr(posterior, "predict") or getattr(posterior, "likelihood", None) is None:
            raise ValueError(
                "from_posterior needs a posterior that has a likelihood, such as "
                "tb.Samples(model, tb.Categorical()), or a tb.InfiniteNetwork after its fit."
            )
        self.posterior, self.draws, self.epistemic = posterior, draws, epistemic
        self.likelihood = checked_likelihood(posterior.likelihood)
        # A process has read its network already, and runs none.
        is_plain = forward is None or isinstance(posterior, InfiniteNetwork)
        self.options: dict[str, Any] = {} if is_plain else {"forward": forward}
        self.parts: dict[str, Any] = {}

    def advance(self, batch: Batch) -> tuple[float | None, bool]:
        return None, True

    def predict(self, inputs: Any) -> Prediction:
        posterior = self.posterior
        if isinstance(posterior, Samples) and self.draws and len(posterior) > self.draws:
            return posterior.subset(self.draws).predict((inputs, None), **self.options)
        prediction = posterior.predict((inputs, None), **self.options)
        if self.epistemic:
            _check_disagreement(prediction)
        return prediction


def _check_disagreement(whole: Prediction) -> None:
    """A whole posterior that lacks it would pass for a single draw, and teach that it is zero."""
    name = "epistemic_variance" if isinstance(whole, GaussianMixture) else "mutual_information"
    if not hasattr(whole, name):
        raise ValueError(
            f"epistemic=True needs the teacher's {name}, but its predict(x) gives none. Distil "
            "Samples that hold two draws or more, such as laplace.sample(100)."
        )
