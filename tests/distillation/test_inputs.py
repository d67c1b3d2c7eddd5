import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb
from support import assert_within_error

POOL = torch.arange(4.0).unsqueeze(1)


def test_noise_has_the_given_sd():
    moved = tb.NoisyInputs(0.3)(torch.ones(20_000, 1)) - 1
    assert stats.kstest(moved.flatten().numpy(), stats.norm(0, 0.3).cdf).pvalue > 1e-4


def test_mixtures_lie_evenly_between_two_inputs():
    mixed = tb.MixedPairs()(torch.eye(1000))
    assert ((mixed > 0).sum(1) <= 2).all()
    torch.testing.assert_close(mixed.sum(1), torch.ones(1000))
    assert stats.kstest(mixed.diagonal().numpy(), "uniform").pvalue > 1e-4
    assert_within_error(tb.MixedPairs(0.5)(torch.zeros(20_000)) ** 2, 0.25)


def test_the_box_is_filled_evenly():
    points = tb.UniformBox([-1, 10], [1, 15], count=5000)(torch.zeros(3, 2).double())
    assert points.dtype == torch.float64
    for column, start_and_width in zip(points.T, [(-1, 2), (10, 5)], strict=True):
        assert stats.kstest(column.numpy(), "uniform", start_and_width).pvalue > 1e-4


@pytest.mark.parametrize(
    "data",
    [
        POOL,
        (POOL, POOL),
        {"x": POOL, "labels": POOL},
        TensorDataset(POOL),
        DataLoader(TensorDataset(POOL, POOL)),
        DataLoader(torch.cat([POOL, POOL + 9]), 3, sampler=range(4)),
    ],
)
def test_unlabelled_rows_are_equally_likely(data):
    rows = tb.UnlabelledInputs(data)({"anything": torch.zeros(2000)})
    if isinstance(data, dict):
        [rows] = rows.values()
    assert rows.shape == (2000, 1)
    assert_within_error(rows == POOL.T, 0.25, resolves=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.NoisyInputs(-1), "std"),
        (lambda: tb.MixedPairs()(POOL.long()), "For tokens"),
        (lambda: tb.UniformBox(1, 0), "low ≤ high"),
        (lambda: tb.UniformBox([0, 0], [1, 1, 1]), "one shape"),
        (lambda: tb.UniformBox([0, 0], 1)(POOL), "one for each feature"),
        (lambda: tb.UnlabelledInputs(POOL[:0]), "empty"),
        (lambda: tb.UnlabelledInputs(iter(POOL)), "indexable Dataset"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
