"""Classifiers as people train them, with AdamW, for the benchmarks that wrap one.

Each has four sets of examples that do not overlap: for training; for validation, which a method may
use; for choosing the library's defaults; and for the test. Run this file to train them in advance.
"""

import argparse
import functools
import io
import itertools
import re
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from torch_bayes.recipes.mnist.data import read_fashion, read_folder

Batches = list[Any]
_BERT = "distilbert/distilbert-base-uncased"


class Sets(NamedTuple):
    train: Batches
    validation: Batches
    choosing: Batches
    test: Batches
    unfamiliar_for_choosing: Batches
    unfamiliar: Batches


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    sets: Callable[[Path], Sets]
    epochs: int
    lr: float
    #: Whether it was left unseen until the defaults were fixed.
    aside: bool = False


def mlp() -> nn.Module:
    hidden = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))


def cnn(channels: int = 1, side: int = 28) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*stage(channels, 16), *stage(16, 32), *head)


class Transformer(nn.Module):
    def __init__(self, channels: int = 1, side: int = 28, width: int = 48) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, width, side // 4, stride=side // 4)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.positions).mean(1))


def resnet18() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def distilbert() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(_BERT, num_labels=2)


def _batches(x: Tensor, y: Tensor | None = None, size: int = 100) -> Batches:
    return list(x.split(size) if y is None else zip(x.split(size), y.split(size), strict=True))


def _clothes(data: Path) -> Tensor:
    return read_fashion(data).view(-1, 1, 28, 28) / 255


@functools.cache
def digits(data: Path) -> Sets:
    (x, y), (test_x, test_y) = read_folder(data)
    x, test_x = (each.view(-1, 1, 28, 28) / 255 for each in (x, test_x))
    parts = (slice(20_000), slice(20_000, 22_000), slice(22_000, 32_000))
    own = (_batches(x[part], y[part]) for part in parts)
    return Sets(*own, _batches(test_x, test_y), *map(_batches, _clothes(data).chunk(2)))


@functools.cache
def photographs(data: Path) -> Sets:
    found: dict[str, list[tuple[str, np.ndarray]]] = {"train": [], "test": []}
    with tarfile.open(data / "cifar10-jpeg" / "images.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            part, label = Path(member.name).parts[-3:-1]
            image = Image.open(io.BytesIO(archive.extractfile(member).read()))
            found[part].append((label, np.array(image.convert("RGB"))))

    def tensors(part: str) -> tuple[Tensor, Tensor]:
        labels, images = zip(*found[part], strict=True)
        x = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 64 - 2
        return x, torch.from_numpy(np.unique(labels, return_inverse=True)[1])

    (x, y), generator = tensors("train"), torch.Generator().manual_seed(0)
    parts = torch.randperm(len(x), generator=generator).split([11_000, 2_000, 2_000])
    clothes = nn.functional.pad(_clothes(data)[:4000], [2] * 4).repeat(1, 3, 1, 1) * 4 - 2
    own = (_batches(x[part], y[part]) for part in parts)
    return Sets(*own, _batches(*tensors("test")), *map(_batches, clothes.chunk(2)))


@functools.cache
def reviews(data: Path) -> Sets:
    """The unfamiliar sentences are from Python's own manual."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_BERT)

    def batches(table: pd.DataFrame) -> Batches:
        lengths = [len(ids) for ids in tokenizer(list(table.text))["input_ids"]]
        table, made = table.iloc[np.argsort(lengths, kind="stable")], []
        for start in range(0, len(table), 32):
            rows = table.iloc[start : start + 32]
            labels = {"labels": torch.tensor(rows.label.tolist())} if "label" in rows else {}
            made.append({**tokenizer(list(rows.text), padding=True, return_tensors="pt"), **labels})
        return made

    train, dev, test = (
        pd.read_csv(data / "sst2" / f"{n}.csv.gz") for n in ("train", "dev", "test")
    )
    train = train.sample(frac=1, random_state=0)
    prose = re.findall(r"[A-Z][a-z ,]{50,200}\.", " ".join(" ".join(topics.values()).split()))
    manual = pd.DataFrame({"text": sorted(set(prose))})
    return Sets(*map(batches, (train[:3000], dev, train[6000:], test, manual[::2], manual[1::2])))


TASKS = {
    "mlp-underfit": Task(mlp, digits, 3, 1e-3),
    "mlp-overfit": Task(mlp, digits, 30, 1e-3),
    "cnn-underfit": Task(cnn, digits, 1, 1e-3),
    "cnn-overfit": Task(cnn, digits, 20, 1e-3),
    "transformer-underfit": Task(Transformer, digits, 3, 1e-3),
    "transformer-overfit": Task(Transformer, digits, 30, 1e-3),
    "cnn-cifar": Task(functools.partial(cnn, 3, 32), photographs, 20, 1e-3),
    "cnn-cifar-underfit": Task(functools.partial(cnn, 3, 32), photographs, 2, 1e-3, aside=True),
    "transformer-cifar": Task(
        functools.partial(Transformer, 3, 32), photographs, 30, 2e-3, aside=True
    ),
    "resnet18": Task(resnet18, photographs, 3, 1e-3, aside=True),
    "distilbert": Task(distilbert, reviews, 2, 3e-5),
}


def labels_of(batch: Any) -> Tensor:
    return batch["labels"] if isinstance(batch, dict) else batch[1]


def logits_of(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, dict):
        return model(**{name: batch[name] for name in batch if name != "labels"}).logits
    return model(batch if isinstance(batch, Tensor) else batch[0])


def steps(model: nn.Module, task: Task, train: Batches) -> Iterator[None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), task.lr, fused=True)
    for _ in range(task.epochs):
        for index in torch.randperm(len(train)):
            optimizer.zero_grad()
            batch = train[index]
            nn.functional.cross_entropy(logits_of(model, batch), labels_of(batch)).backward()
            optimizer.step()
            yield


def trained(name: str, data: Path, cache: Path) -> nn.Module:
    torch.manual_seed(0)
    task, path = TASKS[name], cache / f"{name}.pt"
    model = task.build()
    if path.exists():
        model.load_state_dict(torch.load(path))
    else:
        list(steps(model, task, task.sets(data).train))
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    return model.eval()


def epoch_seconds(name: str, data: Path) -> float:
    """From an epoch's steps, or from as many as fit in twenty seconds."""
    task = TASKS[name]
    train = task.sets(data).train
    running = steps(task.build(), task._replace(epochs=2), train)
    next(running)
    start, taken = time.perf_counter(), 0
    for _ in itertools.islice(running, len(train)):
        taken += 1
        if time.perf_counter() - start > 20:
            break
    return (time.perf_counter() - start) * len(train) / taken


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("data", type=Path, help="holds MNIST, FashionMNIST, cifar10-jpeg and sst2")
    made.add_argument("--only", nargs="+", default=list(TASKS), metavar="NETWORK")
    made.add_argument("--cache", type=Path, default=Path("runs/networks"), help="for the weights")
    return made


if __name__ == "__main__":
    flags = parser(__doc__).parse_args()
    for name in flags.only:
        trained(name, flags.data, flags.cache)
        print(name, flush=True)
