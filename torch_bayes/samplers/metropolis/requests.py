"""A transition never evaluates the loss itself. It is a generator that asks, and is answered.

So one algorithm serves both a closure, and a loop that answers many chains in one batch.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .integrator import LEAPFROG, Shares, integrate
from .metric import Metric
from .target import Point, Target


class Trajectory(NamedTuple):
    """Asks for ``integrate``'s end point and momentum."""

    target: Target
    metric: Metric
    point: Point
    momentum: Tensor
    step: float
    steps: int = 1
    shares: Shares = LEAPFROG

    def answer(self) -> tuple[Point, Tensor]:
        return integrate(*self)


class Visit(NamedTuple):
    """Asks for the point at a position, without its gradient."""

    target: Target
    position: Tensor
    steps: int = 1

    def answer(self) -> Point:
        return self.target.evaluate(self.position, with_gradient=False)


Request = Trajectory | Visit
Result = TypeVar("Result")
Asking = Generator[Request, Any, Result]


def answered(asking: Asking[Result]) -> Result:
    """Its result, with each request answered by the target's closure."""
    answer: Any = None
    while True:
        try:
            request = asking.send(answer)
        except StopIteration as end:
            return end.value
        answer = request.answer()
