"""A ``num_data`` that is not what the loss counts is loud, and a right one is quiet."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import torch_bayes as tb
from torch_bayes.screening import counting
from torch_bayes.screening.rows import check_data

X = torch.linspace(-1, 1, 180).view(60, 3)
Y, LABELS = X.sum(1), (X[:, 0] > 0).long()
HALF = LABELS.where(torch.arange(60) < 30, -100)
IMAGES = torch.linspace(-1, 1, 640).view(10, 1, 8, 8)
SEQUENCES, TOKENS = X.view(12, 5, 3), LABELS.view(12, 5)
PADDED = TOKENS.where(torch.arange(5) < 3, -100)


class Lazy(TensorDataset):
    """Its values are known only by reading it."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        random.random()
        return super().__getitem__(index)


class Summed(tb.Likelihood):
    def loss(self, output, target):
        return (output.flatten() - target).square().sum()


def regression(data):
    return nn.Linear(3, 1), tb.Gaussian(1.0), data


def classes(data):
    return nn.Linear(3, 2), tb.Categorical(), data


def sgld(params, num_data):
    return tb.SGLD(params, 1e-3, num_data=num_data, prior_precision=1.0)


def by_sample(model, likelihood, data, num_data, batch_size=None):
    options = {"sampler": lambda p: sgld(p, num_data), "steps": 1, "batch_size": batch_size}
    assert len(tb.sample(model, likelihood, data, **options)) == 1


def by_check(model, likelihood, data, num_data, batch_size=None):
    check_data(sgld(model.parameters(), num_data), model, likelihood, data, batch_size, None)


# The problem, right numbers with the one to be advised first, and wrong ones.
CASES = {
    "rows": (lambda: regression((X, Y)), [60], [50, 70, 1]),
    "images": (lambda: (nn.Conv2d(1, 1, 1), tb.Gaussian(1.0), (IMAGES, IMAGES)), [80], [10, 640]),
    "outputs": (lambda: (nn.Linear(3, 3), tb.Gaussian(1.0), (X, X)), [60], [180]),
    "labels": (lambda: (nn.Linear(3, 3), tb.Bernoulli(), (X, (X > 0).float())), [60], [180]),
    "padded": (lambda: classes({"input": SEQUENCES, "labels": PADDED}), [36], [12, 60]),
    "list": (lambda: classes([(X[:40], HALF[:40]), (X[40:], HALF[40:])]), [30], [60, 2]),
    "repeated": (lambda: regression(3 * [(X, Y)]), [60], [180]),
    "loader": (lambda: classes(DataLoader(TensorDataset(X, HALF), 8, True)), [30], [60, 8]),
    "subset": (
        lambda: classes(DataLoader(Subset(TensorDataset(X, HALF), range(20, 60)), 8)),
        [10],
        [40],
    ),
    "sampled subset": (
        lambda: regression(DataLoader(Lazy(X, Y), 8, sampler=SubsetRandomSampler(range(20)))),
        [20],
        [60],
    ),
    "drop_last": (
        lambda: regression(DataLoader(Lazy(X, Y), 25, drop_last=True)),
        [60, 50],
        [25, 2],
    ),
    "lazy labels": (lambda: classes(DataLoader(Lazy(X, HALF), 10)), [60, 30], [10, 6, 100]),
    "lazy, shuffled": (lambda: classes(DataLoader(Lazy(X, LABELS), 30, True)), [60], [34]),
    "lazy tokens": (lambda: classes(DataLoader(Lazy(SEQUENCES, PADDED), 2)), [36, 60], [12, 99]),
}


@pytest.mark.parametrize("run", [by_sample, by_check])
@pytest.mark.parametrize("case", CASES)
def test_the_warning_gives_the_number_that_the_loss_counts(run, case):
    problem, right, wrong = CASES[case]
    for num_data in right:
        run(*problem(), num_data)
    for num_data in wrong:
        with pytest.warns(UserWarning, match=rf"pass (about )?num_data={right[0]}\."):
            run(*problem(), num_data)


@pytest.mark.parametrize("run", [by_sample, by_check])
def test_an_unknown_count_is_quiet_unless_it_is_the_minibatchs(run):
    dataset = TensorDataset(X, Y)
    for sampler in (DistributedSampler(dataset, 3, 0), WeightedRandomSampler(Y.exp(), 20)):
        run(*regression(DataLoader(dataset, 5, sampler=sampler)), 60)
    run(*regression(iter([(X[:5], Y[:5])])), 60)
    run(nn.Linear(3, 1), Summed(), (X, Y), 1)
    with pytest.warns(UserWarning, match="pass num_data=60"):
        run(nn.Linear(3, 1), Summed(), (X, Y), 5, batch_size=5)


def test_a_rank_may_hold_a_share(monkeypatch):
    monkeypatch.setattr(counting, "has_peers", lambda: True)
    by_check(*regression((X, Y)), 120)
    with pytest.warns(UserWarning, match="too wide"):
        by_check(*regression((X, Y)), 30)


def test_the_check_reads_one_batch_and_leaves_no_trace():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Dropout())
    sampler, generator = sgld(model.parameters(), 10), torch.Generator()
    loader = DataLoader(dataset := Lazy(IMAGES, IMAGES), 2, shuffle=True, generator=generator)

    def state():
        tensors = [torch.get_rng_state(), generator.get_state(), *model.state_dict().values()]
        return [tensor.tolist() for tensor in tensors], random.getstate()

    before = state()
    with pytest.warns(UserWarning, match="over 80 tokens or positions"):
        check_data(sampler, model, tb.Gaussian(1.0), loader, None, None)
    assert (dataset.reads, state()) == (2, before)
