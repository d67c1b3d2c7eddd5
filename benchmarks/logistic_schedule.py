"""Chooses the logistic recipe's schedule, on a fifth of the training rows after one pass.

python benchmarks/logistic_schedule.py DATA
"""

import argparse
import itertools
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from torch_bayes.recipes.papers import logistic, logistic_data

RATES, OFFSETS, SEEDS = (0.2, 0.4, 0.8, 1.6), (15, 150, 1500, 15_000), range(5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a9a, or a LIBSVM file")
    torch.manual_seed(0)
    (x, y), _ = logistic_data.read(parser.parse_args().data)
    held, used = torch.randperm(len(x)).tensor_split([len(x) // 5])
    train, validation = (x[used], y[used]), (x[held], y[held])
    for lr, offset in itertools.product(RATES, OFFSETS):
        runs = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            model = nn.Linear(x.shape[1], 1)
            runs.append(logistic.sample(model, train, validation, 1, lr, offset)[-1])
        means = {key: fmean(run[key] for run in runs) for key in ("log_likelihood", "accuracy")}
        print(f"lr {lr} offset {offset}", *(f"{k} {v:.4f}" for k, v in means.items()), flush=True)


if __name__ == "__main__":
    main()
