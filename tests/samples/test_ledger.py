"""The ledger's own costs and bookkeeping, on long chains."""

from torch_bayes.samples.ledger import Draw, Ledger


class Counted(Draw):
    """Counts each time that a ledger looks at it."""

    looks = 0

    @property
    def run(self):
        Counted.looks += 1
        return super().run

    def __eq__(self, other):
        Counted.looks += 1
        return super().__eq__(other)


def test_adding_or_dropping_a_draw_does_not_scan_its_chain():
    ledger, Counted.looks = Ledger(), 0
    for _ in range(500):
        ledger.append(Counted(*ledger.next_draw(0, 1.0)))
        assert ledger.last_collected(0) is None
    for draw in reversed(ledger.draws()):
        ledger.remove(draw)
    assert len(ledger) == 0
    assert Counted.looks <= 4 * 500


def test_the_last_collected_draw_follows_what_is_added_and_dropped():
    ledger = Ledger()
    for step in (1, None, 2, None):
        ledger.append(ledger.next_draw(0, 1.0, step, step and "a run"))
    first, by_hand, second, last = ledger.draws()
    assert ledger.last_collected(0) == second
    ledger.remove(second)
    assert ledger.last_collected(0) == first
    ledger.remove(first)
    assert (ledger.last_collected(0), ledger.draws()) == (None, [by_hand, last])
