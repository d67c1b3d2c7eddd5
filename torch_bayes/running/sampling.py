"""``tb.sample``: checks its arguments, and puts the loop together."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..batches import Batch, Forward, is_one_batch
from ..checks import as_count, as_seed
from ..feed import Feed
from ..files import PathLike
from ..likelihoods import Likelihood, checked_likelihood
from ..randomness import keyed_seed, seeded
from ..samplers import Sampler
from ..samplers.stochastic_gradient import StochasticGradientSampler
from ..samples import Samples
from ..samples.snapshots import Snapshot, Subject
from . import memory
from .chains import Chains, MakeScheduler
from .compiling import level_for
from .loop import Loop
from .minibatches import Minibatches, Resident, Streamed, on_device, peek, tensors_of
from .objective import Loss, Objective
from .plan import why_not_plannable
from .resuming import Checkpoint, digest
from .shuffling import Shuffle
from .starts import Init, starts

MakeSampler = Callable[[list[nn.Parameter]], Sampler]


def sample(
    model: nn.Module,
    likelihood: Likelihood,
    data: Any,
    *,
    sampler: MakeSampler,
    steps: int,
    batch_size: int | None = None,
    chains: int = 1,
    burn_in: int = 0,
    every: int = 1,
    scheduler: MakeScheduler | None = None,
    init: Init = "model",
    seed: int | None = None,
    directory: PathLike | None = None,
    compile: bool | None = None,
    progress: bool | None = None,
    forward: Forward | None = None,
) -> Samples:
    """The whole sampling loop in one call. With L the likelihood's mean loss, each chain targets

        p(θ) ∝ exp(−N · (L(θ) + weight_decay · ‖θ‖² / 2) / T)

    The chains run as one batch, each with its own noise, minibatches and buffers. The model is
    left unchanged. Ctrl-C returns the draws so far. A chain that diverges is named and dropped.

    Args:
        model: The network, on the device to sample on. It runs in the modes that it has.
        likelihood: What its outputs mean.
        data: One batch, or an iterable of batches, which each chain reads for itself.
        sampler: Builds the sampler from the model's parameters. Any that it leaves out stay fixed.
        steps: Steps of each chain, burn-in included.
        batch_size: Cuts one batch into shuffled minibatches. None takes batches as they come.
        chains: The number of chains.
        burn_in, every: Draws are taken at steps burn_in + every, burn_in + 2·every, ….
        scheduler: Builds a torch scheduler from the sampler. It is stepped after each step.
        init: "model" starts every chain at the model's weights, and "reset" at its own draw of
            ``reset_parameters()``. Or give a state dict, or a list with one for each chain.
        seed: Fixes minibatches, starts, dropout, and the noise of a sampler that has no seed of its
            own. None draws it from torch's generator.
        directory: Keeps the draws and a checkpoint on disk. The same call then resumes the run.
        compile: True compiles the step or raises, and False runs it eagerly. None does as much as
            pays for this many steps, and warns if the model does not allow it.
        progress: Whether to show a progress bar. None shows it in a terminal or a notebook.
        forward: ``forward(model, x)``, in place of the default call.

    Example:
        >>> model, x, y = nn.Linear(2, 1), torch.randn(30, 2), torch.randn(30)
        >>> samples = tb.sample(
        ...     model,
        ...     tb.Gaussian(1.0),
        ...     (x, y),
        ...     sampler=lambda params: tb.SGLD(params, 0.1, num_data=30, prior_precision=1.0),
        ...     steps=50,
        ...     batch_size=10,
        ...     chains=4,
        ...     burn_in=10,
        ...     every=5,
        ... )
        >>> samples.stack()["weight"].shape
        torch.Size([4, 8, 1, 2])

    Welling and Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics".
    """
    steps, chains = as_count("steps", steps, least=1), as_count("chains", chains, least=1)
    burn_in, every = as_count("burn_in", burn_in), as_count("every", every, least=1)
    batch_size = None if batch_size is None else as_count("batch_size", batch_size, least=1)
    if (draws := (steps - burn_in) // every) < 1:
        raise ValueError(
            f"steps={steps} gives no draw with burn_in={burn_in} and every={every}. It includes "
            "the burn-in: raise it to burn_in + every at least."
        )
    level, subject = level_for(compile, steps), Subject(model, checked_likelihood(likelihood))
    if not (scheduler is None or callable(scheduler)):
        raise TypeError("scheduler must build one: scheduler=lambda s: tb.PolynomialDecay(s).")
    samples = Samples(model, likelihood, directory=directory, forward=forward)
    checkpoint = Checkpoint(directory, holds_draws=len(samples) > 0)
    seed = checkpoint.saved["seed"] if seed is None and checkpoint.saved else as_seed(seed)

    with seeded(seed, "sampler"):
        template = _built(sampler, model)
    weights, device = _sampled(subject, template)
    buffers = dict(model.named_buffers(prefix="model"))
    first, data = peek(data, batch_size)

    loss = Loss(model, likelihood, forward)
    objective, kept = Objective(subject, loss, device), len(template.buffer_names)
    with seeded(seed, "trial", device=device):
        each = memory.bytes_a_chain(objective, weights, buffers, first.to(device), kept)
    minibatches, feeds, extra = _minibatches(
        data, batch_size, first, chains, seed, device, loss.check_targets
    )
    memory.check_chains_fit(chains, each + extra, device)
    if directory is None:
        memory.check_draws_fit(chains * draws, subject.tensors())

    stacks = starts(subject, [*weights, *buffers], init, chains, seed)
    batched = Chains(objective, template, scheduler, stacks, minibatches, level, compile is True)
    settings = {
        "seed": seed,
        "chains": chains,
        "batch_size": batch_size,
        "burn_in": burn_in,
        "every": every,
        "sampler": [type(template).__name__, template.state_dict()["param_groups"]],
        "scheduler": batched.state_dict()["scheduler"],
        "data": data if is_one_batch(data) else None,
        "fixed weights or likelihood": {
            name: tensor for name, tensor in subject.tensors().items() if name not in stacks
        },
        "model": subject.description(),
    }
    digests = {name: digest(value) for name, value in settings.items()}
    Loop(batched, samples, feeds, checkpoint, digests, seed, burn_in, every).run(steps, progress)
    if device.type == "cuda":  # Traces refer to themselves, and would hold on to the GPU's memory.
        del batched, stacks, minibatches, objective
        gc.collect()
    return samples


def _built(make: MakeSampler, model: nn.Module) -> StochasticGradientSampler:
    if not callable(make):
        raise TypeError(
            "sampler must build one: sampler=lambda params: tb.SGLD(params, lr, num_data=...)."
        )
    sampler = make(list(model.parameters()))
    if problem := why_not_plannable(sampler):
        raise TypeError(f"tb.sample cannot run this: {problem}. Use Samples.collect in a loop.")
    if sampler.steps_taken or any("initial_lr" in group for group in sampler.param_groups):
        raise ValueError(
            "sampler must return a new sampler, with no steps taken and no scheduler. Pass that as "
            "scheduler=lambda sampler: ..., and resume with directory=."
        )
    return cast(StochasticGradientSampler, sampler)


def _sampled(subject: Subject, sampler: Sampler) -> tuple[Snapshot, torch.device]:
    """The parameters that move, by name, and their device."""
    held = {param for group in sampler.param_groups for param in group["params"]}
    params = dict(subject.model.named_parameters(prefix="model"))
    weights: Snapshot = {n: param for n, param in params.items() if param in held}
    if len(weights) < len(held):
        raise ValueError("The sampler holds tensors that are not the model's: build it on params.")
    if not (weights := {name: param for name, param in weights.items() if param.requires_grad}):
        raise ValueError("There is nothing to sample: no parameter has requires_grad=True.")
    if len(devices := {param.device for param in params.values()}) > 1:
        raise ValueError(
            f"tb.sample needs the model on one device, but it is on {sorted(map(str, devices))}. "
            "Use Samples.collect in a loop."
        )
    return weights, devices.pop()


def _minibatches(
    data: Any,
    batch_size: int | None,
    first: Batch,
    chains: int,
    seed: int,
    device: torch.device,
    check: Callable[[Tensor], None],
) -> tuple[Minibatches, list[Feed], int]:
    """The source of minibatches, its places in any streams, and the bytes it takes for a chain."""
    if (whole := on_device(data, batch_size, device)) is not None:
        check(cast(Tensor, whole.targets))
        if batch_size is None:
            return Resident(whole, None), [], 0
        shuffle = Shuffle(seed, chains, whole.size(), batch_size, device)
        return Resident(whole, shuffle.rows), [], 32 * whole.size()

    if chains > 1 and (isinstance(data, Iterator) or getattr(data, "persistent_workers", False)):
        raise ValueError(
            "Each chain reads the data for itself, which an iterator or a DataLoader with "
            "persistent_workers does not allow. Pass tensors, a list or another DataLoader."
        )
    feeds = [Feed(keyed_seed(seed, "feed", chain)) for chain in range(chains)]
    streamed = Streamed([feed.stream(data, batch_size) for feed in feeds], first, check)
    return streamed, feeds, 2 * sum(tensor.nbytes for tensor in tensors_of(first))
