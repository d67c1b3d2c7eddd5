"""What all the code that numba compiles shares: its options, its cache, and raw memory."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64

Decorator = Callable[[Callable[..., Any]], Any]

# Fused multiply-add only: full fastmath would let the compiler assume NaN away.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}
_INNER = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

#: For functions that only compiled code calls.
inlined: Decorator = numba.njit(forceinline=True, **_INNER)
inner: Decorator = numba.njit(**_INNER)
#: The same for a loop that only adds up, which may do so in lanes.
summing: Decorator = numba.njit(**_INNER | {"fastmath": {"contract", "reassoc"}})


def entry(function: Callable[..., Any]) -> Any:
    """For a function that Python calls. It compiles at the first call, and releases the GIL."""
    return _cached(functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True), function)


@functools.cache
def address_of(function: Callable[..., Any], signature: str) -> int:
    """Of the function as C would call it. Through that, callers need not compile it again."""
    _KEPT.append(compiled := _cached(functools.partial(numba.cfunc, signature), function))
    return compiled.address


_KEPT: list[Any] = []


def _cached(decorator: Callable[..., Decorator], function: Callable[..., Any]) -> Any:
    # numba files its cache under this name, and by itself notices edits to one file only.
    function.__qualname__ = f"{function.__name__}_{_digest()}"
    try:
        return decorator(cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError):  # No cache folder is writable.
        return decorator(**_OPTIONS)(function)


@functools.cache
def _digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.blake2b(b"".join(sources), digest_size=4).hexdigest()


def _caster(kind: Any) -> Any:
    @intrinsic
    def cast(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(kind))

        return kind(address), generate

    return cast


#: From an address to a pointer. The last three can be indexed.
pointer = _caster(types.voidptr)
floats, indices, words = (
    _caster(types.CPointer(kind)) for kind in (types.float32, types.uint32, types.int64)
)


def _caller(result: Any) -> Any:
    @intrinsic
    def call(typing_context: Any, address: Any, numbers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[1])
            returned = ir.VoidType() if result is types.void else context.get_value_type(result)
            kind = ir.FunctionType(returned, [value.type for value in values])
            found = builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)
            return context.get_dummy_value() if result is types.void else found

        return result(address, numbers), generate

    return call


#: ``call(address, (a, b, …))`` calls a C function of 64-bit integers that returns a float64.
call, run = _caller(types.float64), _caller(types.void)


def allocator(size: int) -> Any:
    """A function that gives a pointer to ``size`` 32-bit words on its caller's stack."""

    @intrinsic
    def on_stack(typing_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            memory = cgutils.alloca_once(builder, cgutils.int32_t, size=size)
            memory.align = CACHE_LINE
            return builder.bitcast(memory, cgutils.voidptr_t)

        return types.voidptr(), generate

    return on_stack
