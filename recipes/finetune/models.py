"""Loads a pretrained network with a new head, and turns examples into its batches."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.errors import UsageError
from .data import Examples, open_image


class Network(NamedTuple):
    model: nn.Module
    #: Gives keyword arguments for the model, and the "labels".
    encode: Callable[[Examples], dict[str, Any]]


def for_images(name: str, classes: int, side: int | None) -> Network:
    with _loading(name, "a timm model"):
        import timm
        from timm.data.config import resolve_model_data_config
        from torchvision.transforms import functional

        source = "local-dir" if Path(name).is_dir() else "hf-hub"
        model = timm.create_model(f"{source}:{name}", pretrained=True, num_classes=classes)
    config = resolve_model_data_config(model)
    side = side or config["input_size"][-1]

    def encode(examples: Examples) -> dict[str, Any]:
        images = (functional.resize(open_image(item), side) for item in examples.items)
        x = torch.stack([functional.to_tensor(functional.center_crop(i, side)) for i in images])
        x = functional.normalize(x, config["mean"], config["std"])
        return {"x": x, "labels": examples.labels}

    return Network(model, encode)


def for_texts(name: str, classes: int, max_length: int) -> Network:
    with _loading(name, "a text encoder with its tokenizer"):
        from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

        logging.set_verbosity_error()  # It would report, at length, that the head is new.
        logging.disable_progress_bar()
        tokenizer = AutoTokenizer.from_pretrained(name)
        if tokenizer.pad_token is None or len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("its tokenizer has no vocabulary, or no token to pad with")
        model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=classes, ignore_mismatched_sizes=True, dtype=torch.float32
        )
    max_length = min(max_length, tokenizer.model_max_length)

    def encode(examples: Examples) -> dict[str, Any]:
        tokens = tokenizer(
            examples.items,
            padding=True,
            truncation=True,
            max_length=max_length,
            return_tensors="pt",
        )
        return {**tokens, "labels": examples.labels}

    return Network(model, encode)


@contextlib.contextmanager
def _loading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f'{error}. This recipe needs: pip install ".[recipes,finetune]"'
        ) from error
    except Exception as error:  # Each library has its own errors for a missing model or network.
        reason = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"Cannot load --model {name} as {kind} ({type(error).__name__}: {reason}). Give its "
            "name on huggingface.co, which needs the network, or a folder that holds it."
        ) from error
