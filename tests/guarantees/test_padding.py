"""A padding row keeps its value wherever the model is known, and is named where it is not."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

import torch_bayes as tb
from ranks import launch, needs_fork
from support import SAMPLERS, assert_same_bits, flat

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short at max_depth")
every_sampler = pytest.mark.parametrize("kind", SAMPLERS)
RUNNABLE = [kind for kind in SAMPLERS if kind not in (tb.SGFS, tb.SubsampledMetropolis)]
LAST = 4
_generator = torch.Generator().manual_seed(1)
X, Y = (torch.randint(5, shape, generator=_generator) for shape in [(20, 3), (20,)])
LIKELIHOOD = tb.Categorical()


class Bag(nn.Module):
    """Sums its tokens' rows. ``tie`` makes the table the output layer too, in one of two ways."""

    def __init__(self, pad=0.0, tie=None, row=1, layer=nn.Embedding, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = layer(5, 2, padding_idx=row, **options), nn.Linear(2, 5)
        self.embed.weight.detach()[row], self.tie = pad, tie
        if tie == "module":
            self.head.weight = self.embed.weight

    def forward(self, x):
        h = self.embed(x)
        h = h.sum(1) if h.ndim == 3 else h
        return self.head(h) + (h @ self.embed.weight.T if self.tie == "forward" else 0)


def make(kind, params, **settings):
    quick = {"warmup": 0, "num_leapfrog": 2, "max_depth": 2}
    quick = {k: v for k, v in quick.items() if k in inspect.signature(kind).parameters}
    usual = {"lr": 0.02, "num_data": 20, "prior_precision": 1.0, "seed": 3}
    return kind(params, **usual | quick | settings)


def run(model, sampler, steps=4, penalty=lambda: 0):
    def losses(rows=slice(None)):
        each = nn.functional.cross_entropy(model(X[rows]).float(), Y[rows], reduction="none")
        return each + penalty()

    def closure():
        sampler.zero_grad()
        loss = losses().mean()
        if getattr(sampler, "uses_gradients", True):
            loss.backward()
        return loss

    for _ in range(steps):
        sampler.step(losses if isinstance(sampler, tb.SGFS | tb.SubsampledMetropolis) else closure)


def assert_only_the_row_stays(tables, pad):
    assert (tables[..., 1, :] == pad).all()
    assert (tables[..., [0, 2, 3, 4], :] != Bag().embed.weight[[0, 2, 3, 4]]).all()


@every_sampler
@pytest.mark.parametrize("pad", [0.0, 0.5])
def test_the_row_keeps_its_value_under_collect_and_afterwards(kind, pad):
    for layer in (nn.Embedding, nn.EmbeddingBag):
        sampler = make(kind, (model := Bag(pad, layer=layer)).parameters())
        store = tb.RunningAverage(model, X, LIKELIHOOD) if pad else tb.Samples(model)
        with store.collect(sampler):
            run(model, sampler)
        copies = [copy.deepcopy((model, sampler)), pickle.loads(pickle.dumps((model, sampler)))]
        for own, other in [(model, sampler), *copies]:
            run(own, other, 2)
            assert_only_the_row_stays(own.embed.weight, pad)
            assert_same_bits(flat(own), flat(model))


@every_sampler
def test_a_bare_sampler_warns_once_and_the_fix_works(kind):
    model = Bag(0.5)
    with pytest.warns(UserWarning, match=r"Row 1 .*sampler\.keep_padding\(model\)") as caught:
        run(model, bare := make(kind, model.parameters()))
    assert len(caught) == 1
    run(model := Bag(), told := make(kind, model.parameters()).keep_padding(model))
    assert_only_the_row_stays(model.embed.weight, 0)
    saved = [sampler.state_dict() for sampler in (bare, told)]
    assert saved[0].keys() == saved[1].keys()
    assert saved[0]["param_groups"][0].keys() == saved[1]["param_groups"][0].keys()
    assert saved[0]["state"][0].keys() == saved[1]["state"][0].keys()


def test_rows_of_zeros_that_are_no_padding_are_quiet():
    model = nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(6, 5), nn.ReLU())
    model[0].weight.detach()[6] = model[2].weight.detach()[0] = model[2].bias.detach()[0] = 0
    run(model, make(tb.SGLD, model.parameters()))
    assert model[0].weight[6].all()


