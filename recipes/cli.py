"""The ``torch-bayes`` command."""

import argparse
import contextlib
import importlib.util
import io
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch_bayes as tb

from .common.errors import UsageError
from .common.ownership import Ownership
from .finetune import recipe as finetune
from .mnist import laplace, unfamiliar
from .mnist import recipe as mnist
from .papers import (
    cubic,
    exploration,
    gp_vs_network,
    ica,
    logistic,
    mixture,
    priors,
    robot_arm,
    toy_classification,
)
from .tables import classification, predict, regression

RECIPES = {
    "mnist": mnist,
    "regression": regression,
    "classification": classification,
    "predict": predict,
    "laplace": laplace,
    "unfamiliar": unfamiliar,
    "finetune": finetune,
    "robot-arm": robot_arm,
    "cubic": cubic,
    "exploration": exploration,
    "toy-classification": toy_classification,
    "mixture": mixture,
    "logistic": logistic,
    "ica": ica,
    "priors": priors,
    "gp-vs-network": gp_vs_network,
}
_EXTRAS = ("bs4", "matplotlib", "mlxtend", "openpyxl", "pandas", "pyarrow", "sklearn")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe is cp1252, which has no Greek.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="torch-bayes", description=tb.__doc__)
    parser.add_argument("--version", action="version", version=tb.__version__)
    commands = parser.add_subparsers(dest="recipe", title="recipes", metavar="RECIPE")
    for name, recipe in RECIPES.items():
        summary = (recipe.__doc__ or "").partition("\n")[0]
        recipe.add_flags(commands.add_parser(name, help=summary, description=summary))
    flags = vars(parser.parse_args(arguments))
    if (name := flags.pop("recipe")) is None:
        parser.print_help()
        return 0

    try:
        if missing := [module for module in _EXTRAS if not importlib.util.find_spec(module)]:
            raise UsageError(
                f"The recipes need {' and '.join(missing)}. Install the project with its extra: "
                'pip install ".[recipes]"'
            )
        with Ownership(flags["out"]) as out, _ending_at_ctrl_c():
            RECIPES[name].run(flags | {"out": out})
    except (UsageError, OSError) as error:
        print(f"torch-bayes {name}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = " Add --resume to go on from the last checkpoint." if "resume" in flags else ""
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return 130
    return 0


@contextlib.contextmanager
def _ending_at_ctrl_c() -> Iterator[None]:
    """``tb.sample`` only warns, and returns its draws so far. A recipe must not score those."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Interrupted")
        try:
            yield
        except UserWarning as warning:
            if str(warning).startswith("Interrupted"):
                raise KeyboardInterrupt from warning
            raise
