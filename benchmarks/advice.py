"""Does following tb.diagnose's advice help? And what do that advice and tb.suggest_lr cost?

Each run starts from a poor temperature, and takes the settings that are advised, twice at most.
The advice sees validation data, and the losses shown are on the test set.
"""

import argparse
import time
from pathlib import Path

import torch
from adamw_swap import LIKELIHOOD, labels, train
from swap_tasks import TASKS, Sets, Task

import torch_bayes as tb

STEPS, DRAWS = 1200, 20


def follow(task: Task, sets: Sets, temperature: float) -> None:
    settings = {"lr": task.lr, "weight_decay": task.weight_decay, "temperature": temperature}
    for _ in range(3):
        torch.manual_seed(0)
        model, count = task.build(), len(labels(sets.train))
        sampler = tb.AdamSGHMC(model.parameters(), num_data=count, warmup=STEPS // 2, **settings)
        with tb.Samples(model, LIKELIHOOD).collect(sampler, every=STEPS // 2 // DRAWS) as samples:
            train(model, sampler, sets.train, STEPS)
        scores = tb.score(samples.predict(sets.test[:40]), labels(sets.test[:40]))
        advice = tb.diagnose(samples, validation=sets.validation, sampler=sampler).advice
        kinds = [finding.kind for finding in advice.findings]
        print(f"  {settings}: loss {-scores['log_likelihood']:.4f}, advice {kinds}", flush=True)
        if not advice.changes:
            return
        settings |= advice.changes


def cost_of_suggesting(task: Task, sets: Sets) -> None:
    model, start = task.build(), time.process_time()
    train(model, torch.optim.AdamW(model.parameters(), task.lr), sets.train, 2 * len(sets.train))
    data, middle = tuple(map(torch.cat, zip(*sets.train, strict=True))), time.process_time()
    tb.suggest_lr(model, LIKELIHOOD, data, batch_size=64, momentum=0.9)
    print(f"  suggest_lr costs {2 * (time.process_time() - middle) / (middle - start):.1f} epochs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds MNIST and FashionMNIST")
    parser.add_argument("--only", nargs="+", default=["cnn", "vit"], choices=TASKS)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0])
    flags = parser.parse_args()
    for name in flags.only:
        print(name)
        sets = TASKS[name].sets(flags.data)
        for temperature in flags.temperatures:
            follow(TASKS[name], sets, temperature)
        cost_of_suggesting(TASKS[name], sets)


if __name__ == "__main__":
    main()
