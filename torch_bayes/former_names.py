"""Where release 0.1.0 kept what has moved since, for its pickles and for imports by module."""

import sys

from .data import fingerprint
from .distillation import epistemic
from .infinite import predictive
from .prediction import gaussian
from .storage import checkpoints

sys.modules["torch_bayes.checkpoints"] = checkpoints
sys.modules["torch_bayes.fingerprint"] = fingerprint
sys.modules["torch_bayes.gaussian_prediction"] = gaussian
vars(predictive)["Fit"] = predictive.ProcessFit
vars(epistemic)["_Regression"] = gaussian.SplitGaussian
