"""Runs the last operations of a gradient side by side, on CUDA streams of their own.

Each layer's gradient ends in a matrix product that nothing else waits for, and in a small network
each of those fills only a corner of the GPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

_WORTH_A_STREAM = ("mm", "bmm")
_VIEWS = ("t", "transpose", "view", "_unsafe_view", "unsqueeze")
_STREAMS = 6


def forked(
    traced: fx.GraphModule, prepare: Callable[[Any], Any], device: torch.device
) -> Callable[..., Any]:
    """``traced``, whose main part has been through ``prepare``, and whose tails run at once."""
    if len(tails := _tails(traced.graph)) < 2:
        return prepare(traced.forward)
    streams = [torch.cuda.Stream(device) for _ in tails[:_STREAMS]]
    numbers = {node: 1 + index % _STREAMS for index, tail in enumerate(tails) for node in tail}
    split = split_module(traced, traced, lambda node: numbers.get(node, 0))
    for name, part in list(split.named_children()):
        delattr(split, name)
        if number := int(name.rpartition("_")[2]):
            setattr(split, name, functools.partial(_on, streams[number - 1], part.forward))
        else:
            setattr(split, name, prepare(part.forward))

    def run(*tensors: Tensor) -> Any:
        # Between fork and join the main stream allocates nothing, so no operand's memory is reused.
        outputs = split.forward(*tensors)
        for stream in streams:
            torch.cuda.current_stream(device).wait_stream(stream)
        return outputs

    return run


def _on(stream: torch.cuda.Stream, function: Callable[..., Any], *tensors: Tensor) -> Any:
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        return function(*tensors)


def _tails(graph: fx.Graph) -> list[list[fx.Node]]:
    """Each product that is only returned, with the views on its way out."""
    in_place = [node for node in graph.nodes if _operation(node).endswith("_")]
    tails = []
    for node in graph.output_node().all_input_nodes:
        tail = [node]
        while len(node.users) == 1 and _operation(node) in _VIEWS:
            tail.append(node := node.all_input_nodes[0])
        # Put off to the end, it would see what a later operation has overwritten.
        may_wait = all(writer < node for writer in in_place)
        if len(node.users) == 1 and _operation(node) in _WORTH_A_STREAM and may_wait:
            tails.append(tail)
    return tails


def _operation(node: fx.Node) -> str:
    """Such as "mm", for aten.mm.default."""
    namespace, _, name = str(node.target).partition(".")
    return name.partition(".")[0] if namespace == "aten" else ""
