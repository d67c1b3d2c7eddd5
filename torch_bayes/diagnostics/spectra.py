"""The largest eigenvalues of the gradients' covariance and of the Hessian, with no Jacobian."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.batches import Batch
from ..devices import widened
from ..randomness import seeded
from ..samples.snapshots import Snapshot
from .evaluating import Evaluator

MOST_ROWS = 2000
_ITERATIONS, _SETTLED = 25, 1e-3
_FEWEST_ITERATIONS = 4  # One large value among many equal ones hardly shows at first.
_NUDGE = 1e-2  # The length of a finite difference.

Vector = list[Tensor]


class Spectra:
    """By Lanczos iteration on a sample of the data, a batch at a time.

    Args:
        evaluator: The loss.
        weights: Where to look. The matrices are over these tensors.
        scales: Multiply each tensor's gradient.
        rows: The size of the sample.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        weights: Snapshot,
        scales: Mapping[str, Tensor | float] | None = None,
        rows: int = MOST_ROWS,
    ) -> None:
        self.evaluator, self.batches = evaluator, evaluator.some_batches(rows)
        self.rows = sum(batch.size() for batch in self.batches)
        if self.rows < 2:
            raise ValueError("The gradient's noise cannot be estimated from one example.")
        self.names = list(weights)
        self.weights = [weight.detach().requires_grad_() for weight in weights.values()]
        self.scales = [(scales or {}).get(name, 1.0) for name in weights]
        self._is_twice_differentiable = True

    def noise(self) -> float:
        """Of the covariance of the examples' gradients."""
        mean = self._averaged(lambda index: _grad(self._pass(index)[1], self.weights))

        def part(index: int, vector: Vector) -> Vector:
            output, total = self._pass(index)
            [pull] = _grad(total, [output])
            # Each of these has one example's own gradient.
            shares = (pull * output).reshape(self.batches[index].size(), -1).sum(1)
            mixture = torch.zeros_like(shares, requires_grad=True)
            if exact := self._second(shares @ mixture, vector, [mixture]):
                [slopes] = exact
            else:
                ahead, behind = (self._pass(index, own)[0] for own in self._nudged(vector))
                slopes = (pull * (ahead - behind)).reshape(len(shares), -1).sum(1) / (2 * _NUDGE)
            return _grad(shares @ (slopes.detach() - _dot(mean, vector)).to(shares), self.weights)

        return self._largest(part)

    def curvature(self) -> float:
        """Of the mean loss's Hessian."""

        def part(index: int, vector: Vector) -> Vector:
            if exact := self._second(self._pass(index)[1], vector, self.weights):
                return exact
            ahead, behind = (_grad(self._pass(index, own)[1], own) for own in self._nudged(vector))
            return [(a - b) / (2 * _NUDGE) for a, b in zip(ahead, behind, strict=True)]

        return self._largest(part)

    def _pass(self, index: int, weights: Vector | None = None) -> tuple[Tensor, Tensor]:
        """A batch's output and summed loss, with the same dropout masks at every call."""
        evaluator = self.evaluator
        batch: Batch = self.batches[index].to(evaluator.device)

        def run() -> tuple[Tensor, Tensor]:
            output = evaluator.output(batch)
            return output, batch.size() * evaluator.loss_of(output, batch)

        # Fused attention has no second derivative.
        with seeded("spectra", index, device=evaluator.device), sdpa_kernel(SDPBackend.MATH):
            return evaluator.run(dict(zip(self.names, weights or self.weights, strict=True)), run)

    def _second(self, total: Tensor, vector: Vector, of: Vector) -> Vector | None:
        """The gradient of ``total``'s slope along ``vector``; None if a layer lacks one."""
        if self._is_twice_differentiable:
            try:
                return _grad(_dot(_grad(total, self.weights, keep=True), vector), of)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # As for Hardsigmoid, EmbeddingBag and cuDNN's recurrent layers.
                self._is_twice_differentiable = False
        return None

    def _nudged(self, vector: Vector) -> list[Vector]:
        if any(weight.itemsize < 4 for weight in self.weights):
            raise TypeError(
                "This model has no second derivative, and 16 bits are too few for a finite "
                "difference. Pass a float32 copy of it."
            )
        pairs = list(zip(self.weights, vector, strict=True))
        return [[w + length * v for w, v in pairs] for length in (_NUDGE, -_NUDGE)]

    @torch.enable_grad()
    def _averaged(self, part: Callable[..., Vector], *arguments: Vector) -> Vector:
        total = [torch.zeros_like(weight) for weight in self.weights]
        for index in range(len(self.batches)):
            for own, term in zip(total, part(index, *arguments), strict=True):
                own.add_(term, alpha=1 / self.rows)
        return total

    def _largest(self, part: Callable[[int, Vector], Vector]) -> float:
        """In size. Only the last two vectors are kept, which does no harm to the extreme value."""
        with seeded("spectra", device=self.evaluator.device):
            vector = [torch.randn_like(weight) for weight in self.weights]
        earlier, value = [torch.zeros_like(own) for own in vector], 0.0
        bands = torch.zeros(_ITERATIONS + 1, _ITERATIONS + 1, dtype=torch.float64, device="cpu")
        for index in range(_ITERATIONS):
            length = _length(vector)
            vector, bands[index, index - 1] = [own / length for own in vector], length * (index > 0)
            # Products take a vector of length 1, which a finite difference needs.
            if not (stretch := _length(scaled := self._scaled(vector, 1.0))):
                return value
            product = self._scaled(self._averaged(part, [own / stretch for own in scaled]), stretch)
            if not math.isfinite(along := _dot(product, vector).item()):
                raise ValueError("The gradients are NaN or infinite: check the weights and data.")
            bands[index, index], triples = along, zip(product, vector, earlier, strict=True)
            earlier, vector = vector, [p - along * v - length * e for p, v, e in triples]
            values, bases = torch.linalg.eigh(bands[: index + 1, : index + 1])
            value = values[top := values.abs().argmax()].abs().item()
            # The value's error is about the square of its residual.
            is_near = (_length(vector) * bases[-1, top].item()) ** 2 <= _SETTLED * value**2
            if not _length(vector) or (is_near and index + 1 >= _FEWEST_ITERATIONS):
                break
        return value

    def _scaled(self, vector: Vector, factor: float) -> Vector:
        return [own * scale * factor for own, scale in zip(vector, self.scales, strict=True)]


def _grad(total: Tensor, of: Vector, keep: bool = False) -> Vector:
    if not total.requires_grad:
        return [torch.zeros_like(each) for each in of]
    grads = torch.autograd.grad(total, of, None, True, keep, materialize_grads=True)
    return [grad.to_dense() for grad in grads]


def _dot(first: Vector, second: Vector) -> Tensor:
    terms = [(a * b).sum() for a, b in zip(first, second, strict=True)]
    return sum(terms[1:], terms[0])


def _length(vector: Vector) -> float:
    return math.hypot(*(widened(own).norm().item() for own in vector))
