"""One chain over FSDP2, and its checkpoints, against the same run in one process.

Each ``on_ranks`` function runs on three gloo ranks, and the test after it judges what they return.
"""

import contextlib
import copy
import errno
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard

import torch_bayes as tb
from one_chain import (
    RANKS,
    SETTINGS,
    N,
    X,
    assert_equal_to_rounding,
    collected,
    network,
    sghmc,
    sharded,
    train,
    weights,
)
from ranks import error_of, needs_fork
from support import assert_same_bits
from torch_bayes.distributed import shards

pytestmark = needs_fork


def meshes():
    pair = dist.new_group([0, 1])
    yield init_device_mesh("cpu", (RANKS,))
    yield init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("replicate", "shard"))
    yield init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("replicate", "shard"))
    if dist.get_rank() < 2:
        yield DeviceMesh.from_group(pair, "cpu")


def after_noise_alone(model, **settings):
    sampler = sghmc(model, **settings)
    for _ in range(3):
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        sampler.step()
    return weights(model)


NOISE_CASES = [
    (torch.float32, {}),
    (torch.bfloat16, {"prior_mean": 3.0}),
    (torch.float16, {"prior_precision": torch.tensor(2.0)}),
]


def on_ranks_noise(rank, folder):
    return [
        [after_noise_alone(sharded(network(dtype), mesh), **own) for dtype, own in NOISE_CASES]
        for mesh in meshes()
    ]


def test_the_noise_has_the_same_bits_at_any_number_of_shards(results):
    expected = [after_noise_alone(network(dtype), **own) for dtype, own in NOISE_CASES]
    assert_same_bits(results[on_ranks_noise], [[expected] * count for count in (4, 4, 3)])


def adaptive(model):
    """Samplers that keep more state, each within bounds that some weights reach."""
    settings = SETTINGS | {"bounds": (-0.6, 0.6)}
    params = list(model.parameters())
    return [tb.PSGLD(params, 0.01, warmup=3, **settings), tb.SGNHT(params, 0.05, **settings)]


def after_adaptive_steps(model, rank=0, count=1):
    for sampler in adaptive(model):
        train(model, sampler, 5, rank, count)
    return weights(model)


def after_adam(model, rank=0, count=1):
    """Its floor is a mean over each whole tensor."""
    prior = {"weight_decay": 0.1, "prior_mean": "initial"}
    sampler = tb.AdamSGHMC(model.parameters(), 0.01, num_data=N, warmup=3, seed=5, **prior)
    train(model, sampler, 6, rank, count)
    return weights(model)


def on_ranks_adam(rank, folder):
    models = sharded(network()), nn.parallel.DistributedDataParallel(network())
    return [after_adam(model, rank, RANKS) for model in models]


def test_adam_sghmc_runs_one_chain_over_shards_and_replicas(results):
    assert_equal_to_rounding(results[on_ranks_adam], [[after_adam(network())] * 2] * RANKS)


def on_ranks_adaptive(rank, folder):
    models = sharded(network()), nn.parallel.DistributedDataParallel(network())
    found = [after_adaptive_steps(model, rank, RANKS) for model in models]
    model, outside = sharded(network()), network()
    outside[0].weight.detach()[-1] = 9  # Only the last rank holds this row.
    return found, [
        error_of(adaptive, sharded(outside)),
        error_of(tb.Gibbs, sghmc(model)),
        error_of(lambda: tb.Prior.width_scaled(model).penalty(N)),
        error_of(sghmc(model).spread_over, local_data=8),
    ]


def test_psgld_and_sgnht_run_one_chain_over_shards_and_replicas(results):
    expected = after_adaptive_steps(network())
    for found, errors in results[on_ranks_adaptive]:
        assert_equal_to_rounding(found, [expected] * 2)
        causes = "starts outside", "whole parameters", "whole parameters", "equal shares"
        assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors


def by_row(model):
    precision = torch.arange(1.0, 8.0)[:, None]
    groups = [{"params": [model[0].weight], "prior_precision": precision}]
    return tb.SGLD(groups, 0.05, num_data=N, weight_decay=0, seed=1)


def on_ranks_fsdp(rank, folder):
    alive, most_alive, gather = weakref.WeakSet(), [0], shards.whole

    def whole(tensor):
        alive.add(result := gather(tensor).clone())
        most_alive[0] = max(most_alive[0], len(alive))
        return result

    with mock.patch.object(shards, "whole", whole):
        samples = collected(model := sharded(network()), rank, RANKS, folder / "fsdp")
    with torch.no_grad():
        model(X.double())  # This leaves the root's parameters gathered.
    samples.add(weight=0.1)
    in_memory = collected(sharded(network()), rank, RANKS)
    if rank == 0:
        in_memory.save(folder / "fsdp.safetensors")
    train(other := sharded(network()), by_row(other), 3, rank, RANKS)
    refusals = error_of(samples.predict, X), error_of(in_memory.stack)
    return most_alive[0], samples[-1], refusals, weights(other)


