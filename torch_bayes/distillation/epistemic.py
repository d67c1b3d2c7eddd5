"""A student that also learns what share of its uncertainty is epistemic.

Its uncertainty has two parts, and a single draw gives an unbiased estimate of each:

                     disagreement d    noise a
    classification   KL(p ‖ q)         H(p)              for the draw's p and the student's q
    regression       (f − m)²          noise variance    for the draw's f and the student's m

Each loss here is linear in d and a, and its mean over draws is least where the share σ(r) is
E[d] / (E[d] + E[a]). Once the student has the teacher's average, E[d] is the mutual information or
the epistemic variance. Until then the student's own error adds to it.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..likelihoods import Bernoulli, HeteroscedasticGaussian, Likelihood
from ..prediction import ClassPrediction, GaussianMixture, Prediction
from ..prediction.base import lacks
from ..prediction.gaussian import GaussianPrediction


class EpistemicShare(Likelihood):
    """Outputs that are a plain student's, and then the logits r of the epistemic shares.

    Args:
        plain: What the first outputs mean.
    """

    def __init__(self, plain: Likelihood) -> None:
        super().__init__()
        self.plain = plain

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self.plain.loss(self.split(output)[0], target)

    def predictive(self, output: Tensor) -> Prediction:
        first, logits = self.split(output)
        total = self.plain.predictive(first)
        if isinstance(total, GaussianMixture):
            parts = (total.variance * torch.sigmoid(sign * logits) for sign in (1, -1))
            return _Regression(total.mean, *parts)
        return ClassPrediction(total.log_probs, total.entropy * (-logits).sigmoid().squeeze(-1))

    def share_loss(self, teacher: Prediction, output: Tensor) -> Tensor:
        """What the student minimises besides the cross-entropy. Its gradient goes to r alone."""
        self._check_shape(teacher, output)
        first, logits = self.split(output)
        # Detached, or the student would bend its prediction to suit its shares.
        student = self.plain.predictive(first.detach())
        if isinstance(teacher, GaussianMixture):
            return _regression_share_loss(teacher, student, logits)
        return _class_share_loss(teacher, student, logits.squeeze(-1))

    def split(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """A plain student's outputs, and the shares' logits."""
        width = output.shape[-1]
        if isinstance(self.plain, HeteroscedasticGaussian):
            shares = width // 3
        else:
            shares = width // 2 if isinstance(self.plain, Bernoulli) else 1
        first, logits = output.split([width - shares, shares], -1)
        return first, logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _check_shape(self, teacher: Prediction, output: Tensor) -> None:
        if isinstance(teacher, GaussianMixture):
            *rows, count = teacher.mean.shape
            width, layout = 3 * count, "D means, D log variances and D epistemic shares"
        elif isinstance(self.plain, Bernoulli):
            *rows, _ = teacher.log_probs.shape
            # The probabilities of one label have no axis for labels, but the output does.
            count = rows.pop() if len(rows) > 1 and len(rows) >= output.ndim else 1
            width, layout = 2 * count, "the teacher's K logits and then K epistemic shares"
        else:
            *rows, count = teacher.log_probs.shape
            width, layout = count + 1, "the teacher's C logits and then one epistemic share"
        if output.shape != (expected := (*rows, width)):
            raise ValueError(
                f"The student's output has shape {tuple(output.shape)}, but with epistemic=True it "
                f"needs {expected}: {layout}. Give its last layer {width} outputs."
            )


def _class_share_loss(teacher: Prediction, student: Prediction, logits: Tensor) -> Tensor:
    """−d·log σ(r) − a·log σ(−r). It is in nats, like the cross-entropy."""
    # A single draw has no spread of its own: all of its disagreement is with the student.
    spread = getattr(teacher, "mutual_information", 0)
    probs, noise = teacher.probs.to(logits.device), (teacher.entropy - spread).to(logits.device)
    total = -(probs * student.log_probs.where(probs != 0, 0)).sum(-1)
    disagreement = (total - noise).clamp(min=0)
    return (disagreement * softplus(-logits) + noise * softplus(logits)).mean()


def _regression_share_loss(teacher: Prediction, student: Prediction, logits: Tensor) -> Tensor:
    """½·exp(−s)·(d·exp(−r) + a·r). It heeds relative error, as noise often dwarfs the rest."""
    spread = getattr(teacher, "epistemic_variance", 0)
    squared_error = (teacher.mean - student.mean.to(teacher.mean.device)).square()
    disagreement = (squared_error + spread).to(logits.device)
    noise = (teacher.variance - spread).clamp(min=0).to(logits.device)
    losses = (disagreement * (-logits).exp() + noise * logits) / student.variance
    return 0.5 * losses.sum(-1).mean()


class _Regression(GaussianPrediction):
    """Knows how much of each output's variance is epistemic, but not how the outputs covary."""

    def __init__(self, mean: Tensor, epistemic_variance: Tensor, noise_variance: Tensor) -> None:
        super().__init__(mean, epistemic_variance, noise_variance, blocks=None)

    @property
    def covariance(self) -> Tensor:
        lacks("covariance", "a student treats each input alone. Predict with its teacher")

    def log_prob(self, y: Tensor) -> Tensor:
        return GaussianMixture.log_prob(self, y)
