"""Imports run one way, and recipes use the public API alone."""

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

import pytest

import torch_bayes as tb

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
LAYERS = """
    checks devices progress randomness distributed data models storage prediction likelihoods
    predicting kernels samples priors samplers laplace infinite comparison diagnostics compiling
    screening running distillation automatic integrations former_names __init__
""".split()  # noqa: SIM905
STRANGERS = {"samplers", "laplace", "infinite"}  # None of these knows another.


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    source = ROOT / "torch_bayes"
    assert {path.stem for path in source.glob("[a-z]*")} - {"py"} <= set(LAYERS)
    for path in [*source.glob(f"{layer}.py"), *source.glob(f"{layer}/**/*.py")]:
        names = imports(path, ".".join(path.parent.relative_to(ROOT).parts))
        used = {name.split(".")[1] for name in names if name.startswith("torch_bayes.")}
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), path
        assert layer not in STRANGERS or used & STRANGERS <= {layer}, path
        assert layer != "distillation" or "running" not in used, path


def test_recipes_use_the_public_api_alone():
    for path in (ROOT / "recipes").rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        inner = [name for name in imports(path, package) if name.startswith("torch_bayes.")]
        assert [name for name in inner if not name.startswith("torch_bayes.integrations.")] == []
        assert set(re.findall(r"\btb\.([A-Za-z]\w*)", path.read_text("utf-8"))) <= set(tb.__all__)


def test_a_class_is_named_once():
    """Each integration has its own ``CollectSamples``, which users import from there."""
    trees = (ast.parse(path.read_text("utf-8")) for path in (ROOT / "torch_bayes").rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["CollectSamples"]


def test_the_oldest_versions_that_are_tested_are_those_that_are_declared():
    declared = re.findall(r"^    ([\w-]+)>=([\d.]+)", (ROOT / "setup.cfg").read_text("utf-8"), re.M)
    tested = re.findall(r"([\w-]+)==([\d.]+)\.\*", (ROOT / ".ci/oldest.txt").read_text("utf-8"))
    assert set(tested) == set(declared)
