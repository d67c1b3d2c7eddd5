"""Predictions, averaged over Gaussian outputs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..checks import check_fits
from ..likelihoods import Likelihood
from ..prediction import ClassPrediction, Prediction
from ..prediction.averaging import folded

Deviations = Callable[[slice, Tensor], Tensor]
"""From standard normals (draws, K) to those rows' deviations from their mean, (draws, rows, K)."""

_LOGITS_AT_ONCE = 1 << 18
_MANY_CLASSES = 64
_LEAST_LOG = -80.0  # Below it float32 has denormal numbers, which are slow.


def average_over_outputs(
    likelihood: Likelihood,
    output: Tensor,
    deviations_of: Deviations,
    draws: int,
    seed: int,
    keep: bool = True,
) -> Prediction:
    """Every example meets the same antithetic normals, so its result ignores the batching."""
    generator, size = torch.Generator().manual_seed(seed), output[0].numel()
    half = torch.randn(math.ceil(draws / 2), size, generator=generator, device="cpu").to(output)
    count, what = 2 * len(half), f"{2 * len(half)} draws of the outputs"

    def drawn(rows: slice) -> Prediction:
        deviations = deviations_of(rows, half).reshape(-1, *(own := output[rows]).shape)
        return likelihood.predictive(torch.cat([own + deviations, own - deviations]).flatten(0, 1))

    if likelihood.squashing is None:  # A mixture keeps each draw's outputs in any case.
        check_fits(3 * count * output.nbytes, what, "Use fewer draws, or a smaller batch_size.")
        return folded(drawn(slice(None)), count)

    # Small results left between large temporaries would fragment the heap, so these come first.
    plain, kept = likelihood.predictive(output.detach()), []
    axis, entropies = plain.labelling.class_dim, torch.empty_like(plain.entropy)
    means = torch.empty_like(plain.log_probs.movedim(axis, -1))
    step = max(1, _LOGITS_AT_ONCE // (count * size))
    is_softmax = likelihood.squashing == "softmax" and likelihood.is_from_library("predictive")
    for start in range(0, len(output), step):
        rows = slice(start, start + step)
        if is_softmax and output.ndim == 2:
            means[rows], entropies[rows] = _mean_softmax(output[rows], deviations_of(rows, half))
            continue
        each = drawn(rows)
        log_probs = each.log_probs.movedim(axis, -1).unflatten(0, (count, -1))
        means[rows] = log_probs.logsumexp(0) - math.log(count)
        entropies[rows] = each.entropy.unflatten(0, (count, -1)).mean(0)
        if keep and log_probs.ndim > 3:  # Several labels an example are dependent in the average.
            check_fits(count * means.nbytes, what, "Use fewer draws.")
            kept.append(log_probs)
    joint = (torch.cat(kept, 1), output.new_full((count,), 1 / count)) if kept else None
    return ClassPrediction(means, entropies, joint, plain.labelling)


def _mean_softmax(logits: Tensor, deviations: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean probabilities, (n, C), and the mean entropy, under ± each deviation."""
    # Vector instructions run along the last axis, so the longer of classes and draws goes there.
    draws, classes = (2, 1) if logits.shape[1] < _MANY_CLASSES else (1, 2)
    logits, deviations = logits.unsqueeze(draws), deviations.movedim(0, draws).contiguous()
    log_probs = torch.cat([logits + deviations, logits - deviations], draws).log_softmax(classes)
    finite = log_probs.clamp(min=_LEAST_LOG)
    probs = finite.exp()
    entropy, means = -(probs * finite).sum((1, 2)) / probs.shape[draws], probs.mean(draws).log()
    if (means < _LEAST_LOG + 20).any():
        means = log_probs.logsumexp(draws) - math.log(probs.shape[draws])
    return means, entropy