def test_fsdp_collects_the_one_process_draws_a_tensor_at_a_time(results):
    expected = collected(model := network())
    saved = tb.Samples.load(results.folder / "fsdp.safetensors", network(seed=1))
    assert_equal_to_rounding(saved.stack(), expected.stack())
    expected.add(weight=0.1)
    loaded = tb.Samples.load(results.folder / "fsdp", network(seed=1))
    assert_equal_to_rounding(loaded.stack(), expected.stack())
    train(other := network(), by_row(other), 3)
    for rank, (most_alive, last, refusals, with_prior) in enumerate(results[on_ranks_fsdp]):
        assert 1 <= most_alive <= 2  # Of four: the one being written, and the next.
        assert_equal_to_rounding([last, with_prior], [model.state_dict(), weights(other)])
        assert "Build the plain model" in refusals[0]
        assert ("first rank alone" if rank else "no error") in refusals[1]


def with_frozen_body(model):
    model[0].requires_grad_(False)
    return model


def on_ranks_fsdp_head(rank, folder):
    collected(sharded(with_frozen_body(network())), rank, RANKS, folder / "head")
    replicas = init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("replicate", "shard"))
    tb.Samples(sharded(with_frozen_body(network()), replicas), directory=folder / "replicas").add()


def test_a_sharded_body_has_the_digest_of_the_plain_one(results):
    assert results[on_ranks_fsdp_head] == [None] * RANKS
    stack = tb.Samples.load(results.folder / "head", network()).stack()
    assert len(tb.Samples.load(results.folder / "replicas", network()).stack()) == 2
    assert list(stack) == ["2.weight", "2.bias"]
    assert_equal_to_rounding(stack, collected(with_frozen_body(network())).stack())
    with pytest.raises(ValueError, match=r"0\.weight is not what it was"):
        tb.Samples.load(results.folder / "head", network(seed=1))


def on_ranks_fsdp_faults(rank, folder):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        full = error_of(collected, sharded(network()), rank, RANKS, folder / "full")

    samples = tb.Samples(model := sharded(network()))
    if rank == 1:
        shards.local(model[0].bias)[0] = torch.nan
    by_column = sharded(
        nn.Sequential(nn.Linear(6, 3, bias=False)), shard_placement_fn=lambda _: Shard(1)
    )
    with contextlib.redirect_stderr(None):
        old = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    return (
        full,
        error_of(samples.add),
        error_of(sghmc, by_column),
        error_of(lambda: sghmc(old).ranks),
        error_of(tb.save_checkpoint, model.state_dict(), folder / "shards"),
    )


def test_faults_under_fsdp_reach_every_rank(results):
    for full, diverged, by_column, old, in_one_file in results[on_ranks_fsdp_faults]:
        assert "no room to write" in full
        assert diverged.startswith("DivergenceError")
        assert "only its first axis" in by_column
        assert "fully_shard instead" in old
        assert "Use torch.distributed.checkpoint" in in_one_file
    assert not list((results.folder / "full").glob("*.safetensors*"))


def save(model, sampler, path, **options):
    state = dict(zip(("model", "sampler"), get_state_dict(model, sampler), strict=True))
    dcp.save(state, checkpoint_id=path, **options)


def resumed(model, path, **options):
    sampler = sghmc(model, lr=0.9, seed=77)
    state = dict(zip(("model", "sampler"), get_state_dict(model, sampler), strict=True))
    dcp.load(state, checkpoint_id=path, **options)
    set_state_dict(
        model, sampler, model_state_dict=state["model"], optim_state_dict=state["sampler"]
    )
    return sampler


def on_ranks_checkpoint(rank, folder):
    *_, pair = meshes()
    outcomes = {}
    for dtype in (torch.float64, torch.bfloat16):
        model, path = sharded(network(dtype)), folder / str(dtype)
        samples = tb.Samples(model, directory=folder / f"draws of {dtype}")
        with samples.collect(sampler := sghmc(model), burn_in=2, every=2):
            train(model, sampler, 5, rank, RANKS)
            save(model, sampler, path)
            train(model, sampler, 3, rank, RANKS)
        again = sharded(network(dtype, seed=1))
        train(again, resumed(again, path), 3, rank, RANKS)
        outcomes[dtype] = weights(model), weights(again)

    if rank < 2:
        model = sharded(network(seed=1), pair)
        sampler = resumed(model, folder / str(torch.float64), process_group=pair.get_group())
        samples = tb.Samples(model, directory=folder / f"draws of {torch.float64}")
        with samples.collect(sampler, burn_in=2, every=2):
            train(model, sampler, 5, rank, 2)
    dist.barrier()
    return outcomes


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_distributed_checkpoint_resumes_on_three_ranks_two_or_one(results):
    for outcomes in results[on_ranks_checkpoint]:
        for unbroken, again in outcomes.values():
            assert_same_bits(again, unbroken)
    expected = collected(model := network(), steps=10)
    on_two = tb.Samples.load(results.folder / f"draws of {torch.float64}", model)
    assert_equal_to_rounding(on_two.stack(), expected.stack())
    alone = network(seed=1)
    train(alone, resumed(alone, results.folder / str(torch.float64)), 5)
    assert_equal_to_rounding(weights(alone), weights(model))


def on_ranks_plain_checkpoint(rank, folder):
    train(plain := network(), sampler := sghmc(plain), 5)
    model = sharded(copy.deepcopy(plain))
    (spread := sghmc(model)).load_state_dict(sampler.state_dict())
    train(model, spread, 3, rank, RANKS)
    return weights(model)


def test_a_one_process_checkpoint_resumes_on_shards(results):
    collected(model := network())
    assert_equal_to_rounding(results[on_ranks_plain_checkpoint], [weights(model)] * RANKS)
