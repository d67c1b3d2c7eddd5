"""A transition never evaluates the loss itself. It is a generator that asks, and is answered.

So one algorithm serves both a closure, and a loop that answers many chains in one batch.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .integrator import LEAPFROG, Shares, integrate
from .metric import Metric
from .target import Point, Target
from .transition import Start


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
    """Asks for the point at a position."""

    target: Target
    position: Tensor
    with_gradient: bool = False

    def answer(self) -> Point:
        return self.target.evaluate(self.position, self.with_gradient)


class Tree(NamedTuple):
    """Asks for a whole transition of NUTS."""

    start: Start
    shares: Shares
    max_depth: int

    def answer(self) -> None:
        """Only compiled code does that. On None, the sampler asks for each step."""


class Flight(NamedTuple):
    """Asks for the ``Flown`` of MCLMC's steps, up to the last of ``stops``."""

    target: Target
    metric: Metric
    point: Point
    velocity: Tensor
    step: float
    shares: Shares
    #: u ← normalise(retain·u + stir·z) before each step.
    retain: float
    stir: float
    #: Each parameter's noise, and the first step's number.
    keys: list[int]
    number: int
    #: After how many steps to keep a point.
    stops: list[int]
    #: A step with a larger energy error is undone.
    limit: float

    def answer(self) -> None:
        """Only compiled code does that. On None, the sampler asks for each gradient."""


class Flown(NamedTuple):
    points: list[Point]
    velocity: Tensor
    #: Each step's ΔE/T, which is infinite and never NaN, and U/T after it.
    errors: list[float]
    energies: list[float]


Request = Trajectory | Visit | Tree | Flight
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
