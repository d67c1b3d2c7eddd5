"""Wraps a trained MNIST network: log-likelihood, calibration and detection of Fashion-MNIST.

Each method is scored with the prior that the evidence chooses, and with that prior strengthened by
the factor that does best on a twelfth of the training images, which are held out for it.

Daxberger, Kristiadi, Immer, Eschenhagen, Bauer and Hennig (2021), "Laplace redux".
"""

import argparse
import time
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm, trange

import torch_bayes as tb

from ..common.digits import Digits
from ..common.errors import UsageError
from ..common.flags import add_device, add_methods, add_out_and_seed, checked_device, number
from ..common.output import OutputFolder, user_path
from ..common.plots import BLUE, GREEN, GREY, ORANGE, new_figure, png
from ..common.scores import class_scores
from .data import read_with_fashion
from .network import LIKELIHOOD, plain_network

METHODS = {
    "kron": ("kron", "all"),
    "diag": ("diag", "all"),
    "last_layer_full": ("full", "last_layer"),
    "last_layer_kron": ("kron", "last_layer"),
    "last_layer_diag": ("diag", "last_layer"),
}
PLOTS = ("reliability.png", "entropy.png")
_BATCH, _WEIGHT_DECAY = 100, 1e-5
_FACTORS = (1, 3, 10, 30, 100, 1000)
_LEAST_IN_A_BIN = 5

