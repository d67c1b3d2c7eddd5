"""Six tasks as people train them with AdamW, for the benchmark that swaps the optimizer.

The two pretrained models train their last two blocks on 800 short sentences of SST-2. What the
frozen blocks below make of each sentence is computed once.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import trained_networks as networks
from torch import Tensor, nn

Batches = list[tuple[Any, Tensor]]
_BERT, _GPT = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
_FROZEN_BLOCKS, _MOST_TOKENS = 4, 24


class Sets(NamedTuple):
    train: Batches
    validation: Batches
    test: Batches


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    sets: Callable[[Path], Sets]
    lr: float = 3e-3
    weight_decay: float = 0.05
    steps: int = 3000
    draws: int = 30
    #: IVON's ``ess`` over the number of examples, and the middle of the three lr that it tries.
    ivon: tuple[float, float] = (10.0, 0.3)
    #: Whether it was left unseen until the temperature was fixed.
    aside: bool = False


def images(read: Callable[[Path], networks.Sets], data: Path) -> Sets:
    sets = read(data)
    x, y = map(torch.cat, zip(*sets.train[:100], strict=True))
    return Sets(list(zip(x.split(64), y.split(64), strict=True)), sets.validation, sets.test)


def sentences(name: str, data: Path) -> Sets:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

    @torch.no_grad()
    def batches(part: str, count: int | None = None) -> Batches:
        table = pd.read_csv(data / "sst2" / f"{part}.csv.gz").sample(frac=1, random_state=0)
        pairs = zip(tokenizer(list(table.text))["input_ids"], table.label, strict=True)
        rows = [(torch.tensor(ids), y) for ids, y in pairs if len(ids) <= _MOST_TOKENS][:count]
        rows.sort(key=lambda row: len(row[0]))
        made = []
        for start in range(0, len(rows), 16):
            ids, labels = zip(*rows[start : start + 16], strict=True)
            padded = nn.utils.rnn.pad_sequence(list(ids), batch_first=True)
            mask = torch.arange(padded.shape[1]) < torch.tensor([[len(own)] for own in ids])
            states = model(padded, attention_mask=mask, output_hidden_states=True).hidden_states
            made.append(({"states": states[_FROZEN_BLOCKS], "mask": mask}, torch.tensor(labels)))
        return made

    return Sets(batches("train", 800), batches("dev"), batches("test"))


class TopOfDistilBert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        whole = networks.distilbert()
        self.blocks = whole.distilbert.transformer.layer[_FROZEN_BLOCKS:]
        self.head = nn.Sequential(whole.pre_classifier, nn.ReLU(), whole.dropout, whole.classifier)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:
            states = block(states, mask[:, None, None])
        return self.head(states[:, 0])


class TopOfDistilGpt(nn.Module):
    """With LoRA of rank 8 on the attention, and a new head on the last token."""

    def __init__(self) -> None:
        import peft
        from transformers import AutoModel

        super().__init__()
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        whole = peft.inject_adapter_in_model(config, AutoModel.from_pretrained(_GPT))
        self.blocks, self.norm = whole.h[_FROZEN_BLOCKS:], whole.ln_f
        self.head = nn.Linear(768, 2)
        nn.init.zeros_(self.head.weight)  # The last state has a few huge elements.

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:  # Attention is causal, so no token sees the padding.
            states = block(states)
        return self.head(self.norm(states[torch.arange(len(mask)), mask.sum(1) - 1]))


_DIGITS, _PHOTOS = (functools.partial(images, r) for r in (networks.digits, networks.photographs))
_TEXT = {"weight_decay": 0.01, "steps": 200, "draws": 10}
TASKS = {
    "cnn": Task(networks.cnn, _DIGITS),
    "vit": Task(networks.Transformer, _DIGITS),
    "cnn-cifar": Task(functools.partial(networks.cnn, 3, 32), _PHOTOS),
    "vit-cifar": Task(functools.partial(networks.Transformer, 3, 32), _PHOTOS, aside=True),
    "distilbert": Task(
        TopOfDistilBert, functools.partial(sentences, _BERT), 1e-4, ivon=(1e3, 0.03), **_TEXT
    ),
    "lora": Task(
        TopOfDistilGpt,
        functools.partial(sentences, _GPT),
        1e-3,
        ivon=(1e3, 0.001),
        aside=True,
        **_TEXT,
    ),
}
