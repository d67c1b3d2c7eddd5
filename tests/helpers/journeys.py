"""Short uses of the whole public API. Each takes a device and a folder, and gives its results."""

import functools
import warnings

import torch
from torch import distributions, nn
from torch.utils._pytree import tree_map

import torch_bayes as tb

JOURNEYS = {}
COMMON = {"num_data": 24, "prior_precision": 1.0, "seed": 0}
_numbers = torch.Generator().manual_seed(0)
X, Y = torch.randn(24, 3, generator=_numbers), torch.randn(24, 1, generator=_numbers)
LABELS = torch.randint(3, (24,), generator=_numbers)


def journey(function=None, **cases):
    """With ``cases``, the function takes each of them as a first argument."""
    if function is None:
        return functools.partial(journey, **cases)
    named = {f"{function.__name__}-{n}": functools.partial(function, c) for n, c in cases.items()}
    JOURNEYS.update(named or {function.__name__: function})
    return function


def network(device, outputs=1, units=None):
    return nn.Sequential(nn.Linear(3, 4), units or nn.Tanh(), nn.Linear(4, outputs)).to(device)


def train(model, sampler, likelihood, y, steps, scheduler=None):
    device = next(model.parameters()).device
    y = tree_map(lambda own: own.to(device), y)

    def closure():
        sampler.zero_grad()
        loss = likelihood.loss(model(X.to(device)), y) + likelihood.prior_penalty(24)
        loss.backward()
        return loss

    for _ in range(steps):
        sampler.step(closure)
        if scheduler:
            scheduler.step()
    return list(model.parameters())


def collected(device, likelihood, y, outputs=1, steps=4, **options):
    model = network(device, outputs)
    sampler = tb.SGHMC([*model.parameters(), *likelihood.parameters()], 1e-2, **COMMON)
    with (samples := tb.Samples(model, likelihood, **options)).collect(sampler):
        train(model, sampler, likelihood, y, steps)
    return samples, sampler


def sampler_of(kind, **options):
    return functools.partial(kind, lr=0.01, **COMMON | options)


SAMPLERS = {
    "SGLD": sampler_of(tb.SGLD, bounds=(-3, 3)),
    "SGHMC": sampler_of(tb.SGHMC, prior_mean="initial"),
    "PSGLD": sampler_of(tb.PSGLD, warmup=2),
    "SGNHT": sampler_of(tb.SGNHT),
    "AdamSGHMC": sampler_of(tb.AdamSGHMC, warmup=2),
    "HMC": sampler_of(tb.HMC, num_leapfrog=2, warmup=0),
    "dense": sampler_of(tb.HMC, num_leapfrog=2, warmup=0, mass="dense"),
    "NUTS": sampler_of(tb.NUTS, max_depth=2, warmup=0),
    "MALA": sampler_of(tb.MALA, warmup=0),
    "RandomWalk": sampler_of(tb.RandomWalk, warmup=0),
    "MCLMC": sampler_of(tb.MCLMC, warmup=0),
}
PRIORS = {
    "Normal": distributions.Normal(0.0, torch.ones(1)),
    "Cauchy": distributions.Cauchy(0.0, 1.0),
    "Stable": tb.Stable(1.5),
    "Uniform": distributions.Uniform(-9.0, torch.tensor(9.0).double()),
    "InverseGamma": distributions.InverseGamma(2.0, 2.0),
    "Beta": distributions.Beta(2.0, 2.0),
    "Mixture": distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(2)), distributions.Normal(0.0, torch.tensor([0.1, 1]))
    ),
}
#: Each with its targets and its number of outputs.
LIKELIHOODS = {
    "Gaussian": (lambda: tb.Gaussian(0.3), Y, 1),
    "sampled_noise": (lambda: tb.Gaussian(distributions.InverseGamma(torch.ones(1), 1.0)), Y, 1),
    "Heteroscedastic": (tb.HeteroscedasticGaussian, Y, 2),
    "KnownNoise": (tb.KnownNoise, {"y": Y, "std": Y.abs() + 1}, 1),
    "StudentT": (lambda: tb.StudentT(scale=0.5), Y, 1),
    "Poisson": (tb.Poisson, LABELS, 1),
    "NegativeBinomial": (tb.NegativeBinomial, LABELS, 2),
    "FromDistribution": (lambda: tb.FromDistribution(lambda f: distributions.Laplace(f, 1)), Y, 1),
    "Categorical": (lambda: tb.Categorical(weight=[1, 2, 3]), LABELS, 3),
    "Bernoulli": (tb.Bernoulli, (Y > 0).float(), 1),
}


