"""Times a whole step of resnet18 and of DistilBERT beside SGD, and measures the update's memory.

The optimizers take turns on one model, in a shuffled order. The forward and backward passes are the
same work for all of them, and vary by more than the updates differ. So each update is timed where
it falls in a real step, and a ratio is (passes + update) / (passes + SGD's update), of medians.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from torch import Tensor, nn

import torch_bayes as tb

LR, DECAY = 1e-5, 1e-4
OURS: dict[str, Any] = {"num_data": 50_000, "weight_decay": DECAY}
BASELINES = {"tb.SGLD": "SGD", "tb.SGHMC": "SGD with momentum", "tb.AdamSGHMC": "AdamW"}
BASELINES |= {"with prior_mean": "AdamW"}

Task = tuple[nn.Module, Callable[[], Tensor]]


def resnet18(batch: int) -> Task:
    model = torchvision.models.resnet18()
    x, y = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def distilbert(batch: int) -> Task:
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    x, y = torch.randint(30_000, (batch, 64)), torch.randint(2, (batch,))
    return model, lambda: model(x, labels=y).loss


def contenders(model: nn.Module) -> dict[str, torch.optim.Optimizer]:
    params = list(model.parameters())
    return {
        "SGD": torch.optim.SGD(params, LR, weight_decay=DECAY),
        "tb.SGLD": tb.SGLD(params, LR, **OURS),
        "SGD with momentum": torch.optim.SGD(params, LR, 0.9, weight_decay=DECAY),
        "tb.SGHMC": tb.SGHMC(params, LR, 0.9, **OURS),
        "AdamW": torch.optim.AdamW(params, LR, weight_decay=DECAY, fused=True),
        "tb.AdamSGHMC": tb.AdamSGHMC(params, LR, warmup=1, **OURS),
        "with prior_mean": tb.AdamSGHMC(params, LR, warmup=1, prior_mean="initial", **OURS),
    }


def bytes_a_weight(optimizer: torch.optim.Optimizer, model: nn.Module) -> tuple[float, float]:
    """That the state keeps, and that one more step allocates."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    optimizer.step()
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True) as log:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in log.events() or ())
    values = (value for state in optimizer.state.values() for value in state.values())
    kept = sum(value.nbytes for value in values if isinstance(value, Tensor))
    count = sum(param.numel() for param in model.parameters())
    return kept / count, allocated / count


def compare(model: nn.Module, loss: Callable[[], Tensor], rounds: int) -> None:
    optimizers, passes = contenders(model), []
    updates, wholes = defaultdict(list), defaultdict(list)
    loss().backward()
    memory = {name: bytes_a_weight(optimizer, model) for name, optimizer in optimizers.items()}
    for number in range(rounds):
        for name in random.Random(number).sample(list(optimizers), len(optimizers)):
            start = time.perf_counter()
            model.zero_grad()
            loss().backward()
            middle = time.perf_counter()
            optimizers[name].step()
            passes.append(middle - start)
            updates[name].append(time.perf_counter() - middle)
            wholes[name].append(passes[-1] + updates[name][-1])

    shared = statistics.median(passes)
    print(f"The passes take {1000 * shared:.0f} ms. Memory is in bytes a weight.")
    print(f"{'':28}{'update, ms':>11}{'ratio':>8}{'raw ratio':>11}{'state':>7}{'allocated':>11}")
    for name in optimizers:
        baseline = BASELINES.get(name, name)
        own, base = (statistics.median(updates[each]) for each in (name, baseline))
        raw = statistics.median(a / b for a, b in zip(wholes[name], wholes[baseline], strict=True))
        times = f"{1000 * own:11.1f}{(shared + own) / (shared + base):8.3f}{raw:11.3f}"
        print(f"{name:28}{times}{memory[name][0]:7.1f}{memory[name][1]:11.1f}")
    for name, optimizer in contenders(model.bfloat16()).items():
        if name in BASELINES:
            kept, allocated = bytes_a_weight(optimizer, model)
            print(f"{name + ' in bfloat16':58}{kept:7.1f}{allocated:11.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--batch", type=int, default=8)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    for task in (resnet18, distilbert):
        torch.manual_seed(0)
        print(f"\n{task.__name__}, batch {flags.batch}, {flags.threads} threads")
        compare(*task(flags.batch), flags.rounds)


if __name__ == "__main__":
    main()
