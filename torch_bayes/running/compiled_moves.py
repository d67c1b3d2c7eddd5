"""Answers the samplers' requests with the compiled twins of their moves."""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..kernels import cpu_noise
from ..kernels.moves import flight, leapfrog, tree
from ..kernels.moves.leapfrog import Array, CompiledLoss, Field
from ..samplers.metropolis.metric import Metric
from ..samplers.metropolis.requests import Flight, Flown, Request, Trajectory, Tree, Visit
from ..samplers.metropolis.target import Point, Target
from ..samplers.metropolis.transition import DIVERGENCE, Transition
from .crew import Crew
from .trajectories import Trajectories

_NO_LOSS = (0, 0)


class Sapling:
    """A chain's tree while it grows. Its arrays are kept from one transition to the next."""

    def __init__(self) -> None:
        self.request: Tree | None = None
        self._bits, self._arrays = np.random.MT19937(0), list[Array]()

    def plant(self, request: Tree) -> None:
        self.request, (target, metric, point, step, momentum, uniforms) = request, request.start
        position, grad, moving = _rows(point.position, point.grad, momentum)
        shape = request.max_depth + 1, 5, len(position)
        if not self._arrays or self._arrays[0].shape != shape:
            self._arrays = [np.empty(shape, position.dtype), np.empty((shape[0], 2))]
        stretches, numbers = self._arrays
        stretches[0], numbers[0] = (position, grad, moving, moving, moving), (0.0, point.loss)
        tally = np.zeros(1, tree.TALLY)
        tally["direction"], tally["energy"] = 1, target.energy(point, momentum)
        # NumPy's twister gives the numbers that Python's would have, and compiled code can call it.
        *key, place = uniforms.getstate()[1]
        self._bits.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": place}}
        interface = self._bits.ctypes
        source = _address(interface.next_double), interface.state_address
        ends, lengths = np.stack([position, grad, moving, position, grad]), np.array(request.shares)
        growth = tree.Growth(ends, stretches, numbers, tally, step * lengths, source, DIVERGENCE)
        self._field, self._growth = _field(target, metric), growth
        self.position, self.grad = ends[tree.POSITION], ends[tree.GRAD]

    def grow(self, loss: CompiledLoss, value: float = 0.0) -> bool:
        return tree.advance(loss, self._field, self._growth, value)

    def alone(self) -> tuple[float, Tensor | None]:
        """The loss and gradient that it waits for, from the chain's own closure."""
        target = cast(Tree, self.request).start.target
        point = target.evaluate(torch.from_numpy(self.position))
        target.evaluations -= 1  # The tally counts them all.
        return point.loss, point.grad

    def harvest(self) -> tuple[Point, Transition]:
        start, tally, self.request = cast(Tree, self.request).start, self._growth.tally[0], None
        start.target.evaluations += int(tally["evaluations"])
        kept, error = torch.from_numpy(self._growth.stretches[0, :2].copy()), tally["largest_error"]
        return Point(kept[0], self._growth.numbers[0, 1].item(), kept[1]), Transition(
            accepted=bool(tally["has_moved"]),
            acceptance=float(tally["acceptance"] / tally["steps"]),
            energy=float(tally["energy"]),
            energy_error=float(error),
            diverged=bool(error > DIVERGENCE),
            step_size=start.step_size,
            tree_depth=int(tally["depth"]),
        )


