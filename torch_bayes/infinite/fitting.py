"""The training data, and the posterior that they give under a choice of scales and noise."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from ..checks import check_fits
from ..data.batches import Batch, batches
from ..data.examples import checked_batches, checked_targets
from ..data.fingerprint import Fingerprint
from ..data.targets import IGNORED, class_labels, matched
from ..likelihoods import Categorical, Gaussian, Likelihood
from .classification import Classification
from .kernel import Kernel
from .regression import Regression
from .variances import Variances

LatentPosterior = Regression | Classification

_FOR_A_GRADIENT = 5  # Autograd keeps about so many matrices for each one of a plain fit.


@dataclasses.dataclass
class Problem:
    """A kernel, and a copy of the examples, with ``targets`` as (n, outputs) in float64."""

    kernel: Kernel
    likelihood: Likelihood
    inputs: Tensor
    targets: Tensor
    fingerprint: Fingerprint

    @classmethod
    def of(cls, kernel: Kernel, likelihood: Likelihood, data: Any) -> Self:
        given, fingerprint = list(checked_batches(data, masks=False)), Fingerprint()
        if not given:
            raise ValueError("There are no data: they are empty, or an iterator that is used up.")
        for batch in given:
            batch.size()  # Refuses inputs and targets of different lengths, which joining may hide.
        columns = [checked_targets(batch).detach().cpu() for batch in given]
        inputs, targets = kernel.inputs(given).detach().clone(), torch.cat(columns)
        outputs = torch.zeros(len(inputs), kernel.reader(inputs).outputs, device="cpu")
        likelihood.loss(outputs, targets)  # Refuses wrong shapes and labels.
        for batch in batches(Batch(inputs, targets.to(inputs.device)), 1024):
            fingerprint = fingerprint.including(batch, checked_targets(batch))
        if isinstance(likelihood, Categorical):
            labels = class_labels(targets, outputs)
            if not (counted := labels != IGNORED).any():
                raise ValueError("Every label is −100, so no example counts. Pass labelled data.")
            inputs = inputs[counted.to(inputs.device)]
            targets = functional.one_hot(labels[counted], outputs.shape[1])
        else:
            targets = matched(targets, outputs.shape)
        targets = targets.to(inputs.device, torch.float64)
        return cls(kernel, likelihood, inputs, targets, fingerprint)

    def noise(self) -> Tensor | None:
        """A Gaussian's std, checked, since users may set it at any time."""
        if not isinstance(self.likelihood, Gaussian):
            return None
        Gaussian(self.likelihood.std.detach()).predictive(self.targets[:1])
        return self.likelihood.std.to(self.targets)

    def solve(self, variances: Variances, std: Tensor | None) -> LatentPosterior:
        count, outputs = self.targets.shape
        held = Classification.matrices(outputs) if std is None else Regression.matrices(std.numel())
        scales = [*variances.values(), *([] if std is None else [std])]
        if torch.is_grad_enabled() and any(scale.requires_grad for scale in scales):
            held *= _FOR_A_GRADIENT
        other = ", or regress on one-hot targets with tb.Gaussian" if std is None else ""
        check_fits(
            8 * held * count**2,
            f"The {held} kernel matrices of {count:,} examples that this needs",
            f"Fit on fewer examples{other}.",
            self.inputs.device,
        )
        kernel = self.kernel.matrix(self.inputs, None, variances)
        if std is None:
            return Classification(kernel, self.targets, isinstance(self.likelihood, Categorical))
        return Regression(kernel, self.targets, std)
