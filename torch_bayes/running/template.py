"""Builds the user's sampler, prior and Gibbs step once, on the model itself, and checks them."""

import contextlib
import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.optim.lr_scheduler import LRScheduler

from ..checks import as_count
from ..compiling.plan import FAMILIES, why_not_runnable
from ..data.batches import device_of
from ..likelihoods import Gaussian, Likelihood
from ..priors import Prior
from ..priors.prior import is_centred_gaussian
from ..samplers import Gibbs, Sampler, groups
from ..samplers.metropolis.base import MetropolisSampler
from ..samples.snapshots import Snapshot, Subject

MakeSampler = Callable[[list[nn.Parameter]], Sampler]
MakeScheduler = Callable[[Any], LRScheduler]
MakeGibbs = Callable[[Sampler], Gibbs]

_MINIBATCHES_TO_A_GIBBS_STEP = 100


class Template(NamedTuple):
    """What every chain is a copy of."""

    sampler: Sampler
    scheduler: MakeScheduler | None
    #: A prior that joins the loss. One that Gibbs samples is in the sampler's groups instead.
    penalty: Prior | None
    gibbs: Gibbs | None
    gibbs_every: int
    #: Calls the user's function again, with these stand-ins for some of the parameters.
    rebuild: Callable[[Mapping[nn.Parameter, nn.Parameter]], Sampler]

    @property
    def is_exact(self) -> bool:
        return isinstance(self.sampler, MetropolisSampler)

    @property
    def is_foreign(self) -> bool:
        return not isinstance(self.sampler, FAMILIES)

    @property
    def num_data(self) -> int:
        return self.sampler.param_groups[0]["num_data"]

    def schedule(self, sampler: Sampler) -> LRScheduler | None:
        scheduler = None if self.scheduler is None else self.scheduler(sampler)
        if self.scheduler is not None and not isinstance(scheduler, LRScheduler):
            raise TypeError(f"scheduler must return a torch scheduler, not {scheduler!r}.")
        return scheduler

    def settings(self) -> dict[str, Any]:
        """All that must stay the same for a run to resume."""
        gibbs = self.gibbs
        return {
            "sampler": [type(self.sampler).__name__, self.sampler.state_dict()["param_groups"]],
            "prior": self.penalty and self.penalty.distributions,
            "gibbs": gibbs and [gibbs.prior, gibbs.noise_prior, gibbs.likelihood, self.gibbs_every],
        }


def built(
    model: nn.Module,
    likelihood: Likelihood,
    make_sampler: MakeSampler,
    scheduler: MakeScheduler | None,
    prior: Prior | None,
    gibbs: MakeGibbs | bool | None,
    gibbs_every: int | None,
    *,
    fixed_likelihood: bool = False,
) -> Template:
    """``fixed_likelihood`` keeps its parameters from the sampler, for runs that began that way."""
    if not (scheduler is None or callable(scheduler)):
        raise TypeError("scheduler must build one: scheduler=lambda s: tb.PolynomialDecay(s).")
    if prior is not None and not (isinstance(prior, Prior) and prior.model is model):
        raise TypeError("prior must be a tb.Prior of this same model: tb.Prior(model, ...).")
    params = list(model.parameters())
    known = set(params)
    extra = {p: n for n, p in likelihood.named_parameters() if p.requires_grad and p not in known}
    params += [] if fixed_likelihood else extra
    sampler = _sampler(make_sampler, params, has_prior=prior is not None)
    _warn_of_likelihood(sampler, extra, prior is not None, fixed_likelihood)
    is_exact = isinstance(sampler, MetropolisSampler)
    if is_exact and scheduler is not None and sampler.param_groups[0]["warmup"]:
        raise ValueError("The warm-up and the scheduler would both set lr: pass warmup=0.")
    if prior is not None:
        _make_way_for_prior(sampler, extra)
        if gibbs:
            prior = _move_gaussians(prior, sampler, centred=gibbs is True)
        if prior is not None and not is_exact:
            _refuse_bounds(prior, sampler)
    if gibbs_every is None:
        gibbs_every = 1 if is_exact else _MINIBATCHES_TO_A_GIBBS_STEP
    elif not gibbs:
        raise ValueError("gibbs_every does nothing without gibbs=True.")
    step = _gibbs(gibbs, sampler, likelihood) if gibbs else None
    penalty = None if prior is None else _on_models_device(prior)
    gibbs_every = as_count("gibbs_every", gibbs_every, least=1)

    def rebuild(stand_ins: Mapping[nn.Parameter, nn.Parameter]) -> Sampler:
        return make_sampler([stand_ins.get(param, param) for param in params])

    return Template(sampler, scheduler, penalty, step, gibbs_every, rebuild)


