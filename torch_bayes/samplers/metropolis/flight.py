"""MCLMC's steps in torch: the definition that the compiled twin follows."""

import math

import torch
from torch import Tensor

from ...kernels import isokinetic, keyed_normals
from .requests import Asking, Flight, Flown, Visit
from .target import Point


def flown(flight: Flight) -> Asking[Flown]:
    if (found := (yield flight)) is not None:
        return found
    target, point, velocity = flight.target, flight.point, flight.velocity
    points, errors, energies, energy = list[Point](), [], [], target.energy(point)
    for count in range(1, flight.stops[-1] + 1):
        if flight.stir:
            number = flight.number + count - 1
            noise = keyed_normals(flight.keys, target.sizes, number, velocity, flight.stir)
            noise = noise if target.moving is None else noise * target.moving
            velocity = noise.add_(velocity, alpha=flight.retain)
        velocity = velocity / torch.linalg.vector_norm(velocity)

        end, turned, error = yield from _step(flight, point, velocity)
        error += (reached := target.energy(end)) - energy
        if abs(error) <= flight.limit:
            point, velocity, energy = end, turned, reached
        else:  # Turning round keeps the target as it is. A fresh velocity would favour its edges.
            velocity = -velocity
        errors.append(error if math.isfinite(error) else math.inf)
        energies.append(energy)
        if count == flight.stops[len(points)]:
            points.append(point)
    return Flown(points, velocity, errors, energies)


def _step(flight: Flight, point: Point, velocity: Tensor) -> Asking[tuple[Point, Tensor, float]]:
    """The end, and ΔK on the way there. It stops where the loss is not finite."""
    lengths = [flight.step * share for share in flight.shares]
    velocity, total = _kick(flight, point, velocity, lengths[0])
    for drift, kick in zip(lengths[1::2], lengths[2::2], strict=True):
        position = flight.metric.drift(point.position, velocity, drift)
        point = yield Visit(flight.target, position, with_gradient=True)
        if point.grad is None:
            break
        velocity, change = _kick(flight, point, velocity, kick)
        total += change
    return point, velocity, total


def _kick(flight: Flight, point: Point, velocity: Tensor, length: float) -> tuple[Tensor, float]:
    target = flight.target
    force = flight.metric.kick(
        torch.zeros_like(velocity), target.slope(point), 1 / target.temperature
    )
    squared, along = torch.stack([force @ force, force @ velocity]).tolist()
    if (size := math.sqrt(squared)) == 0:
        return velocity, 0.0
    freedom = target.dimensions - 1
    share, kept, change = isokinetic.turn(length * size / freedom, along / size)
    return force.mul_(share / size).add_(velocity, alpha=kept), freedom * change
