"""Which draws a store holds, what each weighs, and which to drop when it is full."""

import bisect
import heapq
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..checks import as_count, as_real


class Draw(NamedTuple):
    """One draw's record. It never changes, so dropping another draw is one atomic deletion."""

    chain: int
    number: int
    #: The total weight of the chain's earlier draws, dropped ones included.
    start: float
    weight: float
    #: The sampler's step and name, if the draw was collected from one.
    step: int | None = None
    run: str | None = None
    #: The sampler's digest of how its run began.
    origin: int = 0
    #: What the sampler reported, in JSON, which keeps the record hashable.
    statistics: str = "{}"
    #: The names of the sampled precisions among its tensors.
    precisions: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Draw":
        draw = cls(**{name: record[name] for name in cls._fields})
        as_real("a draw's weight", draw.weight, positive=True)
        as_real("a draw's start", draw.start)
        for name in ("chain", "number", "step"):
            as_count(f"a draw's {name}", record[name] or 0)
        return draw._replace(precisions=tuple(record["precisions"]))

    @property
    def end(self) -> float:
        return self.start + self.weight


class Ledger:
    """Draws in order of chain and then time.

    The weight of dropped draws is shared between the kept draws on either side of them. That is
    the trapezoid rule, so the kept draws still average over the whole run.
    """

    def __init__(self, draws: Iterable[Draw] = ()) -> None:
        self.chains: dict[int, list[Draw]] = {}
        self._collected: dict[int, list[Draw]] = {}  # Those that came from a sampler.
        self._resumed_at: dict[int, float] = {}
        self._count = 0
        # For chains that are being thinned, heaps of (gap, number). Outdated entries stay in them.
        self._gaps: dict[int, list[tuple[float, int]]] = {}
        for draw in sorted(draws):
            self.append(draw)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled no count and no heaps."""
        vars(self).update(state, _count=sum(map(len, state["chains"].values())), _gaps={})

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Draw:
        """As ``draws()[index]``, without making that list."""
        index %= self._count
        for chain in sorted(self.chains):
            if index < len(draws := self.chains[chain]):
                break
            index -= len(draws)
        return draws[index]

    def draws(self) -> list[Draw]:
        return [draw for chain in sorted(self.chains) for draw in self.chains[chain]]

    def weights(self) -> list[float]:
        weights = []
        for chain in sorted(self.chains):
            draws = self.chains[chain]
            halves = [(b.start - a.end) / 2 for a, b in itertools.pairwise(draws)]
            sides = zip(draws, [draws[0].start, *halves], [*halves, 0.0], strict=True)
            weights += [draw.weight + before + after for draw, before, after in sides]
        return weights

    def next_draw(
        self,
        chain: int,
        weight: float,
        step: int | None = None,
        run: str | None = None,
        origin: int = 0,
    ) -> Draw:
        number, start = 0, 0.0
        if chain in self.chains:
            number, start = self.chains[chain][-1].number + 1, self.chains[chain][-1].end
        return Draw(chain, number, self._resumed_at.get(chain, start), weight, step, run, origin)

    def append(self, draw: Draw) -> None:
        for chains in self._lists_of(draw):
            chains.setdefault(draw.chain, []).append(draw)
        self._resumed_at.pop(draw.chain, None)
        self._count += 1
        self._note_gap(draw.chain, len(self.chains[draw.chain]) - 2)

    def remove(self, draw: Draw) -> None:
        place = _place(self.chains[draw.chain], draw.number)
        for chains in self._lists_of(draw):
            del chains[draw.chain][_place(chains[draw.chain], draw.number)]
            if not chains[draw.chain]:
                del chains[draw.chain]
        self._count -= 1
        for neighbour in (place - 1, place):
            self._note_gap(draw.chain, neighbour)

    def most_redundant(self) -> Draw:
        """The draw, in the longest chain, whose removal leaves the smallest gap."""
        draws = max(self.chains.values(), key=len)
        if len(draws) < 3:
            return draws[0]
        heap = self._gaps.setdefault(draws[0].chain, [])
        if not 0 < len(heap) < 4 * len(draws):
            heap[:] = sorted(_gap(draws, place) for place in range(1, len(draws) - 1))
        while True:
            place = _place(draws, heap[0][1])
            if 0 < place < len(draws) - 1 and _gap(draws, place) == heap[0]:
                return draws[place]
            heapq.heappop(heap)

    def rewind(self, chain: int, step: int) -> list[Draw]:
        """The draws to remove, from the first after ``step`` on, for the chain to resume there."""
        draws = self.chains.get(chain, [])
        later = list(itertools.dropwhile(lambda draw: (draw.step or 0) <= step, draws))
        if later:
            self._resumed_at.pop(chain, None)
        if later and len(later) < len(draws):
            # Of the weight dropped between these two, the part up to this step still counts.
            before, after = draws[-len(later) - 1], later[0]
            share = (step - (before.step or 0)) / ((after.step or 0) - (before.step or 0))
            self._resumed_at[chain] = min(
                before.end + share * (after.end - before.end), after.start
            )
        return later

    def last_collected(self, chain: int) -> Draw | None:
        return self._collected[chain][-1] if chain in self._collected else None

    def check_same_run(self, chain: int, run: str, origin: int) -> None:
        if (last := self.last_collected(chain)) is None:
            return
        if last.run != run:
            difference = f"from {last.run}, and this is {run}"
        elif origin not in (0, last.origin):
            difference = "which had this seed, but began from other weights, data or settings"
        else:
            return
        raise ValueError(
            f"Chain {chain} already holds draws of another run, {difference}. To resume that run, "
            "load its checkpoint before collect. For a new one use another directory, or pass a "
            "new chain= to both the sampler and collect."
        )

    def twin(self, draw: Draw) -> int | None:
        """A chain that has used the same noise, if ``draw`` is the first of a new one."""
        if draw.step is None or draw.chain in self.chains:
            return None
        for chain in self.chains:
            last = self.last_collected(chain)
            if last is not None and last.run == draw.run and draw.step <= (last.step or 0):
                return chain
        return None

    def _lists_of(self, draw: Draw) -> list[dict[int, list[Draw]]]:
        return [self.chains, self._collected] if draw.run else [self.chains]

    def _note_gap(self, chain: int, place: int) -> None:
        if chain in self._gaps and 0 < place < len(self.chains.get(chain, ())) - 1:
            heapq.heappush(self._gaps[chain], _gap(self.chains[chain], place))


def check_of_one_run(draws: Iterable[Draw], source: object) -> None:
    """Each chain's draws must come from one run, and follow each other."""
    ledger = Ledger(draws)
    for chain, own in ledger.chains.items():
        runs = {(draw.run, draw.origin) for draw in own if draw.run}
        if len(runs) > 1 or any(b.start < a.end * (1 - 1e-9) for a, b in itertools.pairwise(own)):
            raise ValueError(
                f"In {source}, the draws of chain {chain} do not follow each other: some are from "
                "another run, or are damaged. Give each run a directory, and merge them with "
                "tb.Samples.merge."
            )


def _place(draws: list[Draw], number: int) -> int:
    return bisect.bisect_left(draws, number, key=lambda draw: draw.number)


def _gap(draws: list[Draw], place: int) -> tuple[float, int]:
    return draws[place + 1].start - draws[place - 1].end, draws[place].number
