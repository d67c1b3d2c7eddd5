"""The methods of regression besides ``auto``. From scaled training rows, each gives a predictor."""

import dataclasses
import functools
import math
import warnings

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import torch_bayes as tb

from . import chains
from .model import HIDDEN, Data

METHODS = ("sgd", "sgld", "sghmc", "hmc", "laplace", "gp", "student")
MOST_TRAINING_ROWS = {"gp": 10_000, "hmc": 20_000}
_ROWS_TO_TUNE_A_GP, _MOST_INPUTS_FOR_RELEVANCE = 700, 30
_DECAYS = (0.1, 1.0, 10.0)  # SGD's weight decay, times the number of rows.


@dataclasses.dataclass
class OneNetwork:
    model: nn.Module
    likelihood: tb.Likelihood

    def predict(self, x: Tensor) -> tb.Prediction:
        return tb.predict(self.model, x, self.likelihood)


@dataclasses.dataclass
class Methods:
    """On one training set. ``effort`` multiplies every method's steps."""

    data: Data
    effort: float
    seed: int

    def fit(self, name: str) -> tb.Posterior | OneNetwork:
        """The result is the same whichever methods came before."""
        torch.manual_seed(self.seed)
        return getattr(self, name)()

    def sgd(self) -> OneNetwork:
        """The baseline: one network, whose weight decay and noise level a held-back tenth sets."""
        x, y = self.data
        held, used = torch.randperm(len(x)).tensor_split([max(2, len(x) // 10)])
        models = [self._trained((x[used], y[used]), decay) for decay in _DECAYS]
        errors = [nn.functional.mse_loss(model(x[held]), y[held]).sqrt().item() for model in models]
        noise = min(errors)
        return OneNetwork(models[errors.index(noise)], tb.Gaussian(max(noise, 1e-3)))

    def sgld(self) -> tb.Samples:
        return self._sgld_samples

    def sghmc(self) -> tb.Samples:
        return chains.cyclical(chains.SGHMC, self.data, self.effort)

    def hmc(self) -> tb.Samples:
        return chains.exact(self.data, self.effort)

    def laplace(self) -> tb.Laplace:
        """The evidence sets the prior and one noise level as the network trains."""
        model, (rows, inputs) = self._network(nn.Tanh()), self.data[0].shape
        weights = HIDDEN * (inputs + 2)
        is_small = rows * weights * min(rows, weights) < 3e9
        return tb.train_with_evidence(
            model,
            tb.Gaussian(1.0),
            self.data,
            structure=("gram" if rows < weights else "full") if is_small else "kron",
            steps=self._steps(60 if is_small else 4000),
            progress=False,
        )

    def gp(self) -> tb.InfiniteNetwork:
        """The hidden layer made infinite, with scales set by the evidence of some of the rows."""
        (x, y), rows = self.data, torch.randperm(len(self.data[0]))[:_ROWS_TO_TUNE_A_GP]
        gp = tb.InfiniteNetwork(tb.Prior.width_scaled(self._network(tb.Erf())))
        gp.fit((x[rows], y[rows]), tb.Gaussian(0.3))
        with warnings.catch_warnings():  # The last iterations would change little.
            warnings.filterwarnings("ignore", "The scales have not converged")
            gp.optimize_hyperparameters(
                relevance=x.shape[1] <= _MOST_INPUTS_FOR_RELEVANCE, max_iterations=self._steps(40)
            )
        assert gp.likelihood is not None
        return gp.fit(self.data, gp.likelihood)

    def student(self) -> tb.Student:
        """One network that learns the Student's t nearest to SGLD's mixture, around the rows."""
        teacher, steps = self._sgld_samples, self._steps(1500)
        torch.manual_seed(self.seed)
        student = self._network(nn.Tanh(), outputs=2)
        optimizer = torch.optim.Adam(student.parameters(), 0.03, betas=(0.9, 0.99))
        distiller = tb.Distiller.from_posterior(
            teacher,
            student,
            optimizer,
            student_inputs=tb.NoisyInputs(0.2),
            draws=4,
            student_scheduler=CosineAnnealingLR(optimizer, steps),
        )
        return distiller.fit(self.data[0], steps=steps, batch_size=512, progress=False).posterior

    @functools.cached_property
    def _sgld_samples(self) -> tb.Samples:
        return chains.cyclical(chains.SGLD, self.data, self.effort)

    def _trained(self, data: Data, decay: float) -> nn.Module:
        (x, y), model, steps = data, self._network(nn.Tanh()), self._steps(4000)
        optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9, weight_decay=decay / len(x))
        scheduler = CosineAnnealingLR(optimizer, steps)
        for rows in torch.randint(len(x), (steps, 64)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        return model

    def _network(self, units: nn.Module, outputs: int = 1) -> nn.Module:
        inputs = self.data[0].shape[1]
        return nn.Sequential(nn.Linear(inputs, HIDDEN), units, nn.Linear(HIDDEN, outputs))

    def _steps(self, usual: int) -> int:
        return math.ceil(self.effort * usual)
