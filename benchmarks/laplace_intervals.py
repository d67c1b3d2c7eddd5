"""The coverage of tb.fit_laplace's 95% intervals on five UCI sets, over their standard splits.

One hidden layer of 50 is trained with AdamW on nine tenths of a split's training rows. The other
tenth is the validation set, from which the plain network gets its noise.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import torch_bayes as tb

SETS = ("bostonHousing", "concrete", "energy", "power-plant", "yacht")
METHODS = ("network", "evidence", "fit_laplace", "validated")


def trained(x: Tensor, y: Tensor, steps: int) -> nn.Module:
    model = nn.Sequential(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for rows in torch.randint(len(x), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return model


def one_split(table: Tensor, test_rows: Tensor, steps: int) -> list[list[float]]:
    """Each method's coverage, and log-likelihood in the target's units."""
    others = table[~torch.isin(torch.arange(len(table)), test_rows)]
    others, mean, std = others[torch.randperm(len(others))], others.mean(0), others.std(0)
    parts = others[len(others) // 10 :], others[: len(others) // 10], table[test_rows]
    train, validation, test = (((own - mean) / std).tensor_split([-1], 1) for own in parts)
    model, likelihood = trained(*train, steps), tb.Gaussian(1.0)
    noise = (model(validation[0]) - validation[1]).square().mean().sqrt().item()
    plain = tb.Laplace(model, likelihood, structure="full").fit(train)
    plain.optimize_hyperparameters(groups="layer", tolerance=1e-3)
    predictions = [tb.predict(model, test[0], tb.Gaussian(noise)), plain.predict(test[0])]
    for own in (None, validation):
        laplace = tb.fit_laplace(model, likelihood, train, validation=own, verbose=False)
        predictions.append(laplace.predict(test[0]))
    scores = (tb.score(prediction, test[1]) for prediction in predictions)
    return [[own["coverage"], own["log_likelihood"] - std[-1].log().item()] for own in scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uci", type=Path, help="has data.csv and test_indices.csv for each set")
    parser.add_argument("--steps", type=int, default=2000)
    flags = parser.parse_args()
    torch.manual_seed(0)
    print(f"{'':<14}" + "".join(f"{method:>17}" for method in METHODS))
    for name in SETS:
        table = np.loadtxt(flags.uci / name / "data.csv", "float32", delimiter=",", skiprows=1)
        splits = np.loadtxt(flags.uci / name / "test_indices.csv", int, delimiter=",")
        each = [one_split(torch.tensor(table), torch.tensor(rows), flags.steps) for rows in splits]
        cells = (f"{share:9.1%} {score:7.2f}" for share, score in np.mean(each, 0))
        print(f"{name:<14}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
