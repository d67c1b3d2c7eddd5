"""The Laplace approximation, as users meet it."""

import copy
import warnings
from typing import Any, Literal, Self, overload

import torch
from torch import nn

from ..checks import as_count, as_real, as_seed
from ..data.batches import Forward, batches
from ..data.fingerprint import Fingerprint
from ..likelihoods import Likelihood
from ..likelihoods.fisher import with_curvature
from ..models import names
from ..models.names import Groups, Names
from ..prediction.base import NO_JOINT_CLASSES, Prediction
from ..priors import Prior
from ..progress import progress_bar
from ..samples import Samples
from ..storage.files import PathLike
from . import evidence, prior, storing, structures, symmetry
from .evidence import Evidence, Hyperparameters, Tuning
from .fitting import Fit, count_examples, cut, fit_curvature, noise_of, peek
from .linearisation import Plan
from .network import ONE_PASS_AT_A_TIME, Network
from .predictive import Predictor
from .prior import PriorPrecision, given_precision
from .probe import make_plan


class Laplace:
    """A Gaussian posterior about a trained network's weights w, and the evidence that it implies.

        p(θ | data) ≈ N(w, A⁻¹),   A = Σₙ Jₙᵀ·Λₙ·Jₙ + diag(α)

    Jₙ is the Jacobian of example n's outputs, Λₙ the Hessian of its negative log-likelihood in
    them, and α the prior precision. All work is done on a private copy of the model, in eval mode.

    Args:
        model: The trained network, in float32 or float64.
        likelihood: What its outputs mean. ``laplace.likelihood`` is a copy, whose own parameters
            stay at the values that they have.
        structure: ``"full"``; ``"kron"``, with two Kronecker factors for each Linear layer and
            convolution and the diagonal for other parameters; ``"diag"``; or ``"gram"``, which is
            ``"full"`` held by its rows, for fewer targets than weights. ``"dense"`` and
            ``"diagonal"`` are other spellings.
        subset: ``"all"``, ``"last_layer"``, or names of modules and parameters, with wildcards.
            Frozen parameters are left out.
        prior_precision: α, which is N·weight_decay for a mean loss. One number, or a dict from
            names to numbers or to tensors that broadcast. The first match wins. None is 1.
        prior: In its place, a ``tb.Prior`` of the model that is all zero-mean Gaussians.
        mc_samples: None sums the curvature exactly, with a backward pass for each output. A number
            estimates it with that many passes, which pays for hundreds of classes.
        seed: Fixes that estimate.
        forward: ``forward(model, x)``, in place of the default call.

    Example:
        >>> model, x = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [2.0], [3.0]])
        >>> _ = nn.init.constant_(model.weight, 11 / 15)
        >>> laplace = tb.Laplace(model, tb.Gaussian(1.0)).fit((x, torch.tensor([1.0, 2.0, 2.0])))
        >>> round(laplace.log_evidence(), 4), laplace.predict(4 * x[:1]).epistemic_variance
        (-4.5775, tensor([[1.0667]]))

    MacKay (1992), "A practical Bayesian framework for backpropagation networks".
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        *,
        structure: str = "kron",
        subset: Names = "all",
        prior_precision: PriorPrecision | None = None,
        prior: Prior | None = None,
        mc_samples: int | None = None,
        seed: int = 0,
        forward: Forward | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
        structure = structures.named(structure).name
        own = copy.deepcopy(with_curvature(likelihood)).requires_grad_(False)
        self.model, self._likelihood = model, own
        self._structure, self._subset = structure, names.as_names(subset, "subset")
        self._mc_samples = (
            None if mc_samples is None else as_count("mc_samples", mc_samples, least=1)
        )
        self._seed, self._forward = as_seed(seed), forward
        self._known = names.aliases(model)
        names.chosen(self._subset, self._known)
        self._fit: Fit | None = None
        self._symmetries = symmetry.Symmetries([])
        self._cached: tuple[Hyperparameters, Predictor] | None = None
        self.prior_precision = given_precision(prior, prior_precision, 1.0, model, self._subset)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_hidden_layers" in state:  # As release 0.1.0 pickled them.
            self._symmetries = symmetry.Symmetries(vars(self).pop("_hidden_layers"))

    def __repr__(self) -> str:
        state = "not fitted" if self._fit is None else f"{self._fit.plan.size:,} weights"
        return f"Laplace({self.likelihood}, structure={self.structure!r}, {state})"

    @property
    def structure(self) -> str:
        return self._structure

    @property
    def likelihood(self) -> Likelihood:
        """This approximation's own. A Gaussian's ``std`` may be set without fitting again."""
        return self._likelihood

    @property
    def prior_precision(self) -> Any:
        """α: a number, or a dict. It may be set without fitting again."""
        return self._prior_precision

    @prior_precision.setter
    def prior_precision(self, value: PriorPrecision) -> None:
        value = prior.checked_prior(value, self._known)
        if (fit := self._fit) is not None:
            self._resolved(value, self._known, fit.plan, fit.network)
        self._prior_precision, self.tuning = value, None

    @property
    def tuning(self) -> Tuning | None:
        """What ``optimize_hyperparameters`` reported for this fit, prior and noise, or None."""
        return self._tuning if self._tuned_noise == self._noise() else None

    @tuning.setter
    def tuning(self, value: Tuning | None) -> None:
        self._tuning, self._tuned_noise = value, self._noise()

    @property
    def parameter_names(self) -> list[str]:
        """The parameters that the posterior covers."""
        return list(self._fitted().plan.shapes)

    @property
    def is_partial(self) -> bool:
        """Whether the subset leaves out any trainable parameter."""
        return not set(self._known.values()) <= set(self.parameter_names)

    @property
    def fingerprint(self) -> Fingerprint:
        """Hashes of the data, whatever their order, for ``compare_models``."""
        return self._fitted().fingerprint

    def fit(
        self, data: Any, *, batch_size: int | None = None, progress: bool | None = None
    ) -> Self:
        """Sum the curvature at the model's present weights. On an error an earlier fit stays.

        Args:
            data: The training set, as one batch or an iterable of batches. It is read once.
            batch_size: The most rows to run at once. Large batches are cut to fit in any case.
            progress: Whether to show a progress bar. None shows it for long fits in a terminal.
        """
        known, (first, placed) = names.aliases(self.model), peek(data, self.likelihood)
        first, structure = next(batches(first, batch_size)), structures.named(self.structure)
        network = Network(self.model, self.likelihood.calling(self._forward))
        chosen, last_layer = names.chosen(self._subset, known), self._subset == "last_layer"
        with (
            network.differentiating(),
            progress_bar("curvature", "examples", progress, count_examples(data)) as bar,
        ):
            plan, calls = make_plan(network, self.model, chosen, last_layer, first)
            stream = cut(placed, network.check_for_slips(self.likelihood, first), batch_size)
            self._resolved(self.prior_precision, known, plan, network)
            structure.warn_of_losses(plan.blocks, network.model)
            symmetries = symmetry.Symmetries.of(network, plan, calls, first)
            settings = (structure, self.likelihood, stream, self._mc_samples, self._seed)
            fit = fit_curvature(network, plan, *settings, bar)
        self._fit, self._known, self._symmetries, self._cached = fit, known, symmetries, None
        self.tuning = None
        return self

    @overload
    def log_evidence(self, *, parts: Literal[False] = False) -> float: ...
    @overload
    def log_evidence(self, *, parts: Literal[True]) -> Evidence: ...
    def log_evidence(self, *, parts: bool = False) -> float | Evidence:
        """log p(data | α, β) ≈ log p(data | w) − ½·Σ α·w² − ½·log|A| + ½·Σ log α, for this mode.

        With ``parts``, an ``Evidence`` gives the fit and the Occam factor too.
        """
        found = evidence.assess(self._fitted(), self._hyperparameters()).evidence
        return found if parts else found.log_evidence

    @overload
    def effective_parameters(self) -> float: ...
    @overload
    def effective_parameters(self, groups: Groups) -> dict[str, float]: ...
    def effective_parameters(self, groups: Groups | None = None) -> float | dict[str, float]:
        """γ = Σ λᵢ/(λᵢ + α), the number of weights that the data determine.

        With ``groups``, as for ``optimize_hyperparameters``, each group's share by its name.
        """
        fit = self._fitted()
        made = prior.make_groups(
            "all" if groups is None else groups, False, self._known, fit.plan.shapes
        )
        gammas = evidence.assess(fit, self._hyperparameters()).gammas
        shares = {group.label: float(group.total(gammas)) for group in made}
        return shares["all"] if groups is None else shares

    def log_mode_count(self) -> float:
        """log Π H!·2^H over hidden layers of H distinct, non-zero units; 2^H only for odd units."""
        fit = self._fitted()
        layers = self._symmetries.layers(fit.network, fit.plan)
        return symmetry.log_mode_count(fit.network, fit.plan, layers)

    def optimize_hyperparameters(
        self,
        *,
        groups: Groups = "tensor",
        noise: bool = True,
        relevance: Names | bool = False,
        tolerance: float = 1e-6,
        max_iterations: int = 300,
    ) -> Tuning:
        """Maximise the evidence at these weights: α ← γ/‖w‖², 1/β ← Σ(y − t)²/(N − γ).

        ``prior_precision`` becomes a number for ``groups="all"``, and else a dict by parameter.

        Args:
            groups: What shares an α: ``"all"``, ``"layer"``, ``"tensor"``, or a dict from labels to
                names. A parameter is in the first group that names it; in none, it keeps its α.
            noise: Whether to tune a Gaussian's ``std``: one, or each output's, as it was given.
            relevance: Layers whose weights get an α for each input. True is the first layer.
            tolerance: The relative change below which the iteration has converged.
            max_iterations: After this many it warns, and keeps what it has reached.
        """
        fit, hyper = self._fitted(), self._hyperparameters()
        made = prior.make_groups(groups, relevance, self._known, fit.plan.shapes)
        tolerance = as_real("tolerance", tolerance, positive=True)
        max_iterations = as_count("max_iterations", max_iterations, least=1)
        if noise and hyper.std is not None and hyper.std.numel() > fit.parts:
            warnings.warn(
                "The curvature is held as one sum over the outputs, for its size or because of "
                "mc_samples, so their noise levels are tuned by one common factor.",
                stacklevel=2,
            )
        if not made and not (noise and hyper.std is not None):
            raise ValueError("There is nothing to tune: groups is empty, and the noise is fixed.")
        hyper, tuning = evidence.tune(fit, hyper, made, noise, tolerance, max_iterations)
        single = groups == "all" and not relevance
        self.prior_precision = (
            tuning.prior_precision["all"] if single else prior.as_given(hyper.precisions)
        )
        if hyper.std is not None:
            self.likelihood.std = hyper.std
        self.tuning = tuning
        if not tuning.converged:
            warnings.warn(
                f"The hyperparameters have not converged in {tuning.iterations} iterations. Raise "
                "max_iterations; or pass noise=False, if the network fits its data perfectly.",
                stacklevel=2,
            )
        return tuning

    def predict(
        self,
        x: Any,
        *,
        differentiable: bool = False,
        joint: bool = False,
        link: str = "probit",
        draws: int = 256,
        seed: int = 0,
        batch_size: int | None = None,
        forward: Forward | None = None,
    ) -> Prediction:
        """The linearised predictive, in which the outputs are N(f(x, w), J·A⁻¹·Jᵀ).

        w are the weights at ``fit``. If the model has been trained on since, it warns.

        Args:
            x: One batch, or an iterable of batches. Targets in it are ignored.
            differentiable: Whether gradients pass to ``x``.
            joint: For regression, adds ``covariance`` over the inputs and ``sample_functions``.
            link: For classes, ``"probit"`` divides each logit by √(1 + π·variance/8), and
                ``"monte_carlo"`` averages over draws, with the logits' correlations.
            draws: The draws for that, for ``mutual_information`` under either link, and for the
                mixture that any other likelihood but a Gaussian one gives.
            seed: Fixes the draws.
            batch_size, forward: As for ``fit`` and the constructor.
        """
        if link not in ("probit", "monte_carlo"):
            raise ValueError(f'link must be "probit" or "monte_carlo", but is {link!r}.')
        draws, seed = as_count("draws", draws, least=2), as_seed(seed)
        predictor = self._predictor(self._fitted(may_be_stale=True))
        predictor = predictor.with_forward(forward and self.likelihood.calling(forward))
        shared = (x, self.likelihood, batch_size, differentiable)
        with predictor.network.differentiating(), torch.set_grad_enabled(differentiable):
            if self.likelihood.offers("noise_under"):
                return predictor.regress(*shared, joint)
            if joint and self.likelihood.squashing:
                raise ValueError(NO_JOINT_CLASSES)
            probit = link == "probit" and self.likelihood.squashing is not None
            return predictor.average(*shared, joint, probit=probit, draws=draws, seed=seed)

    def sample(
        self, n: int, *, seed: int | None = None, directory: PathLike | None = None
    ) -> Samples:
        """``n`` draws of the weights from N(w, A⁻¹), on a copy of the model.

        They predict through the network itself, which for a deep one is often far worse than
        ``predict``: the Gaussian is wide in directions where only the linearised network is flat.

        Args:
            n: The number of draws.
            seed: None draws one from torch's global generator.
            directory: An empty directory for the draws, if they do not fit in memory.
        """
        n, predictor = as_count("n", n, least=1), self._predictor(self._fitted())
        with predictor.network.differentiating():
            return predictor.sample(self.model, self.likelihood, n, as_seed(seed), directory)

    def save(self, path: PathLike) -> None:
        """Write curvature and hyperparameters, but not the weights, to a safetensors file."""
        fit, hyper = self._fitted(), self._hyperparameters()
        given = self.likelihood, self.structure, self._subset, self.prior_precision
        settings = storing.FitSettings(
            *given, self._mc_samples, self._seed, self._symmetries, self.tuning
        )
        storing.save(path, fit, settings, hyper, has_forward=self._forward is not None)

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        path: PathLike,
        model: nn.Module,
        likelihood: Likelihood | None = None,
        *,
        forward: Forward | None = None,
    ) -> Self:
        """Open a file from ``save``, for a model that holds the weights that were fitted.

        ``likelihood`` is needed only if no file can hold it, as with ``tb.FromDistribution``.
        """
        fit, saved = storing.load(path, model, likelihood, forward)
        self = cls.__new__(cls)
        self.model, self._likelihood, self._forward = model, saved.likelihood, forward
        self._structure, self._subset = saved.structure, saved.subset
        self._mc_samples, self._seed = saved.mc_samples, saved.seed
        self._known, self._fit, self._cached = names.aliases(model, fit.plan.shapes), fit, None
        self._symmetries, self.prior_precision = saved.symmetries, saved.prior_precision
        self.tuning = saved.tuning
        return self

    def _noise(self) -> object:
        std = noise_of(self.likelihood)
        return None if std is None else std.tolist()

    def _fitted(self, *, may_be_stale: bool = False) -> Fit:
        if self._fit is None:
            raise RuntimeError(
                "This Laplace approximation is not fitted yet: call fit(data) first."
            )
        if (name := self._fit.network.change_in(self.model)) is not None:
            changed = "The model's weights have changed since fit"
            fix = "Call fit again, or load the earlier weights back."
            if not may_be_stale:
                raise RuntimeError(
                    f"{changed} ({name} has), so the curvature no longer belongs to them. {fix}"
                )
            warnings.warn(
                f"{changed}: this is the prediction of those that it had then. {fix}", stacklevel=3
            )
        return self._fit

    def _hyperparameters(self) -> Hyperparameters:
        fit = self._fit
        assert fit is not None
        precisions = self._resolved(self.prior_precision, self._known, fit.plan, fit.network)
        return Hyperparameters(precisions, noise_of(self.likelihood))

    def _resolved(
        self, value: PriorPrecision, known: dict[str, str], plan: Plan, network: Network
    ) -> prior.Precisions:
        precisions = prior.by_parameter(value, known, plan.shapes, network.device)
        structures.named(self.structure).check_prior(plan.blocks, precisions)
        return precisions

    def _predictor(self, fit: Fit) -> Predictor:
        with ONE_PASS_AT_A_TIME:
            hyper = self._hyperparameters()
            if self._cached is None or self._cached[0].distance(hyper) > 0:
                self._cached = None  # Frees the old bases before the new ones are made.
                self._cached = hyper, Predictor.of(fit, hyper)
            return self._cached[1]
