"""tb.AdamSGHMC beside AdamW and its usual remedies, at equal steps and with AdamW's own settings.

AdamW, IVON and each of the ensemble's three members have a cosine schedule. Weight averaging and
the sampler share a warm-up at a constant lr, and then keep the same number of points from the
rest. Temperature scaling and IVON's lr use validation data; the others use none.
"""

import argparse
import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from ivon import IVON
from scipy.optimize import minimize_scalar
from swap_tasks import TASKS, Batches, Sets, Task
from torch import Tensor, nn
from torch.optim import Optimizer, swa_utils

import torch_bayes as tb

LIKELIHOOD, MEMBERS, BATCHES_FOR_STATISTICS = tb.Categorical(), 3, 20


def logits_of(model: nn.Module, x: object) -> Tensor:
    return model(**x) if isinstance(x, dict) else model(x)


def labels(data: Batches) -> Tensor:
    return torch.cat([y for _, y in data])


@torch.no_grad()
def outputs(model: nn.Module, data: Batches) -> Tensor:
    return torch.cat([logits_of(model.eval(), x) for x, _ in data])


def shuffled(data: Batches) -> Iterator[tuple[object, Tensor]]:
    """Images get new batches in each epoch. Sentences stay with those of their length."""
    while isinstance(data[0][0], dict):
        yield from (data[index] for index in torch.randperm(len(data)))
    x, y = map(torch.cat, zip(*data, strict=True))
    while True:
        for rows in torch.randperm(len(x)).split(len(data[0][1]))[:-1]:
            yield x[rows], y[rows]


def train(
    model: nn.Module,
    optimizer: Optimizer,
    data: Batches,
    steps: int,
    after: Callable[[int], object] = lambda step: None,
) -> None:
    def backward(x: object, y: Tensor) -> None:
        optimizer.zero_grad()
        LIKELIHOOD.loss(logits_of(model.train(), x), y).backward()

    for step, batch in enumerate(itertools.islice(shuffled(data), steps), 1):
        if isinstance(optimizer, IVON):
            with optimizer.sampled_params(train=True):
                backward(*batch)
        else:
            backward(*batch)
        optimizer.step()
        after(step)


def annealed(model: nn.Module, optimizer: Optimizer, data: Batches, steps: int) -> nn.Module:
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    train(model, optimizer, data, steps, lambda _: schedule.step())
    return model


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


