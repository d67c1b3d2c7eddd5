"""Counts what the transitions report, and warns of a chain that is not working."""

import warnings
from typing import NamedTuple

from ..groups import Group
from .transition import Transition

_REPORTS = (25, 100, 1000, 10_000, 100_000)


class Totals(NamedTuple):
    steps: int = 0
    acceptance: float = 0.0
    accepted: int = 0
    diverged: int = 0
    #: The NUTS trajectories that the depth limit cut short.
    saturated: int = 0

    def including(self, transition: Transition, settings: Group) -> "Totals":
        saturated = transition.tree_depth == settings.get("max_depth")
        return Totals(
            self.steps + 1,
            self.acceptance + transition.acceptance,
            self.accepted + transition.accepted,
            self.diverged + transition.diverged,
            self.saturated + saturated,
        )


def warn_if_ill(totals: Totals, settings: Group) -> None:
    if (steps := totals.steps) not in _REPORTS:
        return
    if settings["warmup"]:
        fix = "Raise target_acceptance for a shorter step, or lengthen the warm-up."
    else:
        fix = "Lower lr, or pass warmup=1000 to have it found."
    follows_gradients = "num_leapfrog" in settings or "max_depth" in settings
    if not totals.accepted and totals.acceptance < 0.01 * steps:
        problem = f"The chain has accepted nothing in {steps} steps, so its draws are all the same."
    elif follows_gradients and totals.diverged > 0.1 * steps:
        problem = (
            f"{totals.diverged} of {steps} trajectories diverged or left the support, so the chain "
            "may be missing a region. A bounded parameter is best sampled through a transform."
        )
    elif totals.saturated > steps / 2:
        problem = f"{totals.saturated} of {steps} trajectories were cut short at max_depth."
        fix = "The draws are right but mix slowly: raise max_depth, or lengthen the warm-up."
    else:
        return
    warnings.warn(f"{problem} {fix}", stacklevel=5)