@journey(**SAMPLERS)
def own_loop(make, device, folder):
    sampler = make((model := network(device)).parameters())
    train(model, sampler, tb.Gaussian(0.3), Y, 3)
    tb.save_checkpoint(sampler.state_dict(), folder / "checkpoint")
    sampler.load_state_dict(tb.load_checkpoint(folder / "checkpoint"))
    return train(model, sampler, tb.Gaussian(0.3), Y, 1)


@journey(decay=tb.PolynomialDecay, cycles=functools.partial(tb.CyclicalSteps, period=4))
def schedule(make, device, folder):
    sampler = SAMPLERS["SGLD"]((model := network(device)).parameters())
    return train(model, sampler, tb.Gaussian(1.0), Y, 4, make(sampler))


@journey(diagonal="diagonal", full="full")
def fisher_scoring(fisher, device, folder):
    sampler = tb.SGFS((model := network(device)).parameters(), fisher=fisher, **COMMON)
    sampler.step(tb.per_example_closure(model, tb.Gaussian(0.3), (X, Y)))
    return list(model.parameters())


@journey
def subsampled_test(device, folder):
    model, x, y = network(device), X.to(device), Y.to(device)
    sampler = tb.SubsampledMetropolis(model.parameters(), 0.01, batch_size=8, **COMMON)
    for _ in range(3):
        sampler.step(lambda rows: (model(x[rows]) - y[rows]).square())
    return list(model.parameters())


@journey(SGLD=tb.SGLD, HMC=functools.partial(tb.HMC, num_leapfrog=2, warmup=0))
def gibbs_steps(kind, device, folder):
    model, likelihood = network(device), tb.Gaussian(0.3)
    groups = tb.Prior.width_scaled(model).param_groups(relevance="0.weight")
    gibbs = tb.Gibbs(sampler := kind(groups, 1e-3, num_data=24, seed=0), likelihood)
    with (samples := tb.Samples(model, likelihood)).collect(sampler):
        for _ in range(2):
            train(model, sampler, likelihood, Y, 1)
            gibbs.step(model(X.to(device)), Y)
    return samples.stack(), samples.hyperparameters()


@journey(**LIKELIHOODS)
def predicting(case, device, folder):
    make, y, outputs = case
    likelihood = nn.ModuleList([make()]).to(device)[0]
    found = collected(device, likelihood, y, outputs)[0].predict(X[:3])
    assert found.sample(2).device.type == device
    own = (found.mean, found.interval()) if hasattr(found, "mean") else found.probs
    information = None if make is tb.KnownNoise else found.mutual_information
    y = tree_map(lambda rows: rows[:3], y)
    return own, information, found.log_prob(y), tb.score(found, y)


@journey
def tokens_and_heads(device, folder):
    heads = tb.Heads(value=(tb.Gaussian(0.5), 1), kind=(tb.Categorical(), 3))
    found = tb.predict(network(device, 4), X, heads).log_prob({"value": Y, "kind": LABELS})
    model, tokens = nn.Embedding(3, 3).to(device), LABELS.view(4, 6)
    return found, tb.predict(model, tokens, tb.NextToken()).log_prob(tokens)


@journey
def storing_and_serving(device, folder):
    samples, _ = collected(device, tb.Gaussian(0.3), Y, steps=20, directory=folder / "draws")
    samples.save(folder / "samples")
    found = tb.Samples.load(folder / "samples", samples.model).predict(X, joint=True)
    assert found.sample_functions(2).device.type == device
    served = samples.as_module()(X.to(device))
    return (
        found.covariance,
        served,
        samples.subset(2, seed=0)[0],
        [tuple(own) for own in tb.convergence(samples, X[:2]).values()],
    )


@journey
def running_average(device, folder):
    model = network("cpu", 3, nn.BatchNorm1d(4))
    (first := tb.RunningAverage(model, X, tb.Categorical())).add()
    second = tb.RunningAverage(model.to(device), X, tb.Categorical())
    second.load_state_dict(first.state_dict())
    second.add()
    (samples := tb.Samples(model, tb.Categorical())).add()
    found = samples.with_batch_norm_from((X, LABELS)).predict(X)
    return (
        second.predict().probs,
        tb.calibration(found, LABELS).error,
        tb.auroc(*found.entropy.chunk(2)),
    )


