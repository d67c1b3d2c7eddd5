"""Two tasks in turn: MNIST, and then MNIST with shuffled pixels, without the first's data."""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
import trained_networks as networks
from torch import Tensor, nn

import torch_bayes as tb

LIKELIHOOD = tb.Categorical()


def train(model: nn.Module, data: networks.Batches, penalty: Callable[[], Tensor | int]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for x, y in data * 10:
        optimizer.zero_grad()
        (LIKELIHOOD.loss(model(x), y) + penalty()).backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds MNIST and FashionMNIST")
    sets = networks.digits(parser.parse_args().data)
    torch.manual_seed(0)
    order, start = torch.randperm(784), networks.mlp()
    second, second_test = (
        [(x.flatten(1)[:, order], y) for x, y in own] for own in (sets.train, sets.test)
    )

    def report(name: str, predict: Callable[[Tensor], tb.Prediction]) -> None:
        tests = (map(torch.cat, zip(*own, strict=True)) for own in (sets.test, second_test))
        scores = (tb.score(predict(x), y) for x, y in tests)
        cells = (f"{own['error']:8.1%} {own['log_likelihood']:7.3f}" for own in scores)
        print(f"{name:<24}{''.join(cells)}", flush=True)

    train(start, sets.train, lambda: 0)
    print(f"{'':<24}{'first task':>16}{'second task':>16}")
    report("before the second task", lambda x: tb.predict(start, x, LIKELIHOOD))
    train(model := copy.deepcopy(start), second, lambda: 0)
    report("no penalty", lambda x: tb.predict(model, x, LIKELIHOOD))

    model.load_state_dict(start.state_dict())
    laplace = tb.fit_laplace(model, LIKELIHOOD, sets.train, subset="all", mc_samples=1)
    train(model, second, lambda: laplace.penalty(100 * len(second)))
    report("penalty and update", laplace.update(second).predict)


if __name__ == "__main__":
    main()
