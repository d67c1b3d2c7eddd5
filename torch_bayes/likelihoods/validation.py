"""``torch.distributions`` check their arguments, which a batched or traced step cannot do."""

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.distributions import Distribution, Normal

from ..data.targets import is_readable


@contextlib.contextmanager
def unvalidated() -> Iterator[None]:
    """Distributions look at their arguments unless torch's one switch for all of them is off."""
    validating = True
    with contextlib.suppress(Exception):  # In a trace, looking is itself the error.
        Normal(0.0, -1.0)
        validating = False
    if not validating:
        yield
        return
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(True)


def validated_if_readable(value: Tensor) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if is_readable(value) else unvalidated()
