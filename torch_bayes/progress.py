"""The progress bar of calls that are often over at once, and early word of a long one."""

import functools
import sys
import time
from typing import Any

import torch
from tqdm.auto import tqdm

_SECONDS_BEFORE_PROGRESS = 2
_LONG = 60  # Seconds.
_TRIAL_SIZE = 700  # Of a matrix.


def progress_bar(
    title: str, unit: str, shown: bool | None, total: int | None = None
) -> "tqdm[Any]":
    """Unless it is asked for, it appears only in a terminal and after a while."""
    hidden, delay = (None, _SECONDS_BEFORE_PROGRESS) if shown is None else (not shown, 0)
    return tqdm(total=total, desc=title, unit=f" {unit}", disable=hidden, delay=delay)


def say(text: str) -> None:
    tqdm.write(text, sys.stderr)


class Forecast:
    """Says once, as soon as its pace is known, that a job will take over a minute.

    Args:
        job, cheaper: What it is, and what to do in its place.
        total: Its amount of work, in the units of ``advance``.
        cube: Σ n³ over the matrices that it will also decompose.
    """

    def __init__(self, job: str, cheaper: str, total: float, cube: float = 0) -> None:
        self._job, self._cheaper, self._total, self._has_spoken = job, cheaper, total, False
        self._besides = cube * _seconds_a_cube() if cube > (4 * _TRIAL_SIZE) ** 3 else 0
        self._expect(self._besides)
        self.start()

    def start(self) -> None:
        self._done, self._start = 0.0, time.perf_counter()

    def advance(self, work: float) -> None:
        self._done += work
        if work and (spent := time.perf_counter() - self._start) > _SECONDS_BEFORE_PROGRESS:
            self._expect(spent * max(0, self._total / self._done - 1) + self._besides)

    def _expect(self, seconds: float) -> None:
        if seconds > _LONG and not self._has_spoken:
            self._has_spoken, minutes = True, seconds / 60
            length = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:,.0f} hours"
            say(f"{self._job} will take about {length} more. {self._cheaper}")


@functools.cache
def _seconds_a_cube() -> float:
    generator = torch.Generator().manual_seed(0)
    matrix = torch.rand(_TRIAL_SIZE, _TRIAL_SIZE, generator=generator, device="cpu").double()
    start = time.perf_counter()
    torch.linalg.eigh(matrix)
    return (time.perf_counter() - start) / _TRIAL_SIZE**3
