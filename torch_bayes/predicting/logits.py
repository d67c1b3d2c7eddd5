"""Class probabilities, averaged over Gaussian logits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..checks import check_fits
from ..likelihoods.base import Likelihood
from ..prediction import ClassPrediction, Prediction

Deviations = Callable[[slice, Tensor], Tensor]
"""From standard normals (draws, K) to those rows' deviations from their mean, (draws, rows, K)."""

_LOGITS_AT_ONCE = 1 << 18


def average_over_logits(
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
    # Small results left between large temporaries would fragment the heap, so these come first.
    plain, count = likelihood.predictive(output.detach()), 2 * len(half)
    means, entropies, kept = torch.empty_like(plain.log_probs), torch.empty_like(plain.entropy), []
    step = max(1, _LOGITS_AT_ONCE // (count * size))
    for start in range(0, len(output), step):
        own = output[rows := slice(start, start + step)]
        deviations = deviations_of(rows, half).reshape(-1, *own.shape)
        each = likelihood.predictive(torch.cat([own + deviations, own - deviations]).flatten(0, 1))
        log_probs = each.log_probs.unflatten(0, (count, -1))
        means[rows] = log_probs.logsumexp(0) - math.log(count)
        entropies[rows] = each.entropy.unflatten(0, (count, -1)).mean(0)
        if keep and log_probs.ndim > 3:  # Several labels an example are dependent in the average.
            check_fits(count * means.nbytes, f"{count} draws of the outputs", "Use fewer draws.")
            kept.append(log_probs)
    joint = (torch.cat(kept, 1), output.new_full((count,), 1 / count)) if kept else None
    return ClassPrediction(means, entropies, joint)
