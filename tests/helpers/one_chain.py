"""A small chain that runs alike in one process, over DDP and over FSDP2."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import torch_bayes as tb
from torch_bayes.distributed import shards

RANKS, N = 3, 24
SETTINGS = {"num_data": N, "prior_precision": 1.0, "seed": 5}
_generator = torch.Generator().manual_seed(1)
X, Y = torch.randn(N, 3, generator=_generator), torch.randint(2, (N,), generator=_generator)


def network(dtype=torch.float64, seed=0):
    """Shards of seven rows begin inside a group of four normals, and of two rows some are empty."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 2)).to(dtype)


def sharded(model, mesh=None, **options):
    mesh = init_device_mesh("cpu", (RANKS,)) if mesh is None else mesh
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def sghmc(model, **settings):
    return tb.SGHMC(model.parameters(), **SETTINGS | {"lr": 0.05} | settings)


def train(model, sampler, steps, rank=0, count=1):
    first = next(model.parameters())
    x, y = X[rank::count].to(first.device, first.dtype), Y[rank::count].to(first.device)
    for _ in range(steps):
        torch.randn(rank)  # Each rank uses up another amount of the global stream.
        sampler.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        sampler.step()


def weights(model):
    return [shards.whole(param).detach().cpu().clone() for param in model.parameters()]


def collected(model, rank=0, count=1, directory=None, steps=8, chain=0, **options):
    sampler = sghmc(model, chain=chain)
    samples = tb.Samples(model, tb.Categorical(), directory=directory, **options)
    with samples.collect(sampler, burn_in=2, every=2, chain=chain):
        train(model, sampler, steps, rank, count)
    return samples


def assert_equal_to_rounding(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-12)
