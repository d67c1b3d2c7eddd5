"""The three ways to train 784-400-400-10. SGLD and its student train together."""

import bisect
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LinearLR

import torch_bayes as tb

from .mnist_data import Digits
from .mnist_settings import Settings

LIKELIHOOD = tb.Categorical()


def fresh_network() -> nn.Module:
    layers = nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)
    return nn.Sequential(*layers)


def network(settings: Settings) -> nn.Module:
    """Every method starts from the same weights."""
    torch.manual_seed(settings.seed)
    return fresh_network().to(settings.device)


@dataclasses.dataclass
class Clock:
    """Seconds spent on each thing, kept across checkpoints."""

    device: torch.device
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def charge(self, name: str, since: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + self.now() - since

    def predict(self, name: str, model: nn.Module, images: Tensor) -> tb.Prediction:
        start = self.now()
        prediction = tb.predict(model, images, LIKELIHOOD)
        self.seconds[f"{name} prediction"] = self.now() - start
        return prediction


class PointEstimate:
    """The baseline: SGD, which is SGLD at temperature 0, with the prior as its weight decay."""

    title = "SGD"

    def __init__(
        self, settings: Settings, num_data: int, test_images: Tensor, clock: Clock
    ) -> None:
        self.settings, self.num_data = settings, num_data
        self.test_images, self.clock = test_images, clock
        self.model = network(settings)
        self.parts: list[Any] = [self.model]

    def train(self, start: int, end: int, minibatches: Iterator[Digits]) -> None:
        since = self.clock.now()
        with warnings.catch_warnings():
            # tb.sample ends early at Ctrl-C, and says so. Here the whole recipe must stop.
            warnings.filterwarnings("error", "Interrupted")
            try:
                [weights] = tb.sample(
                    self.model,
                    LIKELIHOOD,
                    minibatches,
                    sampler=self._sgd,
                    scheduler=lambda sgd: _warm_up(sgd, self.settings, start),
                    steps=end - start,
                    every=end - start,
                    seed=self.settings.seed,
                    compile=self.clock.device.type == "cuda",
                    progress=False,
                )
            except UserWarning as interruption:
                raise KeyboardInterrupt from interruption
            except tb.DivergenceError as error:
                raise tb.DivergenceError(
                    f"SGD has diverged by step {end}. Lower its lr."
                ) from error
        self.model.load_state_dict(weights)
        self.clock.charge("sgd training", since)

    def predictions(self) -> dict[str, tb.Prediction]:
        return {"sgd": self.clock.predict("sgd", self.model, self.test_images)}

    def _sgd(self, params: list[nn.Parameter]) -> tb.SGLD:
        lr, precision = self.settings.sgd_lr, self.settings.prior_precision
        return tb.SGLD(params, lr, num_data=self.num_data, prior_precision=precision, temperature=0)


class DarkKnowledge:
    """An SGLD chain, its running average on the test images, and the student that it teaches."""

    title = "SGLD and student"

    def __init__(
        self, settings: Settings, num_data: int, test_images: Tensor, clock: Clock
    ) -> None:
        self.settings, self.test_images, self.clock = settings, test_images, clock
        teacher, self.student = network(settings), network(settings)
        sampler = tb.SGLD(
            teacher.parameters(),
            settings.lr,
            num_data=num_data,
            prior_precision=settings.prior_precision,
            temperature=settings.temperature,
            seed=settings.seed,
        )
        optimizer = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[settings.student_optimizer](
            self.student.parameters(),
            settings.student_lr,
            weight_decay=settings.student_prior_precision / num_data,
            fused=True,
        )
        student_steps = settings.steps - settings.burn_in
        self.distiller = tb.Distiller(
            teacher,
            sampler,
            self.student,
            optimizer,
            likelihood=LIKELIHOOD,
            student_inputs=_student_inputs(settings),
            burn_in=settings.burn_in,
            sampler_scheduler=_warm_up(sampler, settings),
            student_scheduler=LinearLR(
                optimizer, 1, settings.student_final_lr_factor, student_steps
            ),
            seed=settings.seed,
        )
        self.average = tb.RunningAverage(teacher, test_images, LIKELIHOOD)
        self.parts: list[Any] = [self.distiller, self.average]
        self.compile, self._since = clock.device.type == "cuda", 0.0
        # A CUDA graph holds both networks' steps, and cannot be timed in parts.
        if not self.compile:
            sampler.register_step_pre_hook(lambda *_: setattr(self, "_since", clock.now()))
            sampler.register_step_post_hook(lambda *_: clock.charge("sgld training", self._since))

    def train(self, start: int, end: int, minibatches: Iterator[Digits]) -> None:
        every = self.settings.every
        draws = range(self.settings.burn_in + every, end + 1, every)
        for stop in sorted({*draws[bisect.bisect(draws, start) :], end}):
            since, steps = self.clock.now(), stop - self.distiller.steps_taken
            self.distiller.fit(minibatches, steps=steps, progress=False, compile=self.compile)
            self.clock.charge("student training", since)  # Its teacher's time included.
            if self.compile:
                self.clock.charge("sgld training", since)
            # By hand, not with average.collect, so that predicting is timed apart from training.
            if stop in draws:
                since = self.clock.now()
                self.average.add()
                self.clock.charge("sgld prediction", since)

    def predictions(self) -> dict[str, tb.Prediction]:
        if not len(self.average):
            return {}
        student = self.clock.predict("student", self.student, self.test_images)
        return {"sgld": self.average.predict(), "student": student}


def _warm_up(optimizer: torch.optim.Optimizer, settings: Settings, start: int = 0) -> LambdaLR:
    """Raises lr in a line from a tenth, for an optimizer that takes over at step ``start``."""

    def factor(step: int) -> float:
        return (
            0.1 + 0.9 * (start + step) / settings.warm_up if start + step < settings.warm_up else 1
        )

    return LambdaLR(optimizer, factor)


def _student_inputs(settings: Settings) -> Callable[[Tensor], Tensor]:
    if settings.student_inputs == "noise":
        return tb.NoisyInputs(settings.student_noise)
    mix = tb.MixedPairs(settings.student_noise)
    # Mixtures show where the teacher is unsure, and plain images keep the student near the data.
    return lambda images: torch.cat([images[: len(images) // 2], mix(images[len(images) // 2 :])])
