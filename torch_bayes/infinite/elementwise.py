"""What an activation, a factor or a sum makes of the values that the reader knows."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import activations, layers
from .moments import Function, Means, Moments
from .operations import RECTIFIERS, Registration
from .quadrature import Quadrature
from .terms import Term, Value

Transform = Callable[[Moments], Moments]

_ODD = {"sign": activations.step, "erf": activations.erf, "tanh": activations.tanh}


class Activation:
    """An elementwise function of Gaussian units.

    Args:
        function: Of the units at the root, through any operations in between.
        name: The user's name for the last of those.
        device: Where ``function`` runs.
    """

    def __init__(self, function: Function, name: str, device: torch.device) -> None:
        self.function, self.name, self.device = function, name, device

    @functools.cached_property
    def quadrature(self) -> Quadrature:
        return Quadrature(self.function, self.name, self.device)

    def of(self, value: Value, exact: Transform | None = None, odd: bool = False) -> Value:
        """``exact`` is a closed form in the moments of ``value``. It serves if that is Gaussian."""
        assert value.root is not None
        assert value.moments is not None
        means: Term | None = Term(self._means, value.root)
        if exact is not None and value.gaussian:
            moments, means = Term(exact, value.moments), None if odd else means
        else:
            moments = Term(self._moments, value.root)
        return dataclasses.replace(
            value, function=self.function, moments=moments, means=means, gaussian=False
        )

    def _moments(self, root: Moments) -> Moments:
        return self.quadrature(root)

    def _means(self, root: Moments) -> Means:
        return Means(self.quadrature.mean(root.first), self.quadrature.mean(root.second))


def closed_form(operation: str, alone: Function) -> tuple[Transform | None, bool]:
    """The rule for an operation, which runs as ``alone``, and whether it is odd."""
    if operation in RECTIFIERS:
        slope = -alone(torch.tensor([-1.0], dtype=torch.float64)).item()
        return functools.partial(activations.rectifier, slope), False
    rule = activations.sigmoid if operation == "sigmoid" else _ODD.get(operation)
    return rule and functools.partial(activations.by_rule, rule), operation in _ODD


def scaled(value: Value, factor: float) -> Value:
    assert value.moments is not None
    return dataclasses.replace(
        value,
        function=lambda z: factor * value.function(z),
        moments=Term(lambda moments: moments.map(lambda m: factor**2 * m), value.moments),
        means=value.means and Term(lambda m: Means(*(factor * each for each in m)), value.means),
    )


def independent_sum(one: Value, other: Value) -> Value:
    assert one.moments is not None
    assert other.moments is not None
    moments, means = Term(layers.added, one.moments, other.moments), one.means or other.means
    if one.means and other.means:
        moments = Term(layers.with_means, moments, one.means, other.means)
        means = Term(lambda a, b: Means(*map(torch.add, a, b)), one.means, other.means)
    gaussian = one.gaussian and other.gaussian
    return Value(
        moments if gaussian else None,
        moments=moments,
        means=means,
        gaussian=gaussian,
        layers=one.layers | other.layers,
        positions=one.positions,
    )


def registered_rule(layer: nn.Module, registration: Registration) -> Transform | None:
    rule = registration.rule
    return rule and functools.partial(activations.by_rule, functools.partial(rule, layer))


@torch.no_grad()
def check_registered(alone: Activation, rule: Transform | None) -> None:
    """Try on a few numbers that a user's layer is elementwise, and that their rule is its own."""
    z = torch.linspace(-2.3, 3.1, 12, dtype=torch.float64, device=alone.device).view(3, 4)
    fix = "If a wide layer only rescales its input, register it with a rule and gaussian=True."
    try:
        singly = torch.stack([alone.function(each.view(1)) for each in z.flatten()]).view_as(z)
        torch.testing.assert_close(alone.function(z), singly)
    except (AssertionError, RuntimeError, IndexError) as error:
        raise ValueError(
            f"{alone.name} is registered as an activation, but does not act on each number alone. "
            f"{fix}"
        ) from error
    if rule is None:
        return
    points: Tensor = z.new_tensor([[1.0, 0.0], [0.5, 0.3], [-0.9, 1.1]])
    variances = points.square().sum(1)
    moments = Moments(points @ points.T, variances[:, None], variances[None])
    given, expected = rule(moments).cross, alone.quadrature(moments).cross
    if not (error_size := (given - expected).abs().max()) <= 1e-3 * expected.abs().max():
        raise ValueError(
            f"The rule registered for {alone.name} is {error_size:.2g} away from E[φ(z)·φ(z′)] by "
            "quadrature. Correct it, or register the layer without a rule."
        )
