"""Evidence that parameters belong to one model, which a parameter itself does not know."""

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import unserializable_hook

from ..distributed.heap import modules_that_may_hold


class Holders:
    """The modules of this process that hold each parameter. Finding them takes about 0.1 s."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._parents: defaultdict[int, list[nn.Module]] = defaultdict(list)
        for each in modules_that_may_hold(set(params)):
            # A module may be half built, or be changing in another thread.
            with contextlib.suppress(Exception):
                for part in (*each.parameters(recurse=False), *each.children()):
                    self._parents[id(part)].append(each)

    def layers(self, params: Iterable[Tensor]) -> list[nn.Module]:
        return [layer for param in params for layer in self._parents[id(param)]]

    def share_a_model(self, some: Iterable[Tensor], others: Iterable[Tensor]) -> bool:
        """A list of modules has no ``forward``, and is no model."""
        first, second = self._above(some), self._above(others)
        return any(type(first[i]).forward is not nn.Module.forward for i in first.keys() & second)

    def _above(self, params: Iterable[Tensor]) -> dict[int, nn.Module]:
        found, waiting = {}, self.layers(params)
        while waiting:
            if id(module := waiting.pop()) not in found:
                found[id(module)] = module
                waiting += self._parents[id(module)]
        return found


class BackwardWatch:
    """Sees whether one backward pass reaches both sides. Its hooks go when it does."""

    def __init__(self, some: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        passes = self._passes = Counter[str]()
        sides = {"some": some, "others": others, "either": [*some, *others]}
        for side, params in sides.items():
            count = unserializable_hook(lambda _, side=side: passes.update([side]))
            weakref.finalize(self, register_multi_grad_hook(params, count, mode="any").remove)

    @property
    def saw_both(self) -> bool:
        return self._passes["some"] + self._passes["others"] > self._passes["either"]