def sampled(subject: Subject, sampler: Sampler) -> tuple[Snapshot, torch.device]:
    """The parameters that move, by name and in the sampler's order, and their device."""
    held = [param for group in sampler.param_groups for param in group["params"]]
    names: dict[Tensor, str] = {p: n for n, p in subject.named_parameters()}
    if any(param not in names for param in held):
        raise ValueError("The sampler holds tensors that are not the model's: build it on params.")
    if not (weights := {names[p]: p for p in held if p.requires_grad and p.numel()}):
        raise ValueError("There is nothing to sample: no parameter has requires_grad=True.")
    devices = {p.device for p in subject.model.parameters()} or {p.device for p in names}
    if len(devices) > 1:
        raise ValueError(
            f"tb.sample needs the model on one device, but it is on {sorted(map(str, devices))}. "
            "Use Samples.collect in a loop."
        )
    device = devices.pop()  # The likelihood's tensors join the model there.
    return {name: weight.to(device) for name, weight in weights.items()}, device


def _sampler(make: MakeSampler, params: list[nn.Parameter], has_prior: bool) -> Sampler:
    if not callable(make):
        raise TypeError(
            "sampler must build one: sampler=lambda params: tb.SGLD(params, lr, num_data=...)."
        )
    with warnings.catch_warnings() if has_prior else contextlib.nullcontext():
        if has_prior:
            warnings.filterwarnings("ignore", "Neither prior_precision nor weight_decay")
        sampler = make(list(params))
    if problem := why_not_runnable(sampler):
        raise TypeError(f"tb.sample cannot run this: {problem}. Use Samples.collect in a loop.")
    if sampler.steps_taken or any("initial_lr" in group for group in sampler.param_groups):
        raise ValueError(
            "sampler must return a new sampler, with no steps taken and no scheduler. Pass that as "
            "scheduler=lambda sampler: ..., and resume with directory=."
        )
    return sampler


def _warn_of_likelihood(
    sampler: Sampler, extra: Mapping[nn.Parameter, str], has_prior: bool, is_fixed: bool
) -> None:
    held = {param: group for group in sampler.param_groups for param in group["params"]}
    if left := [name for param, name in extra.items() if param not in held]:
        fix = "Build the sampler on the params that it is given, or call requires_grad_(False)."
        if is_fixed:
            fix = "This directory's run began that way: start in another."
        warnings.warn(
            f"The likelihood's {', '.join(left)} is not sampled, and keeps its value. {fix}",
            stacklevel=4,
        )
    sampled = ((name, held[param]) for param, name in extra.items() if param in held)
    if has_prior and (flat := [n for n, group in sampled if not _has_own_prior(group, extra)]):
        warnings.warn(
            f"prior= covers only the model, so the likelihood's {', '.join(flat)} has a flat "
            'prior. Give it a group of its own with a "prior_precision", which is 0 if flat is '
            "meant. The likelihood's parameters come last in params.",
            stacklevel=4,
        )


def _has_own_prior(group: groups.Group, extra: Mapping[nn.Parameter, str]) -> bool:
    """Whether it holds only the likelihood's parameters, and states their prior."""
    params = group["params"]
    return bool(params) and all(p in extra for p in params) and groups.has_prior(group)


def _make_way_for_prior(sampler: Sampler, extra: Mapping[nn.Parameter, str]) -> None:
    for index, group in enumerate(sampler.param_groups):
        if group["num_data"] != sampler.param_groups[0]["num_data"]:
            raise ValueError("prior= needs the same num_data in every group.")
        if _has_own_prior(group, extra):
            group.setdefault("name", f"group {index}")  # Its place changes under Gibbs steps.
        elif not groups.is_flat(group):
            raise ValueError(
                "The sampler has a prior of its own, so with prior= it would count twice. Leave "
                "out its prior_precision and weight_decay, or leave out prior=."
            )
        elif isinstance(sampler, FAMILIES):
            group |= {"weight_decay": 0.0, "prior_precision": None}


