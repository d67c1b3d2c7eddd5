"""Times the update of 10⁸ weights on a GPU, beside ``add_`` and torch-sgld.

``add_`` reads and writes the same bytes as SGLD, so it is the floor. Contenders take turns, and
each figure is the median over rounds.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch_sgld
import triton
from torch import nn

import torch_bayes as tb

NUM_DATA, LR, DECAY = 50_000, 0.01, 1e-4
OURS: dict[str, Any] = {"num_data": NUM_DATA, "weight_decay": DECAY}
THEIRS: dict[str, Any] = {"lr": LR, "weight_decay": DECAY, "temperature": 1 / NUM_DATA}

Step = Callable[[], object]


def parameters(weights: int, tensors: int) -> list[nn.Parameter]:
    params = [nn.Parameter(torch.randn(weights // tensors, device="cuda")) for _ in range(tensors)]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def contenders(weights: int) -> dict[str, Step]:
    """The baseline comes first."""
    one, many = parameters(weights, 1), parameters(weights, 100)
    return {
        "add_": lambda: one[0].data.add_(one[0].grad, alpha=-LR),
        "tb.SGLD": tb.SGLD(one, LR, **OURS, fused=True).step,
        "torch-sgld": torch_sgld.SGLD(one, **THEIRS).step,
        "100 tensors: SGD, fused=True": torch.optim.SGD(many, LR, fused=True).step,
        "100 tensors: tb.SGLD": tb.SGLD(many, LR, **OURS, fused=True).step,
        "100 tensors: torch-sgld": torch_sgld.SGLD(many, **THEIRS).step,
        "momentum: SGD, fused=True": torch.optim.SGD(one, LR, 0.9, fused=True).step,
        "momentum: tb.SGHMC": tb.SGHMC(one, LR, **OURS, fused=True).step,
        "momentum: torch-sgld": torch_sgld.SGLD(one, momentum=0.1, **THEIRS).step,
    }


def microseconds(step: Step, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    step()  # Keeps the device busy while the first timed step is launched.
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=float, default=1e8)
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; Triton {triton.__version__}")

    steps = contenders(int(flags.weights))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(flags.rounds):
        for name, step in steps.items():
            times[name].append(microseconds(step, repeats=20))
    print(f"{f'{flags.weights:.0e} weights':<32}{'µs':>8}{'ratio':>8}")
    for name, each in times.items():
        median = statistics.median(each)
        print(f"{name:<32}{median:>8.0f}{median / statistics.median(times['add_']):>8.3f}")


if __name__ == "__main__":
    main()