@journey(**PRIORS)
def penalty(distribution, device, folder):
    for param in (model := network(device)).parameters():
        nn.init.uniform_(param, 0.1, 0.9)
    (
        value := (prior := tb.Prior(model, {"*": distribution})).penalty(24) + model[0].weight.sum()
    ).backward()
    assert prior.functions(X, 2).device.type == device
    return value, model[0].weight.grad


@journey(tanh=lambda: tb.FractionalTanh(4, 1.5), step=lambda: tb.FractionalStep(1.5))
def rough_units(make, device, folder):
    prior = tb.Prior.width_scaled(network(device, units=make()))
    assert prior.sample(2, tb.Gaussian(0.3)).predict(X).mean.device.type == device
    return prior.penalty(24)


def sampled(model, folder, name="SGLD", y=Y, likelihood=None, **options):
    options = {"sampler": SAMPLERS[name], "chains": 2, "every": 2, "seed": 0} | options
    for steps in (6, 8):
        samples = tb.sample(
            model, likelihood or tb.Gaussian(0.3), (X, y), steps=steps, directory=folder, **options
        )
    return samples.stack()


@journey(**{name: name for name in SAMPLERS})
def sample(name, device, folder):
    return sampled(network(device), folder, name, compile=False)


@journey(
    graphs={"compile": True, "batch_size": 8},
    exact_graphs={"compile": True, "name": "HMC"},
    gibbs={"gibbs": True, "gibbs_every": 2, "compile": False},
    exact_gibbs={"gibbs": True, "name": "HMC", "compile": False},
    classes={"likelihood": tb.Categorical(), "y": LABELS, "compile": False},
)
def sample_with(options, device, folder):
    return sampled(network(device, 3 if "y" in options else 1), folder, **options)


