"""A whole graph works as one batch, or the error shows the way, and that way is right."""

import pytest
import torch
from torch import nn

import torch_bayes as tb
from dense import Dense, assert_matches_dense

NOISE, THE_WAY = tb.Gaussian(0.5), r"A whole graph is one example: pass \(x\[None\]"
SUMS = {
    "index": lambda h, e, n: torch.zeros_like(h).index_add(0, e[0], h[e[1]]),
    "select": lambda h, e, n: torch.zeros_like(h).index_add(0, e[0], h.index_select(0, e[1])),
    "matrix": lambda h, e, n: h.new_zeros(n, n).index_put((e[0], e[1]), h.new_ones(())) @ h,
}


class Convolution(nn.Module):
    def __init__(self, nodes, kind="index"):
        super().__init__()
        self.first, self.last = nn.Linear(2, 3).double(), nn.Linear(3, 1).double()
        self.nodes, self.kind, self.edges = nodes, kind, torch.randint(nodes, (2, 30))

    def forward(self, x, edges=None):
        edges = self.edges if edges is None else edges
        return self.last(SUMS[self.kind](self.first(x), edges, self.nodes).tanh())


def graph(nodes=8, kind="index"):
    return Convolution(nodes, kind), torch.randn(nodes, 2).double(), torch.randn(nodes, 1).double()


def stacked(model, graphs):
    return torch.stack([model(x, model.edges) for x in graphs])


def sampler(params):
    return tb.SGLD(params, 1e-3, num_data=8, prior_precision=1.0)


def sample(model, data, **options):
    return tb.sample(model, NOISE, data, sampler=sampler, steps=20, chains=2, seed=0, **options)


@pytest.mark.parametrize("kind", SUMS)
def test_each_route_that_splits_the_nodes_shows_the_way(kind):
    model, x, y = graph(kind=kind)
    samples = sample(model, (x, y))
    for route in [
        lambda: sample(model, (x, y), batch_size=3),
        lambda: sample(model, ({"x": x, "edges": model.edges}, y), batch_size=3),
        lambda: tb.predict(model, x, NOISE, batch_size=3),
        lambda: tb.predict(model, {"x": x, "edges": model.edges}, NOISE, batch_size=3),
        lambda: samples.predict(x, batch_size=3),
        lambda: tb.diagnose(samples, (x, y), sampler=sampler),
        lambda: tb.Laplace(model, NOISE).fit((x, y)),
        lambda: tb.Laplace(model, NOISE).fit((x, y), batch_size=3),
        lambda: tb.Laplace(model, NOISE).fit(({"x": x, "edges": model.edges}, y)),
        lambda: tb.train_with_evidence(model, NOISE, (x, y)),
    ]:
        with pytest.raises((ValueError, IndexError, RuntimeError), match=THE_WAY):
            route()


def test_other_faults_do_not_speak_of_graphs():
    for model, x in [(nn.Embedding(3, 1), torch.tensor([5])), (nn.Linear(2, 1), torch.ones(2, 3))]:
        with pytest.raises((IndexError, RuntimeError)) as caught:
            tb.predict(model, x, NOISE)
        assert not hasattr(caught.value, "__notes__")


def test_sampling_and_predicting_take_the_graph_whole_or_as_one_example():
    model, x, y = graph()
    whole, one = sample(model, (x, y)), sample(model, (x[None], y[None]), forward=stacked)
    torch.testing.assert_close(one.stack(), whole.stack())
    both = {"x": x, "edges": model.edges}
    torch.testing.assert_close(sample(model, (both, y)).stack(), whole.stack())
    torch.testing.assert_close(one.predict(x[None]).mean[0], whole.predict(both).mean)
    torch.testing.assert_close(tb.predict(model, both, NOISE).mean, model(x).detach())
    assert len(tb.diagnose(one, (x[None], y[None]), sampler=sampler).figures.readings) == 2


@pytest.mark.parametrize("nodes", [7, 8])
@pytest.mark.parametrize("structure", ["full", "gram", "diag"])
def test_the_way_gives_the_dense_laplace(nodes, structure):
    model, x, y = graph(nodes)
    laplace = tb.Laplace(model, NOISE, structure=structure, forward=stacked)
    dense = Dense(model, NOISE, x, y)
    plain = dense.model
    dense.model = lambda graphs: stacked(plain, graphs)
    assert_matches_dense(laplace.fit((x[None], y[None])), dense, torch.stack([x, -x]))