class Contest:
    """Each method gives its predictions for ``scored``, by name."""

    def __init__(self, task: Task, sets: Sets, scored: Batches) -> None:
        self.task, self.sets, self.scored = task, sets, scored
        self.num_data = len(labels(sets.train))
        self.ivon_rates = [task.ivon[1] * factor for factor in (0.3, 1, 3)]

    def optimizer(self, model: nn.Module) -> Optimizer:
        settings = {"weight_decay": self.task.weight_decay, "fused": True}
        return torch.optim.AdamW(trainable(model), self.task.lr, **settings)

    def adamw(self) -> dict[str, tb.Prediction]:
        model = self.task.build()
        annealed(model, self.optimizer(model), self.sets.train, self.task.steps)
        held_out = outputs(model, self.sets.validation), labels(self.sets.validation)
        best = minimize_scalar(
            lambda c: LIKELIHOOD.loss(c * held_out[0], held_out[1]).item(), None, (0, 5)
        )
        logits = outputs(model, self.scored)
        each = {"AdamW": logits, "temperature scaling": best.x * logits}
        return {name: LIKELIHOOD.predictive(own) for name, own in each.items()}

    def ensemble(self) -> dict[str, tb.Prediction]:
        each, steps = [], self.task.steps // MEMBERS
        for model in (self.task.build() for _ in range(MEMBERS)):
            annealed(model, self.optimizer(model), self.sets.train, steps)
            each.append(LIKELIHOOD.predictive(outputs(model, self.scored)))
        return {"ensemble": tb.Prediction.average(each)}

    def ivon(self) -> dict[str, tb.Prediction]:
        """The first seed chooses lr."""

        def trial(lr: float) -> tuple[float, float, nn.Module, IVON]:
            model, ess = self.task.build(), self.task.ivon[0] * self.num_data
            optimizer = IVON(trainable(model), lr, ess, hess_init=0.1)
            annealed(model, optimizer, self.sets.train, self.task.steps)
            held_out = outputs(model, self.sets.validation), labels(self.sets.validation)
            return LIKELIHOOD.loss(*held_out).nan_to_num(1e9).item(), lr, model, optimizer

        _, lr, model, optimizer = min(map(trial, self.ivon_rates))
        self.ivon_rates, each = [lr], []
        for _ in range(self.task.draws):
            with optimizer.sampled_params():
                each.append(LIKELIHOOD.predictive(outputs(model, self.scored)))
        return {f"IVON, lr {lr:.2g}": tb.Prediction.average(each)}

    def averages(
        self, temperatures: list[float], share: float, with_weights: bool
    ) -> dict[str, tb.Prediction]:
        start, data, warmup = self.task.build(), self.sets.train, round(share * self.task.steps)
        train(start, warm := self.optimizer(start), data, warmup)
        found, every = {}, (rest := self.task.steps - warmup) // self.task.draws
        for temperature in temperatures:
            model, optimizer = copy.deepcopy((start, warm))
            settings = {"num_data": self.num_data, "temperature": temperature}
            sampler = tb.AdamSGHMC.from_adam(optimizer, **settings)
            with tb.Samples(model, LIKELIHOOD).collect(sampler, every=every) as samples:
                train(model, sampler, data, rest)
            found[f"AdamSGHMC, T = {temperature:g}"] = samples.predict(self.scored)
            if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
                renewed = samples.with_batch_norm_from(data[:BATCHES_FOR_STATISTICS])
                found[f"with statistics, T = {temperature:g}"] = renewed.predict(self.scored)
        if with_weights:
            mean = swa_utils.AveragedModel(start)
            train(start, warm, data, rest, lambda n: n % every or mean.update_parameters(start))
            with torch.no_grad():
                swa_utils.update_bn(data, mean)
            found["weight averaging"] = LIKELIHOOD.predictive(outputs(mean, self.scored))
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds MNIST, FashionMNIST, cifar10-jpeg and sst2")
    parser.add_argument("--only", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3, help="for the ensemble and IVON")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.01])
    parser.add_argument("--warmup", type=float, default=0.5, help="as a share of the steps")
    parser.add_argument("--averages", action="store_true", help="run only the two that average")
    text = "run the sampler alone, and score it on the validation data"
    parser.add_argument("--choosing", action="store_true", help=text)
    flags = parser.parse_args()
    for name in flags.only:
        sets, scores = TASKS[name].sets(flags.data), {}
        contest = Contest(TASKS[name], sets, sets.validation if flags.choosing else sets.test)
        settings = flags.temperatures, flags.warmup, not flags.choosing
        methods = [functools.partial(contest.averages, *settings)]
        if not (flags.choosing or flags.averages):
            methods += [contest.adamw, contest.ensemble, contest.ivon]
        for seed, method in itertools.product(range(flags.seeds), methods):
            if seed >= flags.peer_seeds and method in methods[2:]:
                continue
            torch.manual_seed(seed)
            for label, prediction in method().items():
                own = tb.score(prediction, labels(contest.scored))
                scores.setdefault(label, []).append((100 * own["error"], -own["log_likelihood"]))
        print(f"{name}: mean error % and loss on {len(labels(contest.scored)):,}, and each loss")
        for label, own in scores.items():
            errors, losses = zip(*own, strict=True)
            means = f"{statistics.mean(errors):7.2f}{statistics.mean(losses):9.4f}  "
            print(f"  {label:<28}{means}", *(f"{loss:.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