@journey(Cauchy=(PRIORS["Cauchy"], None), rough=(None, lambda: tb.FractionalTanh(4, 1.5)))
def sample_under(case, device, folder):
    family, units = case
    prior = tb.Prior.width_scaled(model := network(device, units=units and units()), family=family)
    make = sampler_of(tb.SGLD, prior_precision=None)
    return sampled(model, folder, sampler=make, prior=prior, compile=False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.last = nn.LSTM(1, 2, batch_first=True), nn.Linear(2, 1)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.last(self.lstm(x[..., None])[0][:, -1])


@journey(
    own_loop=lambda model, _: train(
        model, SAMPLERS["HMC"](model.parameters()), tb.Gaussian(1.0), Y, 3
    ),
    sample=lambda model, folder: sampled(model.eval(), folder, "HMC", chains=1, compile=False),
    suggest_lr=lambda model, _: tb.suggest_lr(model.eval(), tb.Gaussian(0.3), (X, Y)),
    laplace=lambda model, _: (
        tb.Laplace(model, tb.Gaussian(0.3), structure="diag").fit((X, Y)).log_evidence()
    ),
    laplace_while_training=lambda model, _: tb.train_with_evidence(
        model.eval(), tb.Gaussian(0.3), (X, Y), steps=2, structure="diag"
    ).log_evidence(),
    each_example=lambda model, _: step_by_examples(model.eval()),
    teacher=lambda model, _: taught_by(model.eval()),
    served=lambda model, _: slope_of_the_served(model),
)
def recurrent(run, device, folder):
    return run(Recurrent().to(device), folder)


def step_by_examples(model):
    closure = tb.per_example_closure(model, tb.Gaussian(0.3), (X[:4], Y[:4]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # vmap's, of any LSTM.
        return tb.SGFS(model.parameters(), 0.01, **COMMON).step(closure)


def taught_by(teacher):
    student = network(teacher.last.weight.device, 2)
    sampler, optimizer = (
        SAMPLERS["SGHMC"](teacher.parameters()),
        torch.optim.SGD(student.parameters()),
    )
    distiller = tb.Distiller(
        teacher, sampler, student, optimizer, likelihood=tb.Gaussian(0.3), seed=0
    )
    distiller.fit((X, Y), steps=2, batch_size=8)
    return list(teacher.parameters())


def slope_of_the_served(model):
    (samples := tb.Samples(model, tb.Gaussian(0.3))).add()
    x = X.to(model.last.weight.device, copy=True).requires_grad_()
    return torch.autograd.grad(samples.as_module()(x)["mean"].sum(), x)


@journey
def settings_from_the_device(device, folder):
    model, x, one = network(device), X.to(device), torch.ones(1).to(device)
    sampler = tb.SGLD(model.parameters(), 0.01 * one[0], **COMMON | {"prior_precision": one})
    box, weighted = tb.UniformBox(x.amin(0), x.amax(0)), tb.Categorical(weight=one.repeat(3))
    trained = train(model, sampler, tb.Gaussian(x.std()), Y, 2)
    return trained, box.high, weighted.loss(x, LABELS.to(device))


@journey
def float64_targets(device, folder):
    samples, y = collected(device, tb.Gaussian(0.3), Y)[0], Y.double()
    return tb.score(samples.predict([(X, y)]), y), samples.likelihood.loss(Y.to(device), y)


@journey
def generating(device, folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {
        "vocab_size": 9,
        "n_embd": 4,
        "n_layer": 1,
        "n_head": 1,
        "bos_token_id": 0,
        "eos_token_id": None,
    }
    samples = tb.Samples(model := GPT2LMHeadModel(GPT2Config(**sizes)).to(device))
    for _ in range(2):
        model.lm_head.weight.data.mul_(3)
        samples.add()
    return samples.generate(torch.tensor([[1, 2]]).to(device), max_new_tokens=2).entropy


@journey(kron="kron", diag="diag", full="full", gram="gram")
def laplace(structure, device, folder):
    own = tb.Laplace(model := network(device), tb.Gaussian(0.3), structure=structure).fit((X, Y))
    own.save(folder / "laplace")
    found = tb.Laplace.load(folder / "laplace", model).predict(X, joint=True)
    assert found.sample_functions(2).device.type == own.sample(2).predict(X).mean.device.type
    return found.log_prob(Y), found.covariance, own.log_evidence()


@journey(values=(tb.Gaussian(0.3), Y, 1), classes=(tb.Categorical(), LABELS, 3))
def laplace_in_one_call(case, device, folder):
    likelihood, y, outputs = case
    return tb.fit_laplace(network(device, outputs), likelihood, (X, y)).log_evidence()


@journey
def laplace_while_training(device, folder):
    own = tb.train_with_evidence(network(device), tb.Gaussian(0.3), (X, Y), steps=4)
    return own.log_evidence(), str(tb.compare_models({"a": own, "b": own}))[:9]


@journey
def posterior_in_one_call(device, folder):
    options = {"effort": 1e-4, "seed": 0, "verbose": False, "verdict": False}
    found = tb.fit_posterior(network(device), tb.Gaussian(1.0), (X, Y), **options).predict(X)
    return found.variance.isfinite()  # Its path is too long to be the same twice.


@journey(Tanh=nn.Tanh, ReLU=nn.ReLU, Erf=tb.Erf, Step=tb.Step)
def infinite(units, device, folder):
    process = tb.InfiniteNetwork(tb.Prior.width_scaled(network(device, units=units())))
    process.fit((X, Y), tb.Gaussian(0.3)).optimize_hyperparameters(groups={})
    return process.predict(X).log_prob(Y), process.log_evidence()


@journey
def diagnostics(device, folder):
    model, likelihood = network(device), tb.Gaussian(0.3)
    sampler, monitor = SAMPLERS["SGHMC"](model.parameters()), tb.Monitor(model, likelihood, (X, Y))
    with (
        (samples := tb.Samples(model, likelihood)).collect(sampler),
        monitor.watch(sampler, every=1),
    ):
        train(model, sampler, likelihood, Y, 20)
    verdict = tb.diagnose(samples, (X, Y), sampler=sampler, batch_size=8, validation=(X, Y))
    threshold = tb.sampling_threshold(model, likelihood, (X, Y), lr=1e-3, batch_size=8)
    return verdict.status, tb.diagnose(monitor).status, threshold


@journey(
    plain=(None, False),
    in_graphs=(None, True),
    noisy=(tb.NoisyInputs(0.1), False),
    box=(tb.UniformBox(-1, 1), False),
    pairs=(tb.MixedPairs(), False),
    unlabelled=(tb.UnlabelledInputs(X), False),
)
def distilling(case, device, folder):
    inputs, compile = case
    teacher, student = network(device), network(device, 3)
    distiller = tb.Distiller(
        teacher,
        sampler_of(tb.SGLD, prior_precision=torch.ones(1))(teacher.parameters()),
        student,
        torch.optim.Adam(student.parameters(), fused=True),
        likelihood=tb.Gaussian(0.3),
        student_inputs=inputs,
        epistemic=True,
        seed=0,
    )
    for _ in range(4):
        distiller.fit((X, Y), steps=2, batch_size=8, compile=compile)
    distiller.posterior.save(folder / "student")
    found = tb.Student.load(folder / "student", student).predict(X)
    return list(teacher.parameters()), found.log_prob(Y), found.interval()
