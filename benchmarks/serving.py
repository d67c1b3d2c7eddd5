"""What it costs to predict and to generate from draws, in passes or generations of one network."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping

import onnxruntime
import torch
import trained_networks as networks
from torch import Tensor, nn

import torch_bayes as tb

DRAWS, TOKENS = 30, 30


def report(name: str, jobs: Mapping[str, Callable[[], object]], rounds: int, repeats: int) -> None:
    """The jobs take turns, and the first is the unit."""

    def seconds(job: Callable[[], object]) -> float:
        job()
        start = time.perf_counter()
        for _ in range(repeats):
            job()
        return (time.perf_counter() - start) / repeats

    laps = [[seconds(job) for job in jobs.values()] for _ in range(rounds)]
    print(f"{name}: {1000 * statistics.median(lap[0] for lap in laps):.3g} ms")
    for index, label in list(enumerate(jobs))[1:]:
        print(f"  {label:<24}{statistics.median(lap[index] / lap[0] for lap in laps):7.1f}")


@torch.no_grad()
def drawn(model: nn.Module, count: int) -> tb.Samples:
    samples = tb.Samples(model.eval(), tb.Categorical())
    for _ in range(count):
        for param in (own for own in model.parameters() if own.requires_grad):
            param += 0.01 * torch.randn_like(param)
        samples.add()
    return samples


def in_onnx(module: nn.Module, x: Tensor) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, (x,), path := f"{folder}/posterior.onnx", verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    return functools.partial(session.run, None, {"x": x.numpy()})


@torch.no_grad()
def predicting() -> None:
    layers = nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    for name, model, x in (
        ("20-64-64-10", nn.Sequential(*layers), torch.randn(1, 20)),
        ("CNN", networks.cnn(), torch.randn(1, 1, 28, 28)),
        ("ViT", networks.Transformer(), torch.randn(1, 1, 28, 28)),
    ):
        module = (samples := drawn(model, DRAWS)).as_module()
        calls = {"one pass": model, "samples.predict": samples.predict, "the module": module}
        calls["compiled"] = torch.compile(module, fullgraph=True, dynamic=False)
        jobs = {label: functools.partial(call, x) for label, call in calls.items()}
        report(name, jobs | {"ONNX Runtime": in_onnx(module, x)}, rounds=15, repeats=10)


def generating() -> None:
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    config = peft.LoraConfig("CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    prompt = AutoTokenizer.from_pretrained(name)("The weather today is", return_tensors="pt")
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    samples = drawn(model, 4)
    jobs = {
        "plain": lambda: model.generate(**prompt, **options),
        "one draw": lambda: samples.generate(prompt, draw=0, **options),
        "four draws": lambda: samples.generate(prompt, **options),
    }
    report(f"{TOKENS} tokens of distilgpt2 with LoRA", jobs, rounds=3, repeats=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(parser.parse_args().threads)
    generating()
    predicting()