Predictions = dict[str, list[tb.Prediction]]
"""By method: on the digits, and then on the clothes if there are any."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_out_and_seed(parser, "laplace")
    add = parser.add_argument
    add(
        "--data",
        metavar="DIR",
        type=user_path,
        help="holds MNIST, and FashionMNIST/raw for detection",
    )
    add("--download", action="store_true", help="fetch both to --data (default: data) if missing")
    add("--epochs", type=number(int, 1), default=20, help="of training (default: 20)")
    add_methods(parser, METHODS, "all")
    add("--link", choices=("probit", "monte_carlo"), default="probit", help="(default: probit)")
    add_device(parser)
    add("--validate", action="store_true", help="score on the last sixth of the training images")


def run(flags: dict[str, Any]) -> None:
    device, out = checked_device(flags["device"]), OutputFolder(flags["out"], PLOTS)
    train, test, fashion = load_data(flags)
    out.prepare(resuming=False)
    train, test = (
        Digits(images.to(device) / 255, labels.to(device)) for images, labels in (train, test)
    )
    inputs = [test.images] if fashion is None else [test.images, fashion.to(device) / 255]
    if not (count := len(train.labels) // 12):
        raise UsageError("This recipe needs twelve training images or more.")
    train, held_out = train.rows(slice(-count)), train.rows(slice(-count, None))
    torch.manual_seed(flags["seed"])
    model = trained_network(train, flags["epochs"])

    predictions = {"network": [tb.predict(model, x, LIKELIHOOD) for x in inputs]}
    rescaled: Predictions = {}
    results: dict[str, Any] = {"network": scores(predictions["network"], test.labels)}
    print(f"\n{'':18}{'error':>7}{'log-likelihood':>16}{'calibration':>13}{'AUROC':>7}{'by MI':>7}")
    print(_row("network", results["network"]), flush=True)
    for name in flags["methods"]:
        structure, subset = METHODS[name]
        start = time.perf_counter()
        laplace = tb.Laplace(model, LIKELIHOOD, structure=structure, subset=subset).fit(train)
        tuning = laplace.optimize_hyperparameters(groups="layer", tolerance=1e-3)
        seconds = time.perf_counter() - start
        predictions[name] = [laplace.predict(x, link=flags["link"]) for x in inputs]
        results[name] = scores(predictions[name], test.labels) | {
            "log_evidence": tuning.log_evidence,
            "effective_parameters": sum(tuning.effective_parameters.values()),
            "prior_precision": tuning.prior_precision,
            "fit_seconds": seconds,
        }
        factor = strengthen_prior(laplace, held_out, flags["link"])
        rescaled[name] = [laplace.predict(x, link=flags["link"]) for x in inputs]
        results[name]["rescaled"] = scores(rescaled[name], test.labels) | {"factor": factor}
        print(_row(name, results[name]))
        print(_row(f"  α × {factor}", results[name]["rescaled"]), flush=True)

    figures = _reliability(predictions, rescaled, test.labels), _entropies(predictions | rescaled)
    for name, figure in zip(PLOTS, figures, strict=True):
        out.write(name, png(figure))
    sizes = {"num_train": len(train.labels), "num_test": len(test.labels)}
    out.finish(sizes | results, flags)


def load_data(flags: dict[str, Any]) -> tuple[Digits, Digits, Tensor | None]:
    train, test, fashion = read_with_fashion(flags)
    if fashion is None:
        print("Without Fashion-MNIST, detection is not scored.")
    return train, test, fashion


def trained_network(train: Digits, epochs: int) -> nn.Module:
    """784-400-400-10, trained as most people would, and so somewhat too sure of itself."""
    model = plain_network().to(train.images.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in trange(epochs, desc="training", disable=None):
        for images, labels in map(train.rows, torch.randperm(len(train.labels)).split(_BATCH)):
            optimizer.zero_grad()
            LIKELIHOOD.loss(model(images), labels).backward()
            optimizer.step()
        schedule.step()
    if not all(param.isfinite().all() for param in model.parameters()):
        raise UsageError("Training diverged. Try another --seed.")
    return model


def strengthen_prior(laplace: tb.Laplace, held_out: Digits, link: str) -> int:
    """Multiply every α by the factor with the best held-out log-likelihood, and return that."""
    tuned = laplace.prior_precision

    def log_likelihood(factor: int) -> float:
        laplace.prior_precision = {name: factor * alpha for name, alpha in tuned.items()}
        return (
            laplace.predict(held_out.images, link=link, draws=32)
            .log_prob(held_out.labels)
            .mean()
            .item()
        )

    best = max(tqdm(_FACTORS, "rescaling α", disable=None, leave=False), key=log_likelihood)
    laplace.prior_precision = {name: best * alpha for name, alpha in tuned.items()}
    return best


def scores(predictions: list[tb.Prediction], labels: Tensor) -> dict[str, float | None]:
    """On the digits; and how well each kind of uncertainty tells the clothes from them."""

    def auroc(name: str) -> float | None:
        if len(predictions) == 1 or not hasattr(predictions[0], name):
            return None
        return tb.auroc(*(getattr(prediction, name) for prediction in predictions))

    return {
        **class_scores(predictions[0], labels),
        "auroc_entropy": auroc("entropy"),
        "auroc_mutual_information": auroc("mutual_information"),
    }


def _row(name: str, result: dict[str, Any]) -> str:
    areas = (result[f"auroc_{kind}"] for kind in ("entropy", "mutual_information"))
    return (
        f"{name:18}{result['error_percent']:6.2f}%{result['log_likelihood']:16.4f}"
        f"{result['calibration_error_percent']:12.2f}%"
        + "".join("-".rjust(7) if area is None else f"{area:7.3f}" for area in areas)
    )


def _panels(count: int, title: str) -> tuple[Any, Any]:
    columns, rows = min(count, 3), -(-count // 3)
    figure = new_figure(4 * columns, 3.4 * rows + 0.3)
    figure.suptitle(title, fontsize=10)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for unused in panels[count:]:
        unused.remove()
    return figure, panels[:count]


def _reliability(predictions: Predictions, rescaled: Predictions, labels: Tensor) -> Any:
    figure, panels = _panels(
        len(predictions), "Above the diagonal is too unsure, and below too sure"
    )
    for axes, name in zip(panels, predictions, strict=True):
        axes.plot([0, 1], [0, 1], "k--", linewidth=0.8)
        series = [("the evidence's α", predictions, BLUE), ("α rescaled", rescaled, GREEN)]
        for label, source, colour in (
            series if name in rescaled else [("as trained", predictions, GREY)]
        ):
            bins = tb.calibration(source[name][0], labels)
            confidence, accuracy, _ = (each[bins.size >= _LEAST_IN_A_BIN] for each in bins)
            label = f"{label}: {bins.error:.1%} off"
            axes.plot(
                confidence, accuracy, "o-", color=colour, markersize=4, linewidth=0.6, label=label
            )
        axes.set(title=name, xlabel="confidence", ylabel="accuracy")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    return figure


def _entropies(predictions: Predictions) -> Any:
    figure, panels = _panels(
        len(predictions), "Uncertainty on digits and on clothes, with α rescaled"
    )
    edges = torch.linspace(0, 2.31, 34).tolist()
    for axes, (name, own) in zip(panels, predictions.items(), strict=True):
        for prediction, label, colour in zip(
            own, ("MNIST", "Fashion-MNIST"), (BLUE, ORANGE), strict=False
        ):
            axes.hist(prediction.entropy.cpu().numpy(), edges, color=colour, alpha=0.6, label=label)
        axes.set(title=name, xlabel="entropy (nats)", ylabel="images", yscale="log")
    panels[0].legend()
    return figure