@every_sampler
@pytest.mark.parametrize("tie", ["module", "forward"])
def test_a_tied_row_is_sampled_as_if_the_sampler_had_not_been_told(kind, tie):
    told, bare = Bag(tie=tie), Bag(tie=tie)
    run(told, make(kind, told.parameters()).keep_padding(told))
    run(bare, make(kind, bare.parameters()))
    assert told.embed.weight[1].all()
    assert_same_bits(flat(told), flat(bare))


class Without(Bag):
    """The same network, in which the last row is no parameter."""

    def __init__(self, pad):
        super().__init__(pad, row=LAST)
        table = self.embed.weight.detach()
        del self.embed
        self.rows, self.pad = nn.Parameter(table[:LAST].clone()), table[LAST:].clone()

    def forward(self, x):
        return self.head(torch.cat([self.rows, self.pad])[x].sum(1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in SAMPLERS),
        (tb.NUTS, {"max_depth": 6, "lr": 0.1}),
        (tb.HMC, {"mass": "dense", "warmup": 20, "persistence": 0.5}),
    ],
)
def test_the_chain_and_its_gibbs_steps_are_those_of_a_network_without_the_row(kind, settings):
    results = []
    for model in (Bag(3.0, row=LAST).double(), Without(3.0).double()):
        table, *head = model.parameters()
        by_column = {"params": [table], "prior_precision": torch.ones(2, dtype=torch.float64)}
        sampler = make(kind, [by_column, {"params": head}], **settings).keep_padding(model)
        gibbs = tb.Gibbs(sampler)
        for _ in range(2):
            run(model, sampler, 1 + settings.get("warmup", 0) // 2)
            gibbs.step()
        results.append([table[:LAST], head, sampler.precisions, sampler.statistics])
    assert_close(*results, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("kind", [tb.SGLD, tb.SGNHT, tb.PSGLD, tb.SGFS])
def test_a_master_copy_keeps_the_row_too(kind):
    model = Bag(0.5).bfloat16()
    run(model, sampler := make(kind, model.parameters()).keep_padding(model))
    assert (model.embed.weight[1] == 0.5).all()
    assert_only_the_row_stays(sampler.state[model.embed.weight]["master"], 0.5)


def test_sparse_gradients_and_the_plain_kernel_give_the_same_chain():
    models = [Bag(), Bag(sparse=True), Bag()]
    for model, fused in zip(models, [None, None, False], strict=True):
        run(model, make(tb.SGHMC, model.parameters(), fused=fused).keep_padding(model))
        assert_close(flat(model), flat(models[0]))
        assert_only_the_row_stays(model.embed.weight, 0)


def test_a_users_proposal_is_corrected_if_it_is_symmetric_and_else_named():
    def walk(correction):
        def proposal(values, generator):
            return [
                v + 0.01 * torch.randn(v.shape, generator=generator) for v in values
            ], correction

        sampler = make(tb.RandomWalk, (model := Bag()).parameters(), proposal=proposal)
        run(model, sampler.keep_padding(model))
        return model.embed.weight

    assert_only_the_row_stays(walk(0.0), 0)
    with pytest.warns(UserWarning, match="proposal moves an embedding's padding row"):
        walk(0.1)


def sampled(model, kind, prior=None, steps=4, **options):
    def sampler(params):
        return make(kind, params, prior_precision=None if prior else 1.0)

    prior = prior and tb.Prior(model, {"*": prior})
    options |= {"sampler": sampler, "prior": prior, "steps": steps, "seed": 0}
    return tb.sample(model, LIKELIHOOD, (X, Y), **options).stack()["embed.weight"]


@pytest.mark.parametrize("kind", RUNNABLE)
def test_sample_keeps_the_row_unless_it_is_tied(kind):
    for options in (
        {"chains": 2, "init": "prior", "gibbs": True, "gibbs_every": 2},
        {"init": "reset", "prior": Normal(1.0, 2.0)},
    ):
        assert_only_the_row_stays(sampled(Bag(0.5), kind, **options)[:, -1], 0.5)
    for tie in ("module", "forward"):
        assert sampled(Bag(tie=tie), kind, chains=2)[:, -1, 1].all()


@pytest.mark.parametrize("kind", [tb.SGLD, tb.HMC])
@pytest.mark.parametrize("tie", [None, "forward"])
def test_sample_with_gibbs_steps_is_the_plain_loop_and_resumes(kind, tie, tmp_path):
    gibbs = tb.Gibbs(sampler := make(kind, (model := Bag(0.5, tie)).parameters()))
    for _ in range(3):
        run(model, sampler.keep_padding(model), 2)
        gibbs.step()
    for steps in (2, 6):
        tables = sampled(
            Bag(0.5, tie), kind, None, steps, gibbs=True, gibbs_every=2, directory=tmp_path
        )
    assert_close(tables[0, -1], model.embed.weight)


def test_a_prior_draws_and_pulls_on_no_padding_row_but_a_tied_one():
    prior = tb.Prior(model := Bag(0.5), {"*": Normal(1.0, 2.0)})
    samples = prior.sample(3, seed=0)
    assert_only_the_row_stays(samples.stack()["embed.weight"], 0.5)
    assert_close(prior.functions(X, 3, seed=0), samples.outputs(X))
    sampler = make(tb.SGLD, model.parameters(), prior_precision=0).keep_padding(model)
    run(model, sampler, penalty=lambda: prior.penalty(20))
    assert_only_the_row_stays(model.embed.weight, 0.5)

    assert tb.Prior.width_scaled(Bag(tie="module")).sample(1)[0]["embed.weight"].all()
    model.embed.weight.detach()[1] = 3.0  # As a sampler moves one that forward ties.
    assert_close(
        torch.autograd.grad(prior.log_prob(), model.embed.weight)[0][1], -torch.ones(2) / 2
    )


@pytest.mark.parametrize("in_blocks", [False, True])
def test_the_distillers_teacher_keeps_the_row(in_blocks, monkeypatch):
    monkeypatch.setattr("torch_bayes.compiling.tracing._compiled", lambda traced, example: traced)
    teacher, student = Bag(0.5), Bag()
    sampler, optimizer = make(tb.SGHMC, teacher.parameters()), torch.optim.SGD(student.parameters())
    distiller = tb.Distiller(teacher, sampler, student, optimizer, likelihood=LIKELIHOOD)
    distiller.fit((X, Y), steps=5, compile=in_blocks)
    assert_only_the_row_stays(teacher.embed.weight, 0.5)


def on_ranks_shards(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    tables = []
    for row, tie in [(1, None), (LAST, None), (LAST, "forward")]:
        model = fully_shard(Bag(0.5, tie, row), mesh=init_device_mesh("cpu", (2,)))
        sampler = make(tb.SGHMC, model.parameters())
        model(X)
        run(model, sampler.keep_padding(model))
        tables.append(model.embed.weight.full_tensor().detach())
    return tables


@needs_fork
@pytest.mark.slow
def test_shards_keep_the_row(tmp_path):
    expected = []
    for row, tie in [(1, None), (LAST, None), (LAST, "forward")]:
        run(model := Bag(0.5, tie, row), make(tb.SGHMC, model.parameters()).keep_padding(model))
        expected.append(model.embed.weight)
    assert_close(launch([__file__], 2, tmp_path)[on_ranks_shards], [expected] * 2)


def test_laplaces_draws_keep_the_row():
    draws = tb.Laplace(Bag(), LIKELIHOOD).fit((X, Y)).sample(3).stack()["embed.weight"]
    assert draws.std(1).amax((0, 2)).sign().tolist() == [1, 0, 1, 1, 1]
