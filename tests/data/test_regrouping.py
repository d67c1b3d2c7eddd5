import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_bayes.data.batches import Batch
from torch_bayes.data.regrouping import regrouped, thinned

sizes = st.lists(st.integers(1, 700), min_size=1, max_size=8)


def numbered(counts, widths=None):
    parts = torch.arange(sum(counts)).split(counts)
    widths = widths or [1] * len(counts)
    return [Batch({"x": y[:, None].repeat(1, w)}, y) for y, w in zip(parts, widths, strict=False)]


@given(sizes, st.lists(st.integers(1, 2), min_size=8, max_size=8))
def test_regrouping_keeps_every_row_in_its_place(counts, widths):
    found = list(regrouped(numbered(counts, widths)))
    assert torch.equal(torch.cat([batch.targets for batch in found]), torch.arange(sum(counts)))
    assert all(torch.equal(batch.inputs["x"][:, 0], batch.targets) for batch in found)
    assert all(batch.size() <= 1024 for batch in found)


def test_small_batches_are_joined_though_their_memory_is_reused():
    row = torch.zeros(1)
    [joined] = regrouped(Batch(row.fill_(number), None) for number in range(4))
    assert joined.inputs.tolist() == [0, 1, 2, 3]
    assert len([*regrouped([Batch(["a text"], row)] * 3)]) == 3


@given(sizes, st.floats(0.01, 1.5))
def test_thinning_is_even_and_ignores_the_batching(counts, share):
    def rows(counts):
        return [row for own in thinned(numbered(counts), share, 0) for row in own.targets.tolist()]

    found, share = rows(counts), min(share, 1)
    assert found == rows([sum(counts)])
    assert abs(len(found) - share * sum(counts)) <= 1
    assert all(abs(row - place / share) <= 1 / share + 1 for place, row in enumerate(found))
