"""Labels, their logits and draws of the logits' noise, in a form that is quick to score again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.targets import IGNORED, Target, observed
from ..likelihoods import Likelihood

_RIVALS = 64  # Of many classes, this many likely ones are kept, and as many stand for the others.


class LogitTable(NamedTuple):
    """Each label's own class comes first. Labels lie last, where vector instructions run.

    Attributes:
        logits: (C, R).
        noise: Draws about them, (C, S, R). Their negatives count too.
        offsets: The log of the number of classes that each entry stands for, (C, 1).
        weights: The number of labels that each stands for, (R,).
    """

    logits: Tensor
    noise: Tensor
    offsets: Tensor
    weights: Tensor

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        output: Tensor,
        noise: Tensor,
        target: Target,
        share: float,
        generator: torch.Generator,
    ) -> "LogitTable":
        """Of a random share of a batch's labels. ``noise`` is (S, *output.shape)."""
        labels, counted = (own.flatten() for own in _labels(likelihood, output, target, generator))
        is_kept = torch.rand(len(labels), generator=generator, device="cpu") < share
        [rows] = (counted & is_kept.to(counted.device)).nonzero(as_tuple=True)
        logits, noise = _by_class(likelihood, output[None])[0, rows], _by_class(likelihood, noise)
        order, offsets = _order(logits, labels[rows], generator)
        noise = noise[:, rows.unsqueeze(1), order].permute(2, 0, 1)
        parts = logits.gather(1, order).T, noise, offsets.unsqueeze(1), torch.ones(len(rows))
        return cls(*(part.to("cpu", torch.float32).contiguous() for part in parts))

    @classmethod
    def joined(cls, tables: Sequence["LogitTable"]) -> "LogitTable":
        logits, noise, offsets, weights = zip(*tables, strict=True)
        return cls(torch.cat(logits, -1), torch.cat(noise, -1), offsets[0], torch.cat(weights))

    def margins(self) -> Tensor:
        """The log odds of each label, in float64."""
        logits = (self.logits + self.offsets).double()
        return logits[0] - logits[1:].logsumexp(0)

    def shortened(self, most: int) -> "LogitTable":
        """The least sure labels, which make most of the loss, and an even sample of the others."""
        if (count := len(self.weights)) <= most:
            return self
        order, half = self.margins().argsort(), most // 2
        step = (count - half) / half
        places = (half + step * (torch.arange(half, device="cpu") + 0.5)).long()
        rows = torch.cat([order[:half], order[places]])
        weights = torch.cat([self.weights[order[:half]], step * self.weights[order[places]]])
        return LogitTable(self.logits[:, rows], self.noise[..., rows], self.offsets, weights)

    def loss(self, factor: float, width: float) -> float:
        """The mean −log p of the labels, averaged over logits factor·(logits ± width·noise)."""
        centre = (factor * self.logits + self.offsets).unsqueeze(1)
        if width:
            noise = factor * width * self.noise
            centre = torch.cat([centre + noise, centre - noise], 1)
        log_probs = centre.log_softmax(0)[0].logsumexp(0) - math.log(centre.shape[1])
        return -float(log_probs.double() @ self.weights.double() / self.weights.sum())

    def probit_loss(self, factor: float, width: float) -> float:
        """The same under the probit, where ``noise`` holds the logits' stds."""
        moderation = (1 + math.pi / 8 * (factor * width * self.noise[:, 0]).square()).rsqrt()
        return self._replace(logits=moderation * self.logits).loss(factor, 0)


def _by_class(likelihood: Likelihood, values: Tensor) -> Tensor:
    """Outputs (S, n, …) as (S, labels, C). A single logit is that of a class against another."""
    if likelihood.squashing == "sigmoid":
        return torch.stack([torch.zeros_like(values), values], -1).flatten(1, -2)
    axis = likelihood.labelling.class_dim % (values.ndim - 1)
    return values.movedim(axis + 1, -1).flatten(1, -2)


def _labels(
    likelihood: Likelihood, output: Tensor, target: Target, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Indices, and where they count. From a soft target one is drawn."""
    if likelihood.squashing == "sigmoid":
        own = observed(target, likelihood.ignore_nan).shaped(output.shape, output.device)
        y = own.filled(IGNORED).float()
        uniform = torch.rand(y.shape, generator=generator, device="cpu").to(y)
        return (uniform < y).long(), y != IGNORED
    labelling = likelihood.labelling
    labels = labelling.read(target, output.movedim(labelling.class_dim, -1), look=True)
    if not labels.are_soft:
        return labels
    probs = labels.values.flatten(0, -2).float().cpu().clamp(min=1e-30)
    return probs.multinomial(1, generator=generator).to(output.device), labels.counted


def _order(logits: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The classes to keep for each label, and the log of how many each stands for."""
    classes, own = logits.shape[1], labels.unsqueeze(1)
    if classes <= 1 + 2 * _RIVALS:
        return (own + torch.arange(classes, device=own.device)) % classes, torch.zeros(classes)
    # The others are sampled by rank, in strata that grow as their probabilities fall.
    ranked = logits.scatter(1, own, -math.inf).argsort(1, descending=True)
    edges = _RIVALS * ((classes - 1) / _RIVALS) ** torch.linspace(0, 1, _RIVALS + 1, device="cpu")
    edges = torch.cat([torch.arange(_RIVALS, device="cpu"), edges.round().long()]).unique()
    places = torch.rand(len(own), len(edges) - 1, generator=generator, device="cpu") * edges.diff()
    others = ranked.gather(1, (edges[:-1] + places.long()).to(own.device))
    return torch.cat([own, others], 1), torch.cat([torch.zeros(1), edges.diff().log()])
