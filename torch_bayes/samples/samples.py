"""A store of posterior draws, and the model average over them."""

import contextlib
import json
import operator
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..batches import Forward, call_model
from ..checks import DivergenceError, as_count, as_real, check_fits, divergence_message
from ..files import PathLike
from ..likelihoods import Likelihood, checked_likelihood
from ..predicting import concatenate, join, over_batches
from ..prediction import Prediction
from . import exporting, stores
from .averaging import Average, finite_average
from .collecting import Chain, Report, Thinning, identity, sampled_precisions, watching
from .ledger import Draw, Ledger
from .snapshots import PRIOR, Snapshot, Subject, stored_likelihood


class Samples:
    """Posterior draws θₛ with weights wₛ, which predict by averaging:

        p(y | x, data) ≈ Σₛ wₛ·p(y | x, θₛ) / Σₛ wₛ

    Each draw keeps its own parameters, buffers and noise level. ``samples[i]`` is a state dict.

    Args:
        model: The network that the sampler moves. Predicting leaves it unchanged.
        likelihood: What its outputs mean.
        directory: Keeps draws on disk, with flat memory. An existing directory reopens.
        max_samples: Keeps at most this many draws, spread over the whole run. The weight of a
            dropped draw goes to its neighbours.
        forward: ``forward(model, x)``, in place of the default call in every prediction.

    Example:
        >>> model, x, y = nn.Linear(2, 1), torch.randn(30, 2), torch.randn(30)
        >>> sampler = tb.SGLD(model.parameters(), 0.1, num_data=30, prior_precision=1.0)
        >>> samples = tb.Samples(model, tb.Gaussian(1.0))
        >>> with samples.collect(sampler, burn_in=10, every=5):
        ...     for _ in range(50):
        ...         sampler.zero_grad()
        ...         samples.likelihood.loss(model(x), y).backward()
        ...         sampler.step()
        >>> len(samples), samples.predict(x).epistemic_variance.shape
        (8, torch.Size([30, 1]))

    Welling and Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics".
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | None = None,
        *,
        directory: PathLike | None = None,
        max_samples: int | None = None,
        forward: Forward | None = None,
    ) -> None:
        self._subject = Subject(model, likelihood)
        if max_samples is not None:
            max_samples = as_count("max_samples", max_samples, least=1)
        self.max_samples, self.forward = max_samples, forward
        self._ledger = Ledger()
        self._store: stores.Store = stores.MemoryStore()
        self._collecting: set[int] = set()
        if directory is not None:
            self._reopen(stores.DirectoryStore(directory))

    @property
    def model(self) -> nn.Module:
        return self._subject.model

    @property
    def likelihood(self) -> Likelihood | None:
        return self._subject.likelihood

    @property
    def weights(self) -> Tensor:
        """Each draw's weight, in float64 and not normalised."""
        return torch.tensor(self._ledger.weights(), dtype=torch.float64)

    @property
    def chains(self) -> list[int]:
        """Each draw's chain. Draws are in order of chain, and then of time."""
        return [draw.chain for draw in self._ledger.draws()]

    @property
    def steps(self) -> list[int | None]:
        """Each draw's sampler step, or None if it came from ``add``."""
        return [draw.step for draw in self._ledger.draws()]

    def __len__(self) -> int:
        return len(self._ledger)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no draw {index}: these Samples hold {len(self)}.")
        snapshot = self._store.read(self._ledger.draws()[index])
        state = self.model.state_dict()  # With any extra state, so that the model can load it.
        state.update(self._subject.as_state_dict({name: t.clone() for name, t in snapshot.items()}))
        return state

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Samples(draws={len(self)}, chains={len(self._ledger.chains)})"

    def add(self, *, weight: float = 1.0, chain: int = 0) -> None:
        """Store the model's parameters and buffers as they are now."""
        weight, chain = as_real("weight", weight, positive=True), as_count("chain", chain)
        self._take(self._ledger.next_draw(chain, weight), {})
        last = self._ledger.last_collected(chain)
        if weight == 1 and last is not None and last.weight != 1:
            warnings.warn(
                f"This draw weighs 1, beside others that weigh their step ({last.weight:g}). "
                "Pass weight=sampler.draw_weight.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def collect(
        self, sampler: Chain, *, burn_in: int = 0, every: int = 1, chain: int = 0
    ) -> Iterator[Self]:
        """Store a draw at steps burn_in + every, burn_in + 2·every, …, weighted by its step size.

        Steps are the sampler's own count, so entering again continues. After a checkpoint is
        loaded, the draws past its step are replaced. Another run's draws are refused.
        """
        thinning, chain = Thinning(sampler, self.model, burn_in, every), as_count("chain", chain)
        if chain in self._collecting:
            raise ValueError(f"Chain {chain} is already being collected: pass another chain=.")
        self._ledger.check_same_run(chain, *identity(sampler))

        def rewind(step: int) -> None:
            self._ledger.check_same_run(chain, *identity(sampler))
            self.discard_after(step, chain=chain)

        def take(step: int) -> None:
            draw = self._ledger.next_draw(chain, sampler.draw_weight, step, *identity(sampler))
            draw = draw._replace(statistics=json.dumps(sampler.statistics))
            self._take(draw, sampled_precisions(sampler))

        self._collecting.add(chain)
        try:
            with watching(thinning, rewind, take):
                yield self
        finally:
            self._collecting.remove(chain)

    def record(self, stacks: Snapshot, reports: dict[int, Report], step: int, origin: int) -> None:
        """For ``tb.sample``: a draw of each chain that reports, from its row of ``stacks``."""
        live, description = self._subject.tensors(), self._subject.description()
        on_host = {name: stacks.get(name, tensor).detach().cpu() for name, tensor in live.items()}
        for chain, (run, weight, statistics, precisions) in reports.items():
            snapshot = {name: t[chain] if name in stacks else t for name, t in on_host.items()}
            draw = self._ledger.next_draw(chain, weight, step, run, origin)
            draw = draw._replace(statistics=json.dumps(statistics))
            self._write(draw, snapshot | precisions, description)

    def discard_after(self, step: int, *, chain: int = 0) -> None:
        """Delete a chain's draws from after a sampler step, such as those of a diverging end."""
        for draw in reversed(self._ledger.rewind(chain, as_count("step", step))):
            self._drop(draw)

    def predict(
        self,
        x: Any,
        likelihood: Likelihood | None = None,
        *,
        differentiable: bool = False,
        joint: bool = False,
        batch_size: int | None = None,
        forward: Forward | None = None,
    ) -> Prediction:
        """The weighted average of the draws' predictions. The arguments are ``tb.predict``'s.

        For regression, ``joint=True`` adds ``covariance`` and ``sample_functions``.
        """
        draws, weights, run = self._draws(), self._ledger.weights(), self._subject.runner()
        if likelihood is None and self.likelihood is None:
            raise ValueError(
                "These Samples have no likelihood: pass one, as in predict(x, tb.Categorical())."
            )
        used = checked_likelihood(self.likelihood if likelihood is None else likelihood)

        def predict_batch(inputs: Any) -> Prediction:
            def predict_draw() -> Prediction:
                return used.predictive(self._output(inputs, forward))

            average = Average(expected=len(draws))
            for draw, weight in zip(draws, weights, strict=True):
                snapshot = self._store.read(draw)
                if likelihood is not None:  # It counts as given, even if it is our own object.
                    snapshot = {k: t for k, t in snapshot.items() if k.startswith("model.")}
                average.add(run(snapshot, predict_draw), weight)
            return average.result()

        parts = over_batches(predict_batch, self.model, x, batch_size, differentiable)
        return finite_average(join(parts, joint=joint))

    def outputs(
        self,
        x: Any,
        *,
        differentiable: bool = False,
        batch_size: int | None = None,
        forward: Forward | None = None,
    ) -> Tensor:
        """The network's outputs under each draw, in eval mode: (draw, n, …)."""
        draws, run = self._draws(), self._subject.runner()

        def run_batch(inputs: Any) -> Tensor:
            outputs = []
            for draw in draws:
                output = run(self._store.read(draw), lambda: self._output(inputs, forward))
                check_fits(len(draws) * output.nbytes, "The outputs", "Pass fewer inputs.")
                outputs.append(output)
            return torch.stack(outputs)

        return concatenate(over_batches(run_batch, self.model, x, batch_size, differentiable), 1)

    def stack(self, *, trim: bool = False) -> dict[str, Tensor]:
        """Each tensor of the state dict, with shape (chain, draw, …).

        With ``trim``, longer chains lose their first draws to match the shortest.
        """
        chains = exporting.even_chains(self._draws(), trim)
        return self._subject.as_state_dict(exporting.stacked(chains, self._read))

    def to_arviz(self, *, trim: bool = False) -> Any:
        """The draws, sampled precisions and the sampler's statistics, as ArviZ's own container."""
        chains = exporting.even_chains(self._draws(), trim)
        return exporting.to_arviz(self._subject, chains, self._read)

    def subset(self, count: int, *, generator: torch.Generator | None = None) -> "Samples":
        """At most ``count`` draws, spread over the run, whose average is unbiased for this one's.

        This is systematic resampling, with one number from ``generator`` or the global one.
        """
        draws, count = self._draws(), as_count("count", count, least=1)
        edges = self.weights.cumsum(0)
        offset = torch.rand((), dtype=torch.float64, generator=generator)
        points = (torch.arange(count) + offset) / count * edges[-1]
        rows, repeats = torch.searchsorted(edges[:-1], points, right=True).unique(
            return_counts=True
        )
        subset = Samples(self.model, self.likelihood, forward=self.forward)
        for row, weight in zip(rows.tolist(), repeats.tolist(), strict=True):
            draw = subset._ledger.next_draw(draws[row].chain, float(weight))
            subset._put(draw, self._store.read(draws[row]))
        return subset

    def save(self, path: PathLike) -> None:
        """Write all draws, their weights and the likelihood to one safetensors file."""
        stores.save(path, self._draws(), self._read, self._subject.description())

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: nn.Module,
        likelihood: Likelihood | None = None,
        *,
        directory: PathLike | None = None,
        forward: Forward | None = None,
    ) -> Self:
        """Open a file from ``save``, or a directory of draws.

        Args:
            path: The file or directory.
            model: A network of the same architecture. Its own weights are neither used nor changed.
            likelihood: Needed only for a class of your own, or if none was saved. A draw that has
                its own noise level keeps it; to override that, pass a likelihood to ``predict``.
            directory: An empty directory to copy the draws to, if they do not fit in memory.
            forward: As for the constructor. A file cannot hold it.
        """
        if Path(path).is_dir():
            opened = cls(model, likelihood, directory=path, forward=forward)
            if not len(opened):
                raise ValueError(f"{path} holds no draws. Is it the directory that Samples had?")
            return opened if directory is None else cls.merge([opened], directory=directory)
        samples = cls(model, likelihood, directory=directory, forward=forward)
        samples._check_empty(directory)
        with stores.open_saved(path) as (draws, read, description):
            samples._adopt(description, read(draws[-1]), path)
            samples._store.reserve(len(draws), read(draws[0]))
            for draw in draws:
                samples._put(draw, read(draw))
        return samples

    @classmethod
    def merge(cls, parts: Iterable["Samples"], *, directory: PathLike | None = None) -> Self:
        """The draws of several ``Samples`` of one architecture, with their weights.

        A chain whose number is taken gets the next free one. The result is in memory, or in the
        empty ``directory``.
        """
        parts = list(parts)
        if not parts or not all(isinstance(part, Samples) for part in parts):
            raise ValueError("merge takes a list of one or more Samples.")
        likelihood = next((part.likelihood for part in parts if part.likelihood is not None), None)
        forward = next((part.forward for part in parts if part.forward is not None), None)
        merged = cls(parts[0].model, likelihood, directory=directory, forward=forward)
        merged._check_empty(directory)
        for index, part in enumerate(parts):
            merged._subject.check_matches(part._subject.description(), f"Part {index}")
        merged._store.reserve(sum(map(len, parts)), merged._subject.tensors())
        for part in parts:
            for chain, draws in sorted(part._ledger.chains.items()):
                taken = merged._ledger.chains
                number = max(taken) + 1 if chain in taken else chain
                for draw in draws:
                    merged._put(draw._replace(chain=number), part._read(draw))
        return merged

    def _check_empty(self, directory: PathLike | None) -> None:
        if len(self):
            raise ValueError(f"{directory} already holds draws: give an empty directory.")

    def _reopen(self, store: stores.DirectoryStore) -> None:
        draws, checked = [], None
        for draw, metadata in store.scan():
            if (description := (metadata["model"], metadata["likelihood"])) != checked:
                self._adopt(metadata, store.read(draw), store.directory)
                checked = description
            draws.append(draw)
        if self.max_samples is not None and len(draws) > self.max_samples:
            raise ValueError(
                f"{store.directory} holds {len(draws)} draws, and max_samples={self.max_samples} "
                "would delete some. Raise it, or take samples.subset(count)."
            )
        self._store, self._ledger = store, Ledger(draws)

    def _adopt(self, description: stores.Description, snapshot: Snapshot, source: object) -> None:
        if self.likelihood is None:
            self._subject.likelihood = stored_likelihood(description["likelihood"], snapshot)
        self._subject.check_matches(description, source)

    def _output(self, inputs: Any, forward: Forward | None) -> Tensor:
        return call_model(self.model, inputs, self.forward if forward is None else forward)

    def _draws(self) -> list[Draw]:
        if not len(self):
            raise ValueError(
                "These Samples are empty. Train inside `with samples.collect(sampler)` for at "
                "least burn_in + every steps, or call add()."
            )
        return self._ledger.draws()

    def _read(self, draw: Draw) -> Snapshot:
        """A draw, with the present likelihood's tensors if it was stored without any."""
        return self._subject.tensors() | self._store.read(draw)

    def _take(self, draw: Draw, precisions: Snapshot) -> None:
        if not self._subject.is_finite():
            raise DivergenceError(divergence_message(draw.step))
        if (
            self.max_samples is not None
            and len({*self._ledger.chains, draw.chain}) > self.max_samples
        ):
            raise ValueError(f"max_samples={self.max_samples} leaves no room for another chain.")
        self._put(draw, self._subject.tensors() | precisions)
        while self.max_samples is not None and len(self) > self.max_samples:
            self._drop(self._ledger.most_redundant())

    def _put(self, draw: Draw, snapshot: Snapshot) -> None:
        if (twin := self._ledger.twin(draw)) is not None:
            warnings.warn(
                f"Chains {twin} and {draw.chain} share their noise ({draw.run}), so they are not "
                "independent. Give each sampler its own seed= or chain=.",
                stacklevel=3,
            )
        self._store.reserve(len(self) + 1, snapshot)
        self._write(draw, snapshot, self._subject.description())

    def _write(self, draw: Draw, snapshot: Snapshot, description: stores.Description) -> None:
        names = tuple(sys.intern(name) for name in snapshot if name.startswith(PRIOR))
        self._store.write(draw := draw._replace(precisions=names), snapshot, description)
        self._ledger.append(draw)

    def _drop(self, draw: Draw) -> None:
        self._store.delete(draw)
        self._ledger.remove(draw)
