"""Work and memory that must not grow faster than the job. Counted, not timed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_bayes as tb
from torch_bayes.prediction import gaussian_mixture as prediction
from torch_bayes.samples import ledger


def by_scanning(book):
    draws = max(book.chains.values(), key=len)
    inner = range(1, len(draws) - 1)
    return draws[min(inner, key=lambda i: draws[i + 1].start - draws[i - 1].end, default=0)]


@given(
    most=st.integers(2, 8),
    events=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1.0, 0.5, 0.3, 0])), min_size=30),
)
def test_thinning_drops_the_draw_that_a_scan_would(most, events):
    book = ledger.Ledger()
    for chain, weight in events:
        if weight:
            book.append(book.next_draw(chain, weight))
        elif chain in book.chains:  # As resuming does.
            book.remove(book.chains[chain][-1])
        if len(book) > most:
            assert book.most_redundant() == by_scanning(book)
            book.remove(book.most_redundant())
        assert [book[index] for index in range(-len(book), len(book))] == 2 * book.draws()


def test_thinning_looks_at_a_few_gaps_a_draw(monkeypatch):
    looks, gap, book = [], ledger._gap, ledger.Ledger()
    monkeypatch.setattr(ledger, "_gap", lambda *both: looks.append(1) or gap(*both))
    for _ in range(2000):
        book.append(book.next_draw(0, 1.0))
        if len(book) > 1000:
            book.remove(book.most_redundant())
    assert 1000 < len(looks) < 10 * 2000


class Largest(torch.overrides.TorchFunctionMode):
    """The most values in any new tensor."""

    def __init__(self, *given):
        super().__init__()
        self.size, self.given = 0, {tensor.untyped_storage().data_ptr() for tensor in given}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in self.given:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(
    "quantity",
    [
        lambda p: torch.stack(p.interval(0.9)),
        lambda p: p.mean,
        lambda p: p.variance,
        lambda p: p.epistemic_variance,
        lambda p: p.log_prob(torch.zeros(7, 2)),
    ],
)
def test_a_mixture_works_in_chunks_with_the_same_values_and_gradients(quantity, monkeypatch):
    means, noise = torch.randn(20, 7, 2).double().requires_grad_(), torch.rand(20, 7, 2).double()
    mixture = prediction.GaussianMixture(means, noise, torch.rand(20).double().softmax(0))
    expected = quantity(mixture)
    monkeypatch.setattr(prediction, "_VALUES_AT_ONCE", 80)
    with Largest(means, noise) as largest:
        found = quantity(mixture)
    assert largest.size <= 80
    torch.testing.assert_close(
        *([t, *torch.autograd.grad(t.sum(), means)] for t in (found, expected))
    )


def test_a_laplace_fit_takes_no_more_passes_for_more_layers(tmp_path, monkeypatch):
    def fitted(depth):
        layers = (layer for _ in range(depth) for layer in (nn.Linear(2, 2), nn.Tanh()))
        model, passes = nn.Sequential(*layers).double(), []
        model.register_forward_hook(lambda *_: passes.append(1))
        return tb.Laplace(model, tb.Gaussian(1.0)).fit((x, x)), len(passes)

    x = torch.randn(5, 2).double()
    (_, few), (deep, many) = fitted(2), fitted(5)
    assert few == many
    monkeypatch.setattr("torch_bayes.laplace.symmetry._MOST_LAYERS", 4)
    deep.save(path := tmp_path / "file")
    with pytest.raises(ValueError, match=r"only if log_mode_count\(\) was called before save"):
        tb.Laplace.load(path, deep.model).log_mode_count()
    count = deep.log_mode_count()
    deep.save(path)
    assert tb.Laplace.load(path, deep.model).log_mode_count() == count > 0
