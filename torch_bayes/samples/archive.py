"""Keeps a ledger and a store in step, and decides who may write to a chain."""

import collections
import contextlib
import sys
import warnings
from collections.abc import Iterator

from .. import shards
from ..ranks import Ranks, ranks_sharding
from .ledger import Draw, Ledger
from .snapshots import PRIOR, Snapshot
from .stores import Description, MemoryStore, Store


class Archive:
    """Of the ranks that share a chain, the first writes. The others follow it in their ledgers.

    So collecting under DDP sends no message, and cannot hang a rank that does not collect.
    """

    def __init__(self, store: Store | None = None, draws: list[Draw] | None = None) -> None:
        self.store: Store = MemoryStore() if store is None else store
        self.ledger = Ledger(draws or ())
        #: The chains that were run or added to here, as opposed to just found in a directory.
        self.written: set[int] = set()
        self._followed: set[int] = set()
        self._claimed: set[int] = set()

    def assign(self, chain: int, ranks: Ranks, is_sharded: bool) -> None:
        """Replicas each keep their own copy in memory, so that any of them can predict."""
        if ranks.is_first or (isinstance(self.store, MemoryStore) and not is_sharded):
            self._followed.discard(chain)
        else:
            self._followed.add(chain)

    @contextlib.contextmanager
    def claiming(self, chain: int, *, verify: bool = False) -> Iterator[None]:
        """Keep other writers out. ``verify`` also refuses a chain that one has changed."""
        if chain in self._claimed or chain in self._followed:
            yield
            return
        with self.store.locked(chain):
            if verify:
                self.store.take_over(chain, self.ledger.chains.get(chain, []))
            self._claimed.add(chain)
            try:
                yield
            finally:
                self._claimed.remove(chain)

    def read(self, draw: Draw) -> Snapshot:
        if draw.chain in self._followed:
            self.store.wait_for(draw)
        return self.store.read(draw)

    def put(self, draw: Draw, snapshot: Snapshot, description: Description) -> None:
        """``write``, after a look at the draw's noise and at the room for it."""
        if (twin := self.ledger.twin(draw)) is not None:
            warnings.warn(
                f"Chains {twin} and {draw.chain} share their noise ({draw.run}), so they are not "
                "independent. Give each sampler its own seed= or chain=.",
                stacklevel=4,
            )
        self.write(draw, snapshot, description, count=len(self.ledger) + 1)

    def write(
        self, draw: Draw, snapshot: Snapshot, description: Description, count: int = 0
    ) -> None:
        names = tuple(sys.intern(name) for name in snapshot if name.startswith(PRIOR))
        draw = draw._replace(precisions=names)
        # One sharded tensor at a time is made whole, and goes straight to the store.
        parts = ((name, shards.whole(tensor)) for name, tensor in snapshot.items())
        with ranks_sharding(snapshot.values()).failing_together():
            try:
                if draw.chain not in self._followed:
                    self.store.reserve(count, snapshot)
                    with self.claiming(draw.chain):
                        self.store.write(draw, snapshot, parts, description)
            finally:
                collections.deque(parts, maxlen=0)  # The other ranks are waiting for these shards.
        self.ledger.append(draw)
        self.written.add(draw.chain)

    def rewind(self, chain: int, step: int) -> None:
        # From the end, so that an interrupted rewind leaves no hole.
        for draw in reversed(self.ledger.rewind(chain, step)):
            self._drop(draw)

    def thin_to(self, count: int | None) -> None:
        while count is not None and len(self.ledger) > count:
            self._drop(self.ledger.most_redundant())

    def _drop(self, draw: Draw) -> None:
        if draw.chain not in self._followed:
            with self.claiming(draw.chain):
                self.store.delete(draw)
        self.ledger.remove(draw)