def _move_gaussians(prior: Prior, sampler: Sampler, centred: bool) -> Prior | None:
    """Put zero-mean Gaussians into groups, whose precisions Gibbs samples, and return the rest.

    If ``centred``, each precision's own prior has its present value as its mean.
    """
    gaussians, rest = copy.copy(prior), copy.copy(prior)
    pairs = prior.distributions.items()
    gaussians.distributions = {n: d for n, d in pairs if is_centred_gaussian(d)}
    rest.distributions = {n: d for n, d in pairs if n not in gaussians.distributions}
    old, sampler.param_groups = sampler.param_groups, []
    places = {p: (i, j) for i, group in enumerate(old) for j, p in enumerate(group["params"])}
    for part in gaussians.param_groups():
        members = sorted(places.pop(param) for param in part["params"] if param in places)
        if len(owners := {index for index, _ in members}) > 1:
            raise ValueError(
                f"The prior's pattern {part['name']!r} has one precision, but spans several of the "
                "sampler's groups. Give the prior a pattern for each."
            )
        for group in (old[index] for index in owners):
            own = {"params": [group["params"][j] for _, j in members], "weight_decay": None}
            precision = part["prior_precision"]
            if _spelling_read_by(sampler, group) == "weight_decay":
                own |= {"weight_decay": precision / group["num_data"], "prior_precision": None}
            rate = 1 / torch.as_tensor(precision, dtype=torch.float64).mean().item()
            hyperprior = {"gibbs": (1.0, rate)} if centred else {}
            sampler.param_groups.append(hyperprior | group | part | own)
    for group in old:
        group["params"] = [param for param in group["params"] if param in places]
    sampler.param_groups += [group for group in old if group["params"]]
    return rest if rest.distributions else None


def _spelling_read_by(sampler: Sampler, group: groups.Group) -> str:
    """A user's own sampler may know only one of the two, or neither."""
    if isinstance(sampler, FAMILIES):
        return "prior_precision"
    taken = inspect.signature(type(sampler)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    if not (names := [n for n in ("prior_precision", "weight_decay") if takes_any or n in taken]):
        raise TypeError(
            f"{type(sampler).__name__} takes neither prior_precision nor weight_decay, so it would "
            "ignore the precisions that Gibbs steps draw. Add one, or leave out gibbs=."
        )
    return next((name for name in names if group[name] is not None), names[0])


def _on_models_device(prior: Prior) -> Prior:
    """Or each step would copy the weights to wherever the distributions' tensors are."""
    moved, device, twins = copy.copy(prior), device_of(prior.model), dict[int, Any]()
    moved.distributions = {n: _moved(d, device, twins) for n, d in prior.distributions.items()}
    return moved


def _moved(value: Any, device: torch.device | None, twins: dict[int, Any]) -> Any:
    """Not by ``copy``, which drops the transform that an inverse transform stands for."""
    if isinstance(value, Tensor):
        return value.detach().to(device)
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device, twins) for item in value)
    if not isinstance(value, Distribution | Transform) or isinstance(value, nn.Module):
        return value
    if id(value) not in twins:  # A transform and its inverse may refer to each other.
        twins[id(value)] = twin = object.__new__(type(value))
        vars(twin).update({n: _moved(item, device, twins) for n, item in vars(value).items()})
    return twins[id(value)]


def _refuse_bounds(prior: Prior, sampler: Sampler) -> None:
    unbounded = (-math.inf, math.inf)
    reach = {p: g.get("bounds") or unbounded for g in sampler.param_groups for p in g["params"]}
    for name, distribution in prior.distributions.items():
        with contextlib.suppress(NotImplementedError):  # A user's own class need not state one.
            shape, support = (
                distribution.batch_shape + distribution.event_shape,
                distribution.support,
            )
            limits = reach.get(prior.model.get_parameter(name), ())
            ends = (torch.full(shape, min(max(end, -1e30), 1e30)) for end in limits)
            if support and not all(support.check(end).all() for end in ends):
                raise ValueError(
                    f"The prior for {name} is bounded, and {type(sampler).__name__} would step "
                    "out of it unnoticed. Give it bounds= that lie within the prior's, or use "
                    "tb.HMC or tb.NUTS, which reject such moves."
                )


def _gibbs(make: MakeGibbs | bool, sampler: Sampler, likelihood: Likelihood) -> Gibbs:
    is_learnt = isinstance(likelihood, Gaussian) and likelihood.std.requires_grad
    if make is True:
        noise = likelihood if isinstance(likelihood, Gaussian) and not is_learnt else None
        if noise is None and all(map(groups.is_flat, sampler.param_groups)):
            raise ValueError(
                "gibbs=True has nothing to sample: it needs a zero-mean Gaussian prior on some "
                "weights, or a tb.Gaussian likelihood."
            )
        return Gibbs(sampler, noise)
    gibbs = make(sampler) if callable(make) else None
    if not isinstance(gibbs, Gibbs) or gibbs.sampler is not sampler:
        raise TypeError(
            "gibbs must be True, or build one: gibbs=lambda sampler: tb.Gibbs(sampler, likelihood)."
        )
    if gibbs.likelihood not in (None, likelihood):
        raise ValueError("The Gibbs step must have the same likelihood object as tb.sample.")
    if gibbs.likelihood is not None and is_learnt:
        raise ValueError("The sampler moves the likelihood's std: leave it out of tb.Gibbs.")
    return gibbs
