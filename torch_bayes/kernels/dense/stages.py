"""A stage is a layer's forward pass, a likelihood's terms or a prior's: a C function of integers.

Each is compiled when it is first used, and so costs nothing to those who have no need of it.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from .. import jit
from .lanes import Floats, Total, Whole, emit

TERMS = "float64(int64, int64, int64, int64, int64)"
"""(values, slopes, constants, lines, width): writes each value's slope, and returns their loss."""

# A stage refers to its body by name, because numba makes a cache's key of a closure's variables.
_BODIES: dict[str, Callable[..., Total | None]] = {}


def address_of_terms(
    name: str, body: Callable[[Floats, Floats, Floats, Whole, Whole], Total]
) -> int:
    def stage(values: int, slopes: int, constants: int, lines: int, width: int) -> float:
        return _emitted(name, (values, slopes, constants, lines, width))

    _BODIES[name] = lambda *numbers: body(*(at.floats() for at in numbers[:3]), *numbers[3:])
    stage.__name__ = name
    return jit.address_of(stage, TERMS)


def address_of_layer(name: str, body: Callable[..., None]) -> int:
    def stage(  # Five addresses, and then the sizes of ``products.multiply``.
        a: int, b: int, c: int, d: int, e: int, units: int, depth: int, stride: int, width: int
    ) -> None:
        _emitted(name, (a, b, c, d, e, units, depth, stride, width))

    _BODIES[name], stage.__name__ = body, name
    return jit.address_of(stage, f"void({', '.join(9 * ['int64'])})")


@intrinsic(prefer_literal=True)
def _emitted(typing_context: Any, name: Any, numbers: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(_BODIES[name.literal_value], builder, arguments[1])

    return types.float64(name, numbers), generate
