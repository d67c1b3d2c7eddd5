"""Where release 0.1.0 kept what has moved since, for its pickles and for imports by module."""

import sys

from .compiling import objective, plan, replay, tracing
from .data import batches, feed, fingerprint
from .diagnostics import readings
from .distillation import blocks, epistemic
from .distributed import ranks
from .infinite import predictive
from .laplace import gaussian as weight_gaussian
from .laplace import links
from .laplace import predictive as laplace_predictive
from .prediction import averaging, gaussian
from .storage import checkpoints

_MODULES = {
    "batches": batches,
    "checkpoints": checkpoints,
    "feed": feed,
    "fingerprint": fingerprint,
    "gaussian_prediction": gaussian,
    "ranks": ranks,
    "running.compiling": tracing,
    "running.objective": objective,
    "running.plan": plan,
    "running.replay": replay,
    "samples.averaging": averaging,
}
sys.modules.update({f"torch_bayes.{name}": module for name, module in _MODULES.items()})
vars(blocks)["Student"] = blocks.Learner
vars(epistemic)["_Regression"] = gaussian.SplitGaussian
vars(plan)["Plan"] = plan.StepPlan
vars(predictive)["Fit"] = predictive.ProcessFit
vars(readings)["Reader"] = readings.ChainReader
vars(laplace_predictive).update(
    Predictor=weight_gaussian.WeightGaussian,
    _WithoutDraws=links.WithoutDraws,
    _blocks=vars(links)["_blocks"],
)
