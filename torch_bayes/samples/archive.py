"""Keeps a ledger and a store in step, and decides who may write to a chain."""

import collections
import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from ..distributed import shards
from ..distributed.ranks import Ranks, ranks_sharding
from .ledger import Draw, Ledger
from .snapshots import PRIOR, Snapshot
from .stores import Description, DrawReader, DroppedError, MemoryStore, Store

# Held for moments only. One in each object would keep it from being copied or pickled.
BOOKKEEPING = threading.RLock()


class View(NamedTuple):
    """The draws at one moment, for a reader beside a writer."""

    draws: list[Draw]
    weights: list[float]
    read: DrawReader

    def read_or_neighbour(self, row: int) -> Snapshot:
        """Where a draw has been dropped meanwhile, its weight goes to the nearest that is left."""
        try:
            return self.read(own := self.draws[row])
        except DroppedError:
            chain = (draw for draw in self.draws if draw.chain == own.chain)
            for draw in sorted(chain, key=lambda draw: abs(draw.start - own.start)):
                with contextlib.suppress(DroppedError):
                    return self.read(draw)
            raise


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
        """Keep other writers out. ``verify`` looks at every file, for what one has changed."""
        if chain in self._claimed or chain in self._followed:
            yield
            return
        with self.store.claim(chain, self.ledger.chains.get(chain, []), verify):
            self._claimed.add(chain)
            try:
                yield
            finally:
                self._claimed.remove(chain)

    def read(self, draw: Draw, store: Store | None = None) -> Snapshot:
        store = store or self.store
        if draw.chain in self._followed:
            store.wait_for(draw)
        return store.read(draw)

    def view(self) -> View:
        with BOOKKEEPING:
            ledger, store = self.ledger, self.store.pinned()
            others = ledger.chains.keys() - self._claimed - self._followed
            if any((dropped := {chain: store.dropped(chain) for chain in others}).values()):
                kept = (d for d in ledger.draws() if d.number not in dropped.get(d.chain, ()))
                ledger = Ledger(kept) or ledger  # With none left, reading says why.
            return View(ledger.draws(), ledger.weights(), lambda draw: self.read(draw, store))

    def replace(self, store: Store, ledger: Ledger) -> None:
        with BOOKKEEPING:
            self.store, self.ledger = store, ledger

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
        with BOOKKEEPING:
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
        with self.claiming(draw.chain), BOOKKEEPING:
            if draw.chain not in self._followed:
                self.store.delete(draw)
            self.ledger.remove(draw)
