"""The flags that recipes share, and their checks."""

import argparse
import math
from collections.abc import Callable, Collection

import torch

from .errors import UsageError
from .output import user_path


def add_out_and_seed(parser: argparse.ArgumentParser, recipe: str) -> None:
    out = f"runs/{recipe}"
    parser.add_argument(
        "--out", metavar="DIR", type=user_path, default=out, help=f"(default: {out})"
    )
    parser.add_argument("--seed", type=number(int, 0, below=2**32), default=0, help="(default: 0)")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda (default: cpu)")


def add_methods(
    parser: argparse.ArgumentParser, methods: Collection[str], default: str | None
) -> None:
    """``--methods a,b``, parsed to a list in the order of ``methods``."""

    def parse(text: str) -> list[str]:
        names = text.lower().replace(",", " ").split()
        if names == ["all"]:
            return list(methods)
        if not names or set(names) - set(methods):
            raise argparse.ArgumentTypeError(f"must be some of {','.join(methods)}, not {text!r}")
        return [method for method in methods if method in names]

    text = f"with commas between them, from {', '.join(methods)}; or all"
    text += f" (default: {default})" if default else " (default: the preset's)"
    parser.add_argument("--methods", metavar="LIST", type=parse, default=default, help=text)


def number(
    kind: type, least: float, *, above: bool = False, below: float = math.inf
) -> Callable[[str], float]:
    wanted = (
        f"a {'whole ' if kind is int else ''}number {'above' if above else 'of at least'} {least}"
    )
    wanted += f" and below {below}" if below < math.inf else ""

    def parse(text: str) -> float:
        try:
            value = float(text)  # So that --steps 1e6 works.
        except ValueError:
            value = math.nan
        if not least <= value < below or (above and value == least) or kind(value) != value:
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")
        return kind(value)

    return parse


def checked_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # Each missing backend raises its own type.
        reason = str(error).partition("\n")[0][:200]
        raise UsageError(
            f"--device {name} is not usable here: {reason} Try --device cpu."
        ) from error
    return torch.device(name)
