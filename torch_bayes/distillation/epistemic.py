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

from ..data.labels import Labelling
from ..data.targets import Target
from ..likelihoods import Likelihood
from ..prediction import Prediction


class EpistemicShare(Likelihood):
    """Outputs that are a plain student's, and then the logits r of the epistemic shares.

    Args:
        plain: What the first outputs mean.
    """

    def __init__(self, plain: Likelihood) -> None:
        super().__init__()
        self.plain = plain

    @property
    def labelling(self) -> Labelling:
        return self.plain.labelling

    def loss(self, output: Tensor, target: Target) -> Tensor:
        return self.plain.loss(self.split(output)[0], target)

    def count_terms(self, target: Target, output_axes: int) -> Tensor:
        return self.plain.count_terms(target, output_axes)

    def predictive(self, output: Tensor) -> Prediction:
        first, logits = self.split(output)
        return self.plain.predictive(first).with_epistemic_share(logits)

    def cross_entropy(self, teacher: Prediction, output: Tensor) -> Tensor:
        """With the shares' loss, whose gradient goes to r alone."""
        is_classes = hasattr(teacher, "log_probs")
        self._check_shape(teacher, output, is_classes)
        first, logits = self.split(output)
        # Detached, or the student would bend its prediction to suit its shares.
        student = self.plain.predictive(first.detach())
        if is_classes:
            share_loss = _class_share_loss(teacher, student, logits.squeeze(-1))
        else:
            share_loss = _regression_share_loss(teacher, student, logits)
        return self.plain.cross_entropy(teacher, first) + share_loss

    def split(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """A plain student's outputs, and the shares' logits on a last axis."""
        axis, each = self.labelling.class_dim, self.plain.outputs_per_target
        shares = output.shape[axis] // (each + 1) if each else 1
        first, logits = output.split([output.shape[axis] - shares, shares], axis)
        return first, logits.movedim(axis, -1).to(torch.promote_types(logits.dtype, torch.float32))

    def _check_shape(self, teacher: Prediction, output: Tensor, is_classes: bool) -> None:
        each, axis = self.plain.outputs_per_target, self.labelling.class_dim
        shape = list(teacher.log_probs.shape if is_classes else teacher.mean.shape)
        if self.plain.squashing == "softmax":
            shape[axis] += 1
            layout = "the teacher's C logits and then one epistemic share"
        elif is_classes and each:
            # The probabilities of one label have no axis for labels, but the output does.
            shape = shape[:-1] if len(shape) > max(2, output.ndim) else [*shape[:-1], 1]
            shape[-1] *= 2
            layout = "the teacher's K logits and then K epistemic shares"
        elif each:
            shape[-1] *= each + 1
            layout = f"a plain student's {each}·D outputs and then D epistemic shares"
        else:  # The plain student's width is its family's own affair.
            return
        if output.shape != tuple(shape):
            raise ValueError(
                f"The student's output has shape {tuple(output.shape)}, but with epistemic=True it "
                f"needs {tuple(shape)}: {layout}. Give its last layer {shape[axis]} outputs."
            )


def _class_share_loss(teacher: Prediction, student: Prediction, logits: Tensor) -> Tensor:
    """−d·log σ(r) − a·log σ(−r). It is in nats, like the cross-entropy."""
    # A single draw has no spread of its own: all of its disagreement is with the student.
    spread = getattr(teacher, "mutual_information", 0)
    probs, noise = teacher.probs.to(logits.device), (teacher.entropy - spread).to(logits.device)
    total = -(probs * student.log_probs.where(probs != 0, 0)).sum(student.labelling.class_dim)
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
