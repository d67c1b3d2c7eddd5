"""Lines targets up with outputs, so that nothing is ever broadcast by accident."""

import math
import warnings

import torch
from torch import Tensor

IGNORED = -100
"""The class label that counts for nothing, as in ``torch.nn.functional.cross_entropy``."""

_NATS_BEYOND_LUCK = 12  # A likelihood ratio of 160,000.

AXIS_FIX = "Move them there with forward=lambda model, x: model(x).movedim(1, -1)."
SHIFT_FIX = "Shift them yourself: torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)."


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
    is_second = getattr(target, "shape", None) == scores.shape[:1] + scores.shape[2:]
    if is_second and target.shape != scores.shape[:-1] and scores.ndim > 2:
        raise ValueError(
            f"The targets have shape {tuple(target.shape)}, so the outputs {tuple(scores.shape)} "
            f"have their classes on axis 1, and not on the last. {AXIS_FIX}"
        )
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


def warn_of_probabilities(likelihood: str, function: str) -> None:
    inverse = "log" if (likelihood, function) == ("Categorical", "softmax") else "logit"
    warnings.warn(
        f"The model's outputs are probabilities, but tb.{likelihood} takes logits, and squashes "
        f"them a second time. Remove the model's last {function}, or undo it with forward=lambda "
        f"model, x: model(x).{inverse}().",
        stacklevel=3,
    )


def warn_if_unshifted(log_probs: Tensor, labels: Tensor) -> None:
    """Of token labels (n, T) that a prediction (n, T, C) foresees a position early."""
    if labels.ndim != 2 or not is_readable(log_probs) or not is_readable(labels):
        return
    own, later = labels[:, :-1], labels[:, 1:]
    pairs = log_probs.detach()[:, :-1].take_along_dim(
        torch.stack([own, later], -1).clamp(min=0), -1
    )
    pairs = pairs[(own != later) & (own != IGNORED) & (later != IGNORED)]
    over_own, over_chance = pairs[:, 1] - pairs[:, 0], pairs[:, 1] + math.log(log_probs.shape[-1])
    if over_own.mean() > 1 and min(over_own.sum(), over_chance.sum()) > _NATS_BEYOND_LUCK:
        warnings.warn(
            "Each position predicts the label of the next position far better than its own, as "
            f"when a language model gets labels=input_ids, which nothing here shifts. "
            f"{SHIFT_FIX}",
            stacklevel=3,
        )
