"""The three ways to train 784-400-400-10. SGLD and its student train together."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR

import torch_bayes as tb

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
    """The baseline: SGD with the sampler's prior as its weight decay."""

    title = "SGD"

    def __init__(
        self, settings: Settings, num_data: int, test_images: Tensor, clock: Clock
    ) -> None:
        self.test_images, self.clock = test_images, clock
        self.model = network(settings)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            settings.sgd_lr,
            weight_decay=settings.prior_precision / num_data,
        )
        self.scheduler = _warm_up(self.optimizer, settings)
        self.parts: list[Any] = [self.model, self.optimizer, self.scheduler]

    def step(self, number: int, images: Tensor, labels: Tensor) -> None:
        start = self.clock.now()
        self.optimizer.zero_grad()
        loss = LIKELIHOOD.loss(self.model(images), labels)
        if not loss.isfinite():
            raise tb.DivergenceError(f"SGD's loss is {loss.item()} at step {number}. Lower its lr.")
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.clock.charge("sgd training", start)

    def predictions(self) -> dict[str, tb.Prediction]:
        return {"sgd": self.clock.predict("sgd", self.model, self.test_images)}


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
        self._start = 0.0
        sampler.register_step_post_hook(lambda *_: clock.charge("sgld training", self._start))

    def step(self, number: int, images: Tensor, labels: Tensor) -> None:
        self._start = self.clock.now()
        self.distiller.step(images, labels)
        self.clock.charge("student training", self._start)  # Its teacher's time included.
        # By hand, not with average.collect, so that predicting is timed apart from training.
        since_burn_in = number - self.settings.burn_in
        if since_burn_in > 0 and since_burn_in % self.settings.every == 0:
            start = self.clock.now()
            self.average.add()
            self.clock.charge("sgld prediction", start)

    def predictions(self) -> dict[str, tb.Prediction]:
        if not len(self.average):
            return {}
        student = self.clock.predict("student", self.student, self.test_images)
        return {"sgld": self.average.predict(), "student": student}


def _warm_up(optimizer: torch.optim.Optimizer, settings: Settings) -> LinearLR:
    return LinearLR(optimizer, 0.1 if settings.warm_up else 1, 1, settings.warm_up)


def _student_inputs(settings: Settings) -> Callable[[Tensor], Tensor]:
    if settings.student_inputs == "noise":
        return tb.NoisyInputs(settings.student_noise)
    mix = tb.MixedPairs(settings.student_noise)
    # Mixtures show where the teacher is unsure, and plain images keep the student near the data.
    return lambda images: torch.cat([images[: len(images) // 2], mix(images[len(images) // 2 :])])
