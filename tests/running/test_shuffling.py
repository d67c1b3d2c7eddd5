import torch
from scipy import stats

from support import assert_same_bits
from torch_bayes.running import shuffling
from torch_bayes.running.shuffling import Shuffle

CPU = torch.device("cpu")


def test_an_epoch_repeats_no_row_and_leaves_out_different_ones():
    epochs = Shuffle(0, 1, 23, 5, CPU).rows(0, 40).view(10, 20)
    assert all(len(epoch.unique()) == 20 for epoch in epochs)
    assert epochs.unique().tolist() == list(range(23))


def test_all_orders_are_as_likely_and_independent_over_chains_and_epochs():
    rows = Shuffle(0, 200, 3, 3, CPU).rows(0, 200)
    orders = 3 * rows[..., 0] + rows[..., 1]
    for first, second in [(orders[::2], orders[1::2]), (orders[:, ::2], orders[:, 1::2])]:
        counts = (9 * first + second).unique(return_counts=True)[1]
        assert len(counts) == 36
        assert stats.chisquare(counts.numpy()).pvalue > 1e-4


def test_rows_depend_on_the_seed_the_chain_and_the_step_alone(device, monkeypatch):
    expected = Shuffle(7, 2, 50, 8, CPU).rows(0, 100)
    monkeypatch.setattr(shuffling, "_KEYS_AT_ONCE", 60)
    assert_same_bits(
        Shuffle(7, 5, 50, 8, torch.device(device)).rows(31, 69)[:, :2].cpu(), expected[31:]
    )
    assert not torch.equal(Shuffle(8, 2, 50, 8, CPU).rows(0, 100), expected)
