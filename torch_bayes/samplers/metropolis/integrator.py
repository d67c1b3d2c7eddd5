"""Leapfrog: reversible, volume-preserving, and of second order in the step."""

from torch import Tensor

from .metric import Metric
from .target import Point, Potential


def leapfrog(
    target: Potential, metric: Metric, point: Point, momentum: Tensor, step: float, count: int = 1
) -> tuple[Point, Tensor]:
    """``count`` steps, with one gradient each. It stops at a point whose loss is not finite."""
    momentum = metric.kick(momentum, target.slope(point), step / 2)
    for left in reversed(range(count)):
        point = target.evaluate(metric.drift(point.position, momentum, step))
        if point.grad is None:
            break
        momentum = metric.kick(momentum, target.slope(point), step if left else step / 2)
    return point, momentum
