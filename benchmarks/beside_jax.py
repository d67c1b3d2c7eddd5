"""What the benchmarks of ``tb.sample`` share. Import it before JAX, which reads its settings."""

import argparse
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Cold caches, so that the first case pays for compiling in full. JAX must leave torch some memory.
CACHE = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = CACHE.name
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = str(os.cpu_count())

import jax  # noqa: E402
import torch  # noqa: E402

import torch_bayes as tb  # noqa: E402

LAPS = 7


class Timing(NamedTuple):
    """A step's time in the median lap, and what came before the laps, less any steps."""

    microseconds: float
    seconds_to_set_up: float
    megabytes: float = 0.0


def parse(description: str, cases: dict[str, list[str]]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help="such as 400x64: width x chains")
    parser.add_argument("--device", choices=cases, default="cpu")
    parser.add_argument("--precision", choices=("tensorfloat32", "float32"), help="of products")
    flags = parser.parse_args()
    flags.cases = [tuple(map(int, case.split("x"))) for case in flags.cases or cases[flags.device]]
    precision = flags.precision or ("float32" if flags.device == "cpu" else "tensorfloat32")
    torch.set_float32_matmul_precision("highest" if precision == "float32" else "high")
    jax.config.update("jax_default_matmul_precision", precision)
    jax.config.update("jax_default_device", jax.devices(flags.device)[0])
    name = f"{os.cpu_count()} cores" if flags.device == "cpu" else torch.cuda.get_device_name()
    print(f"{name}; torch {torch.__version__}; JAX {jax.__version__}; {precision} products")
    return flags


def _timing(start: float, marks: list[float], lap: int, early_laps: int) -> Timing:
    laps = sorted(later - earlier for earlier, later in itertools.pairwise(marks))
    median = laps[len(laps) // 2]
    return Timing(1e6 * median / lap, max(0, marks[0] - start - early_laps * median))


def _megabytes(device: str, peak: bool) -> float:
    if device == "cuda":
        return (torch.cuda.max_memory_reserved() if peak else torch.cuda.memory_reserved()) / 1e6
    name = "VmHWM" if peak else "VmRSS"
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def time_ours(lap: int, device: str, model: torch.nn.Module, *rest: Any, **options: Any) -> Timing:
    """``tb.sample``, in laps of ``lap`` steps after two that set it up."""
    marks: dict[int, float] = {}

    def mark_laps(step: int) -> float:
        """A constant schedule, which serves as a clock inside the loop."""
        if step > lap and step % lap == 0 and step not in marks:
            if device == "cuda":
                torch.cuda.synchronize()
            marks[step] = time.perf_counter()
        return 1.0

    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, start, steps = _megabytes(device, False), time.perf_counter(), (2 + LAPS) * lap
    tb.sample(
        model.to(device),
        *rest,
        scheduler=lambda sampler: torch.optim.lr_scheduler.LambdaLR(sampler, mark_laps),
        steps=steps,
        every=steps,
        progress=False,
        **options,
    )
    timing = _timing(start, list(marks.values()), lap, 2)
    return timing._replace(megabytes=_megabytes(device, True) - before)


def time_jax(lap: int, run_lap: Callable[[Any, int], Any], state: Any) -> Timing:
    start, marks = time.perf_counter(), []
    for index in range(1 + LAPS):
        state = jax.block_until_ready(run_lap(state, index))
        marks.append(time.perf_counter())
    return _timing(start, marks, lap, 1)
