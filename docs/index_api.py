"""Prints docs/api.md: each public name, with the first sentence of its docstring."""

import inspect

import torch_bayes as tb

INTRODUCTION = """\
# API reference

Every public name, as `tb.NAME`. Its docstring gives the equation, the arguments, an example and the
paper. `make reference` builds them all into `build/reference/index.html`, and rewrites this index.
"""
# By the subpackage or module that defines a name.
SECTIONS = {
    "In one call: [a posterior](posterior.md), or [Laplace](calibration.md)": ("automatic",),
    "[Samplers](samplers.md), [exact ones](hmc.md) and [the whole loop](sample.md)": (
        "samplers",
        "running",
        "checks",
        "storage",
    ),
    "[Samples and predictions](predictions.md)": (
        "samples",
        "likelihoods",
        "prediction",
        "predicting",
    ),
    "[Diagnostics](diagnostics.md)": ("diagnostics",),
    "[Priors](priors.md) and [infinite networks](infinite.md)": ("priors", "infinite"),
    "[Laplace](laplace.md) and [the evidence](evidence.md)": ("laplace", "comparison"),
    "[Distillation](distillation.md)": ("distillation",),
}


def page() -> str:
    header = ["| Name | What it is |", "|---|---|"]
    tables = {title: [f"## {title}", "", *header] for title in SECTIONS}
    for name in tb.__all__:
        member = getattr(tb, name)
        part = member.__module__.split(".")[1]
        [title] = (title for title, parts in SECTIONS.items() if part in parts)
        sentence = (inspect.getdoc(member) or "").partition("\n")[0].partition(". ")[0]
        summary = sentence.rstrip(".:").replace("``", "`").replace("|", r"\|")
        tables[title].append(f"| `{name}` | {summary} |")
    return "\n".join([INTRODUCTION, *("\n".join(table) + "\n" for table in tables.values())])


if __name__ == "__main__":
    print(page(), end="")
