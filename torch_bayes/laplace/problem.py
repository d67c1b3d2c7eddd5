"""What both ways of training by the evidence work on."""

import copy
import dataclasses
from typing import Any

from ..batches import batches
from ..likelihoods import Likelihood
from .evidence import Hyperparameters, assess, reestimated
from .fitting import Fit, fit_curvature
from .linearisation import Plan
from .network import Network
from .prior import Group


@dataclasses.dataclass
class Problem:
    """Training leaves its result in ``network``."""

    network: Network
    plan: Plan
    structure: str
    likelihood: Likelihood
    data: Any
    examples: int
    groups: list[Group]
    noise: bool

    def likelihood_at(self, hyper: Hyperparameters) -> Likelihood:
        likelihood = copy.deepcopy(self.likelihood)
        if hyper.std is not None:
            likelihood.std = hyper.std
        return likelihood

    def fit(self, hyper: Hyperparameters, mc_samples: int | None = None, seed: int = 0) -> Fit:
        arguments = (self.structure, self.likelihood_at(hyper), batches(self.data))
        return fit_curvature(self.network, self.plan, *arguments, mc_samples=mc_samples, seed=seed)

    def loosened(self, fit: Fit, hyper: Hyperparameters) -> Hyperparameters:
        """For the warm-up: α may fall, as targets on a large scale need, but nothing may rise."""
        proposal, _ = reestimated(fit, hyper, assess(fit, hyper, self.groups), self.groups, False)
        pairs = proposal.precisions.items()
        return hyper._replace(precisions={n: a.minimum(hyper.precisions[n]) for n, a in pairs})
