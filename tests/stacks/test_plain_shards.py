"""An update in plain torch gives one chain, in one process, over DDP and over FSDP2."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from one_chain import RANKS, SETTINGS, assert_equal_to_rounding, network, sharded, train, weights
from own_samplers import LeimkuhlerMatthews
from ranks import needs_fork

pytestmark = needs_fork


class Normalised(LeimkuhlerMatthews):
    def update(self, move):
        move.grad /= 1 + move.grad.square().sum()  # Of the whole parameter.
        super().update(move)


def moved(model, *share):
    settings = SETTINGS | {"prior_precision": torch.tensor(2.0)}
    train(model, Normalised(model.parameters(), 0.05, **settings), 3, *share)
    return weights(model)


def on_ranks_plain(rank, folder):
    wide = [moved(wrap(network()), rank, RANKS) for wrap in (DistributedDataParallel, sharded)]
    return wide, moved(sharded(network(torch.bfloat16)), rank, RANKS)


@pytest.mark.slow
def test_a_plain_update_is_the_same_chain_on_any_ranks(results):
    for wide, narrow in results[on_ranks_plain]:
        assert_equal_to_rounding(wide, 2 * [moved(network())])
        torch.testing.assert_close(narrow, moved(network(torch.bfloat16)), rtol=0, atol=0.01)