class BatchedTrees:
    """NUTS for any model: the trees grow in compiled code, and torch gives all their gradients.

    A chain whose tree ends begins its next while the others go on, so no row of the batch is idle.
    """

    def __init__(self, batch: Trajectories) -> None:
        self._batch, self._saplings = batch, [Sapling() for _ in range(batch.count)]

    def answer(self, waiting: dict[int, Request]) -> dict[int, Any]:
        # The search for a step is too short to be worth a batched trajectory's compiling.
        if few := {c: request for c, request in waiting.items() if isinstance(request, Trajectory)}:
            return {chain: request.answer() for chain, request in few.items()}
        if not all(isinstance(request, Tree) for request in waiting.values()):
            return self._batch.answer({c: r for c, r in waiting.items() if not isinstance(r, Tree)})
        growing = {chain: self._saplings[chain] for chain in waiting}
        for chain, sapling in growing.items():
            if sapling.request is None:
                sapling.plant(cast(Tree, waiting[chain]))
                sapling.grow(_NO_LOSS)
        spare, done = next(iter(growing.values())), list[int]()
        rows = [growing.get(chain, spare).position for chain in range(self._batch.count)]
        while not done:
            found = self._batch.at(torch.from_numpy(np.stack(rows)), with_gradients=True)
            for chain, sapling in growing.items():
                loss, grad = (
                    sapling.alone() if found is None else (found[0][chain], found[1][chain])
                )
                sapling.grad[:] = 0 if grad is None else grad.numpy()
                done += [chain] if sapling.grow(_NO_LOSS, loss) else []
        return {chain: growing[chain].harvest() for chain in done}


class FusedMoves:
    """For a dense network: a whole trajectory, tree or flight at a call, each chain for itself."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._saplings = crew, [Sapling() for _ in crew.workspaces]
        self._kinds: dict[type, Callable[[int, Any], Any]] = {
            Visit: self._visit,
            Trajectory: self._follow,
            Tree: self._grow,
            Flight: self._fly,
        }

    def answer(self, waiting: dict[int, Request]) -> dict[int, Any]:
        for chain, request in waiting.items():
            if not self._crew.is_busy(chain):
                self._crew.start(chain, self._kinds[type(request)], chain, request)
        return self._crew.finished()

    def _visit(self, chain: int, request: Visit) -> Point:
        loss, grad = self._crew.workspaces[chain].evaluate(request.position)
        request.target.evaluations += 1
        return Point.at(request.position, loss, grad if request.with_gradient else None)

    def _follow(self, chain: int, request: Trajectory) -> tuple[Point, Tensor]:
        target, metric, point, momentum, step, steps, shares = request
        state, field = np.stack(_rows(point.position, point.grad, momentum)), _field(target, metric)
        loss, lengths = self._crew.loss(chain), step * np.array(shares)
        value, count = leapfrog.trajectory(loss, field, state, lengths, steps)
        target.evaluations += count
        position, grad, momentum = torch.from_numpy(state)
        return Point.at(position, value, grad), momentum

    def _grow(self, chain: int, request: Tree) -> tuple[Point, Transition]:
        (sapling := self._saplings[chain]).plant(request)
        sapling.grow(self._crew.loss(chain))
        return sapling.harvest()

    def _fly(self, chain: int, request: Flight) -> Flown:
        target, point, stops = request.target, request.point, request.stops
        state = np.empty((7, size := len(point.position)), np.float32)
        state[:3] = _rows(point.position, point.grad, request.velocity)
        noise = cpu_noise.address_of_fill(), cpu_noise.streams(request.keys, target.sizes)
        stirring = request.step * np.array(request.shares), request.retain, request.stir
        course = flight.Course(*stirring, *noise, request.number, np.array(stops), request.limit)
        kept, log = np.empty((len(stops), 2, size), np.float32), np.empty((stops[-1], 3))
        field = _field(target, request.metric)
        flight.fly(self._crew.loss(chain), field, course, state, point.loss, kept, log)
        errors, losses, energies = log.T.tolist()
        points = [
            Point(torch.from_numpy(position), losses[stop - 1], torch.from_numpy(grad))
            for (position, grad), stop in zip(kept, stops, strict=True)
        ]
        return Flown(points, torch.from_numpy(state[2]), errors, energies)


def _field(target: Target, metric: Metric) -> Field:
    root, precisions = _rows(metric.root, target.precisions)
    mean = np.zeros_like(precisions) if target.mean is None else _rows(target.mean)[0]
    return Field(np.atleast_2d(root), precisions, mean, 1.0 * target.num_data, target.temperature)


def _rows(*tensors: Tensor | None) -> list[Array]:
    return [np.ascontiguousarray(cast(Tensor, tensor).numpy()) for tensor in tensors]


def _address(function: Any) -> int:
    return cast(int, ctypes.cast(function, ctypes.c_void_p).value)
