"""What Laplace's predictions cost where the outputs are many, in forward passes and in memory.

The last layers have random weights and inputs. Each runs in a process of its own, whose peak memory
beyond the model's is reported. distilgpt2 is read from the Hugging Face hub.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import torch_bayes as tb


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def report(name: str, laplace: tb.Laplace, x: Any, plain: Callable[[], object]) -> None:
    laplace.predict(x)
    with torch.no_grad():
        turns = [(seconds(lambda: laplace.predict(x)), seconds(plain, 3)) for _ in range(5)]
    ours, passes = (
        statistics.median(a for a, _ in turns),
        statistics.median(a / b for a, b in turns),
    )
    print(f"{name:<52}{ours:8.3f} s {passes:7.1f} forward passes", flush=True)


def last_layer(classes: int) -> None:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    x, y = torch.randn(1000, 768), torch.randint(classes, (1000,))
    tb.Laplace(nn.Linear(768, 2), tb.Categorical()).fit((x, y % 2))  # Loads BackPACK.
    model, options = nn.Linear(768, classes), {"link": "marginal", "draws": 16}
    before, laplace = peak(), tb.Laplace(model, tb.Categorical(), structure="unitwise", **options)
    fit = seconds(lambda: laplace.fit((x, y)))
    first, later = (seconds(lambda: laplace.predict(x[:20])) for _ in range(2))
    print(
        f"{classes:>7,} classes: fit {fit:.2f} s; 20 rows {first:.3f} s at first, then "
        f"{later:.3f} s; {peak() - before:.0f} MB",
        flush=True,
    )


def last_layers() -> None:
    for classes in (1000, 5000, 50_000):
        subprocess.run([sys.executable, __file__, "--classes", str(classes)], check=True)


def language() -> None:
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    text = " ".join(" ".join(topics.values()).split())[:16_000]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    rows = tokens[: 96 * 32].view(96, 32)
    train, test = ({"input_ids": own, "labels": own} for own in (rows[:64], rows[64:]))
    for dtype in (torch.float32, torch.bfloat16):
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
        config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(base, config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
        for own in rows[:64].split(8):
            optimizer.zero_grad()
            model(input_ids=own, labels=own).loss.backward()
            optimizer.step()
        x, wide = {"input_ids": rows[64:68]}, model.eval()
        if dtype != torch.float32:
            model = peft.get_peft_model(base.from_pretrained(name), config).to(dtype).eval()
            model.load_state_dict(wide.state_dict())
        start = time.perf_counter()
        laplace = tb.fit_laplace(model, tb.NextToken(), train)
        print(f"The call took {time.perf_counter() - start:.0f} s on 2,048 tokens.")
        # Beside the float32 model, which on most processors is the quicker.
        report(f"distilgpt2 with LoRA, {dtype}, 128 tokens", laplace, x, lambda: wide(**x))  # noqa: B023
        for own in (tb.predict(wide, test, tb.NextToken()), laplace.predict(test)):
            print(f"  loss a token {-own.log_prob(rows[64:]).mean() / 31:.4f}")


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        def block(inputs: int, outputs: int) -> nn.Module:
            first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
            return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

        super().__init__()
        self.down, self.bottom = block(1, width), block(width, 2 * width)
        self.up, self.head = block(3 * width, width), nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        low = self.bottom(nn.functional.max_pool2d(skip, 2))
        return self.head(
            self.up(torch.cat([skip, nn.functional.interpolate(low, scale_factor=2)], 1))
        )


def pixels() -> None:
    smooth = nn.functional.interpolate(torch.randn(96, 1, 8, 8), 64, mode="bicubic")
    x, y = (
        smooth + torch.randn_like(smooth),
        torch.bucketize(smooth[:, 0], torch.tensor([-0.5, 0.5])),
    )
    model, likelihood = UNet(), tb.Categorical(class_dim=1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for rows in torch.randint(64, (100, 4)):
        optimizer.zero_grad()
        likelihood.loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    print(f"  loss a pixel {likelihood.loss(model(x[64:]), y[64:]):.4f}")
    for options in ({}, {"subset": "all"}):
        laplace = tb.fit_laplace(model, likelihood, (x[:64], y[:64]), **options)
        name = f"U-Net, {options.get('subset', 'as chosen')}, two 64×64 images"
        report(name, laplace, x[64:66], lambda: model(x[64:66]))
        print(f"  loss a pixel {-laplace.predict(x[64:]).log_prob(y[64:]).mean() / 64**2:.4f}")


def main() -> None:
    parts = {part.__name__: part for part in (last_layers, language, pixels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--classes", type=int, help="one last layer, in this process")
    flags = parser.parse_args()
    torch.manual_seed(0)
    if flags.classes:
        last_layer(flags.classes)
        return
    for name in [flags.only] if flags.only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
