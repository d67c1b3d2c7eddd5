"""Vector code written as Python formulas, which LLVM turns into AVX2, AVX-512 or NEON.

A function under ``vectorised`` runs once, while it is being compiled. Its operators compute
nothing: each adds an instruction. That keeps sums in registers, as numba's own loops would not.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
"""The float32 numbers in a vector. NEON takes two registers for one."""

_FLOAT, _WORD, _COUNT = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_WORD, LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_FUSING = ("contract",)

_ROUNDER = 1.5 * 2**23  # Adding it leaves a whole number in the last bits.
_LOG_TWO_HEAD = 0.693359375  # So few digits that its product with an exponent is exact.
_EXP = [1 / math.factorial(power) for power in range(8)]
_ARTANH = [2 / odd for odd in range(1, 10, 2)]  # 2·artanh(x)/x, in x².
_SQRT_HALF_BITS = 0x3F3504F3


class _Emitted:
    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder, self.value = builder, value


class Whole(_Emitted):
    """A 64-bit integer."""

    def __add__(self, other: "Whole | int") -> "Whole":
        return Whole(self.builder, self.builder.add(self.value, _count(other)))

    def __mul__(self, other: "Whole | int") -> "Whole":
        return Whole(self.builder, self.builder.mul(self.value, _count(other)))

    __radd__, __rmul__ = __add__, __mul__

    @contextlib.contextmanager
    def loop(self, step: int = 1) -> Iterator["Whole"]:
        """As ``for index in range(0, self, step)``."""
        with cgutils.for_range_slice(self.builder, _COUNT(0), self.value, _COUNT(step)) as (at, _):
            yield Whole(self.builder, at)

    def is_even(self) -> "Lanes":
        """1 or 0."""
        odd = self.builder.trunc(self.value, ir.IntType(1))
        return Lanes(self.builder, self.builder.select(odd, _vector(0), _vector(1)))

    def floats(self) -> "Floats":
        """What lies at this address."""
        return Floats(self.builder, self.builder.inttoptr(self.value, _FLOAT.as_pointer()))


class Floats(_Emitted):
    """A pointer. ``self[i]`` is the vector that begins at element i."""

    def __add__(self, offset: Whole | int) -> "Floats":
        return Floats(self.builder, self.builder.gep(self.value, [_count(offset)], inbounds=True))

    def __getitem__(self, offset: Whole | int) -> "Lanes":
        return Lanes(self.builder, self.builder.load(self._as(_FLOATS, offset), align=4))

    def __setitem__(self, offset: Whole | int, lanes: "Lanes | float") -> None:
        self.builder.store(_vector(lanes), self._as(_FLOATS, offset), align=4)

    def repeated(self, offset: Whole | int) -> "Lanes":
        """One element, in every lane."""
        one = self.builder.load((self + offset).value)
        first = self.builder.insert_element(_FLOATS(None), one, _WORD(0))
        return Lanes(self.builder, _shuffled(self.builder, first, first, [0] * LANES))

    def add_totals(self, vectors: Sequence["Lanes"]) -> None:
        """Add the sum of each of four vectors to four consecutive elements."""
        builder = self.builder

        def folded(one: Any, other: Any, *halves: Sequence[int]) -> Any:
            # Within blocks of four lanes, where shuffles are cheapest.
            blocks = range(0, LANES, 4)
            masks = ([block + lane for block in blocks for lane in half] for half in halves)
            return builder.fadd(*(_shuffled(builder, one, other, mask) for mask in masks))

        a, b, c, d = (vector.value for vector in vectors)
        low, high = (0, LANES, 1, LANES + 1), (2, LANES + 2, 3, LANES + 3)
        pairs = folded(a, b, low, high), folded(c, d, low, high)
        totals = folded(*pairs, (0, 1, LANES, LANES + 1), (2, 3, LANES + 2, LANES + 3))
        totals = _halved(builder, totals, 4)
        place = self._as(totals.type, 0)
        builder.store(builder.fadd(builder.load(place, align=4), totals), place, align=4)

    def _as(self, kind: ir.Type, offset: Whole | int) -> Any:
        return self.builder.bitcast((self + offset).value, kind.as_pointer())


def _operator(name: str, *, reflected: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        operands = (_vector(other), self.value) if reflected else (self.value, _vector(other))
        return Lanes(self.builder, getattr(self.builder, name)(*operands, flags=_FUSING))

    return apply


class Lanes(_Emitted):
    """A vector of float32. Every method passes NaN on."""

    __add__, __radd__ = _operator("fadd"), _operator("fadd", reflected=True)
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __mul__, __rmul__ = _operator("fmul"), _operator("fmul", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", reflected=True)

    def __neg__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return self._from(self.builder.and_(self._bits(), _WORDS(0x7FFFFFFF)))

    def above(
        self, limit: "Lanes | float", then: "Lanes | float", otherwise: "Lanes | float"
    ) -> "Lanes":
        """``then`` where this is above the limit."""
        is_above = self.builder.fcmp_ordered(">", self.value, _vector(limit))
        return Lanes(self.builder, self.builder.select(is_above, *map(_vector, (then, otherwise))))

    def at_most(self, limit: "Lanes | float") -> "Lanes":
        return self.above(limit, limit, self)

    def at_least(self, limit: "Lanes | float") -> "Lanes":
        return Lanes(self.builder, _vector(limit)).above(self, limit, self)

    def polynomial(self, coefficients: Sequence[float]) -> "Lanes":
        """The lowest power comes first."""
        total = self * coefficients[-1] + coefficients[-2]
        for coefficient in coefficients[-3::-1]:
            total = total * self + coefficient
        return total

    def exp(self) -> "Lanes":
        """2ⁿ·eʳ, with r at most log √2 in size. It is never below 10⁻³⁸."""
        x = self.at_least(-87.0).at_most(89.0)
        whole = (shifted := x * (1 / math.log(2)) + _ROUNDER) - _ROUNDER
        rest = x - whole * _LOG_TWO_HEAD - whole * (math.log(2) - _LOG_TWO_HEAD)
        power = self.builder.shl(self.builder.add(shifted._bits(), _WORDS(127)), _WORDS(23))
        return rest.polynomial(_EXP) * self._from(power)

    def log(self) -> "Lanes":
        """Of m·2ⁿ > 0, with m in [√½, √2) and log m = 2·artanh((m − 1)/(m + 1))."""
        builder, bits = self.builder, self._bits()
        power = builder.ashr(builder.sub(bits, _WORDS(_SQRT_HALF_BITS)), _WORDS(23))
        mantissa = self._from(builder.sub(bits, builder.shl(power, _WORDS(23))))
        ratio, whole = (
            (mantissa - 1) / (mantissa + 1),
            Lanes(builder, builder.sitofp(power, _FLOATS)),
        )
        return ratio * (ratio * ratio).polynomial(_ARTANH) + whole * math.log(2) + (self - self)

    def log1p(self) -> "Lanes":
        return (rounded := self + 1).log() + (self - (rounded - 1)) / rounded

    def _bits(self) -> Any:
        return self.builder.bitcast(self.value, _WORDS)

    def _from(self, bits: Any) -> "Lanes":
        return Lanes(self.builder, self.builder.bitcast(bits, _FLOATS))


class Register:
    """A vector that a loop carries from one round to the next."""

    def __init__(self, within: _Emitted, start: Lanes | float = 0.0) -> None:
        self._builder, self._place = within.builder, cgutils.alloca_once(within.builder, _FLOATS)
        self.set(start)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._place))

    def set(self, lanes: Lanes | float) -> None:
        self._builder.store(_vector(lanes), self._place)

    def add(self, lanes: Lanes) -> None:
        self.set(self.get() + lanes)


class Total:
    """A sum over lanes and loops, in float64."""

    def __init__(self, within: _Emitted) -> None:
        self._builder = within.builder
        self._place = cgutils.alloca_once_value(within.builder, _DOUBLES(None))

    def add(self, lanes: Lanes) -> None:
        builder = self._builder
        wide = builder.fpext(lanes.value, _DOUBLES)
        builder.store(builder.fadd(builder.load(self._place), wide), self._place)

    def get(self) -> Any:
        single = _halved(self._builder, self._builder.load(self._place), 1)
        return self._builder.extract_element(single, _WORD(0))


def vectorised(body: Callable[..., Total | None]) -> Any:
    """For compiled code to call with a tuple of counts and addresses. It gives the total, or 0."""

    @intrinsic
    def emitted(typing_context: Any, numbers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(body, builder, arguments[0])

        return types.float64(numbers), generate

    return emitted


def emit(body: Callable[..., Total | None], builder: ir.IRBuilder, numbers: Any) -> Any:
    total = body(*(Whole(builder, value) for value in cgutils.unpack_tuple(builder, numbers)))
    return ir.DoubleType()(0) if total is None else total.get()


def _count(number: Whole | int) -> Any:
    return number.value if isinstance(number, Whole) else _COUNT(number)


def _vector(number: Lanes | float) -> Any:
    return number.value if isinstance(number, Lanes) else _FLOATS([float(number)] * LANES)


def _shuffled(builder: ir.IRBuilder, one: Any, other: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(_WORD, len(lanes))(list(lanes)))


def _halved(builder: ir.IRBuilder, vector: Any, size: int) -> Any:
    """With its halves added, until it has that size."""
    while (count := vector.type.count) > size:
        halves = range(count // 2), range(count // 2, count)
        vector = builder.fadd(*(_shuffled(builder, vector, vector, half) for half in halves))
    return vector
