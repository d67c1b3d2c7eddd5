"""A student that also learns what share of its uncertainty is epistemic.

Its uncertainty has two parts, and a single draw gives an unbiased estimate of each:

                     disagreement d    noise a
    classification   KL(p ‖ q)         H(p)              for the draw's p and the student's q
    regression       (f − m)²          noise variance    for the draw's f and the student's m

The loss −d·log σ(r) − a·log σ(−r) is linear in both, so its mean over draws is least where σ(r) is
E[d] / (E[d] + E[a]). Once the student has the teacher's average, E[d] is the mutual information or
the epistemic variance. Until then the student's own error adds to it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..gaussian_prediction import GaussianPrediction
from ..likelihoods import Bernoulli, HeteroscedasticGaussian, Likelihood
from ..prediction import ClassPrediction, GaussianMixture, Prediction, lacks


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
        """−d·log σ(r) − a·log σ(−r), whose gradient goes to r alone."""
        self._check_shape(teacher, output)
        first, logits = self.split(output)
        # Detached, or the student would bend its prediction to suit its shares.
        disagreement, noise = _parts(teacher, self.plain.predictive(first.detach()))
        logits = logits.reshape(noise.shape)
        losses = disagreement * functional.softplus(-logits) + noise * functional.softplus(logits)
        # Reduced as the cross-entropy is, so that the balance of the two ignores the shape.
        return (losses.sum(-1) if isinstance(teacher, GaussianMixture) else losses).mean()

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


def _parts(teacher: Prediction, student: Prediction) -> tuple[Tensor, Tensor]:
    """The disagreement with the student and the noise, averaged over the teacher's draws."""
    # A single draw has no spread of its own: all of its disagreement is with the student.
    if isinstance(teacher, GaussianMixture):
        mean, variance = (each.to(student.mean.device) for each in (teacher.mean, teacher.variance))
        spread = getattr(teacher, "epistemic_variance", torch.zeros_like(mean)).to(mean.device)
        disagreement, noise = (mean - student.mean).square() + spread, variance - spread
        # In units of the student's variance, so that the targets' own units drop out.
        return disagreement / student.variance, noise.clamp(min=0) / student.variance

    log_probs = student.log_probs
    probs, entropy = (each.to(log_probs.device) for each in (teacher.probs, teacher.entropy))
    spread = getattr(teacher, "mutual_information", torch.zeros_like(entropy)).to(probs.device)
    divergence = -(probs * log_probs.where(probs != 0, 0)).sum(-1) - entropy
    return divergence.clamp(min=0) + spread, entropy - spread


class _Regression(GaussianPrediction):
    """Knows how much of each output's variance is epistemic, but not how the outputs covary."""

    def __init__(self, mean: Tensor, epistemic_variance: Tensor, noise_variance: Tensor) -> None:
        super().__init__(mean, epistemic_variance, noise_variance, blocks=None)

    @property
    def covariance(self) -> Tensor:
        lacks("covariance", "a student treats each input alone. Predict with its teacher")

    def log_prob(self, y: Tensor) -> Tensor:
        return GaussianMixture.log_prob(self, y)
