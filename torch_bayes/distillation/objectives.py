"""What the student minimises: the cross-entropy from the teacher's prediction to its own.

That is linear in the teacher's distribution, so its mean over draws is the cross-entropy from the
posterior predictive, and one draw a step gives an unbiased gradient.
"""

from torch import Tensor

from ..likelihoods import Gaussian, HeteroscedasticGaussian, Likelihood
from ..prediction import GaussianMixture, Prediction
from .epistemic import EpistemicShare


def student_likelihood(teacher_likelihood: Likelihood, epistemic: bool) -> Likelihood:
    """A regression student outputs variances too; a classifier outputs what its teacher does."""
    # Not a subclass of the teacher's, whose predictive would differ from what cross_entropy trains.
    is_gaussian = isinstance(teacher_likelihood, Gaussian | HeteroscedasticGaussian)
    plain = HeteroscedasticGaussian() if is_gaussian else teacher_likelihood
    return EpistemicShare(plain) if epistemic else plain


def student_loss(teacher: Prediction, output: Tensor, likelihood: Likelihood) -> Tensor:
    """The cross-entropy, plus the loss of the epistemic shares if the student has those."""
    if not isinstance(likelihood, EpistemicShare):
        return cross_entropy(teacher, output, likelihood)
    share_loss = likelihood.share_loss(teacher, output)
    return cross_entropy(teacher, likelihood.split(output)[0], likelihood.plain) + share_loss


def cross_entropy(teacher: Prediction, output: Tensor, likelihood: Likelihood) -> Tensor:
    """−Σ p·log q for classes; ½·(s + exp(−s)·((mean − m)² + variance)) for regression."""
    if isinstance(teacher, GaussianMixture):
        mean, variance = teacher.mean.to(output.device), teacher.variance.to(output.device)
        if output.shape != (expected := (*mean.shape[:-1], 2 * mean.shape[-1])):
            raise ValueError(
                f"The student's output has shape {tuple(output.shape)}, but needs {expected}: for "
                "regression, the teacher's D means and then D log variances. For D epistemic "
                "shares after those, pass epistemic=True."
            )
        own_mean, log_variance = HeteroscedasticGaussian.split(output)
        squared_error = (mean - own_mean).square() + variance
        return 0.5 * (log_variance + (-log_variance).exp() * squared_error).sum(-1).mean()

    probs, log_probs = teacher.probs.to(output.device), likelihood.predictive(output).log_probs
    if log_probs.shape != probs.shape:
        raise ValueError(
            f"The student's probabilities have shape {tuple(log_probs.shape)}, but the teacher's "
            f"have {tuple(probs.shape)}. Give the student as many outputs as the teacher, or for "
            "an epistemic share after those pass epistemic=True."
        )
    # A class that both rule out, with a logit of −∞, adds nothing.
    return -(probs * log_probs.where(probs != 0, 0)).sum(-1).mean()
