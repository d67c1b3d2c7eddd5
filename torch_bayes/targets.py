"""Lines targets up with outputs, so that nothing is ever broadcast by accident."""

import torch
from torch import Tensor

IGNORED = -100
"""The class label that counts for nothing, as in ``torch.nn.functional.cross_entropy``."""


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can be looked at, which they cannot inside a ``torch.func`` transform."""
    return torch.func.debug_unwrap(tensor) is tensor


def as_columns(output: Tensor) -> Tensor:
    """Outputs with their last axis: (n,) becomes (n, 1)."""
    if output.ndim == 0:
        raise ValueError("The output is a single number, but needs one row for each example.")
    return output.unsqueeze(-1) if output.ndim == 1 else output


def matched(target: Tensor, shape: torch.Size) -> Tensor:
    """``target`` in ``shape``, from which it may differ only by a last axis of size 1."""
    if not isinstance(target, Tensor):
        raise TypeError(
            f"Targets must be a tensor, not {type(target).__name__}. Give batches as (x, y) "
            'tuples of tensors, or as mappings with "labels".'
        )
    if target.shape == shape:
        return target
    if (*target.shape, 1) == shape or target.shape == (*shape, 1):
        return target.reshape(shape)
    raise ValueError(
        f"The targets have shape {tuple(target.shape)}, but these outputs need {tuple(shape)}. "
        "Examples lie on the first axis, and classes or outputs on the last."
    )


def class_labels(target: Tensor, scores: Tensor) -> Tensor:
    """``target`` as int64 indices into the last axis of ``scores``."""
    labels = matched(target, scores.shape[:-1]).to(scores.device)
    if (
        labels.is_floating_point()
        and is_readable(labels)
        and not torch.equal(labels, labels.round())
    ):
        raise ValueError("Class labels must be whole numbers, not probabilities or real targets.")
    labels, classes = labels.long(), scores.shape[-1]
    # Elsewhere this check would stall the device, and torch's own assertion stands in for it.
    if (
        labels.is_cpu
        and is_readable(labels)
        and (wrong := (labels != IGNORED) & ((labels < 0) | (labels >= classes))).any()
    ):
        raise ValueError(
            f"The label {labels[wrong][0].item()} is not one of the {classes} classes that the "
            f"model outputs. Number them from 0 to {classes - 1}; {IGNORED} is ignored."
        )
    return labels
