"""Fisher scoring against the exact posterior of a linear model."""

import pytest
import torch
from torch import nn

import torch_bayes as tb
from support import assert_same_bits, assert_within_error, fixed_data, flat, mlp
from targets import assert_mean

N, PRIOR = 2000, 100.0
SETTINGS = {"num_data": 20, "prior_precision": 1.0, "seed": 0}


def linear_problem(mixing):
    """Residuals of exactly ±1, in pairs, make the gradients' covariance equal the curvature."""
    # Orthogonal columns, so that a diagonal mixing gives a curvature that is exactly diagonal.
    white = torch.linalg.qr(torch.randn(N // 2, len(mixing))).Q * (N // 2) ** 0.5
    x = (white @ mixing).double().repeat(2, 1)
    y = 0.03 * x.sum(1) + torch.tensor([1.0, -1.0]).repeat_interleave(N // 2)
    precision = x.T @ x + PRIOR * torch.eye(len(mixing))
    return x, y, torch.linalg.solve(precision, x.T @ y), precision


def whitened_draws(mixing, steps, lr, fisher, temperature=1.0):
    x, y, mean, precision = linear_problem(mixing)
    theta = nn.Parameter(torch.zeros_like(mean))
    settings = {"num_data": N, "prior_precision": PRIOR, "temperature": temperature, "seed": 0}
    sampler, draws = tb.SGFS([theta], lr, fisher=fisher, **settings), []

    def closure():
        rows = torch.randint(N, (1000,))
        residuals = x[rows] @ theta.detach() - y[rows]
        theta.grad_sample = residuals.unsqueeze(1) * x[rows]
        return residuals.square() / 2

    for _ in range(100 + steps):
        sampler.step(closure)
        draws.append(theta.detach().clone())
    return (torch.stack(draws[100:]) - mean) @ torch.linalg.cholesky(precision / temperature)


CORRELATED = torch.tensor([[1.0, 3.0, 0.0], [0.0, 1.0, 0.3], [0.0, 0.0, 0.2]])


@pytest.mark.parametrize(
    ("mixing", "lr", "fisher", "temperature", "steps"),
    [
        (CORRELATED, 0.9, "full", 1.0, 4000),
        (CORRELATED, 0.8, "full", 0.5, 8000),
        (torch.tensor([0.5, 1.0, 10.0]).diag(), 0.9, "diagonal", 1.0, 4000),
    ],
)
@pytest.mark.chaotic
def test_large_steps_recover_a_linear_models_posterior(mixing, lr, fisher, temperature, steps):
    white = whitened_draws(mixing, steps, lr, fisher, temperature)
    assert_mean(white, 0)
    assert_mean(white.unsqueeze(1) * white.unsqueeze(2), torch.eye(3), resolves=0.45)


@pytest.mark.parametrize("fisher", ["diagonal", "full"])
def test_the_quick_closure_moves_the_chain_as_a_plain_one_does(fisher):
    (x, y), likelihood = fixed_data(), tb.Categorical()
    model, twin, x = mlp().double(), mlp().double(), x.double()
    quick, plain = (tb.SGFS(m.parameters(), 0.1, fisher=fisher, **SETTINGS) for m in (model, twin))
    for _ in range(3):
        losses = quick.step(tb.per_example_closure(model, likelihood, (x, y)))
        expected = plain.step(lambda: nn.functional.cross_entropy(twin(x), y, reduction="none"))
        torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(flat(model), flat(twin))
    assert not any(hasattr(param, "grad_sample") for param in model.parameters())


def test_the_closures_mean_is_the_loss_when_tokens_are_ignored():
    model, likelihood = nn.Linear(3, 4), tb.Categorical()
    x, y = torch.randn(3, 5, 3), torch.randint(4, (3, 5))
    y[0, 1:], y[1] = -100, -100
    losses = tb.per_example_closure(model, likelihood, (x, y))()
    (loss := likelihood.loss(model(x), y)).backward()
    torch.testing.assert_close(losses.mean(), loss)
    torch.testing.assert_close(model.weight.grad_sample.mean(0), model.weight.grad)


def test_layers_that_vmap_lacks_take_a_loop():
    model, likelihood = nn.GRU(2, 3, batch_first=True), tb.Categorical()
    x, y = torch.randn(4, 5, 2), torch.randint(3, (4,))
    closure = tb.per_example_closure(model, likelihood, (x, y), forward=lambda m, x: m(x)[1][0])
    expected = nn.functional.cross_entropy(model(x)[1][0], y, reduction="none")
    torch.testing.assert_close(tb.SGFS(model.parameters(), **SETTINGS).step(closure), expected)


@pytest.mark.chaotic
def test_small_steps_are_right_where_the_posterior_is_not_gaussian():
    # Each element is a chain on the log of a Gamma(3, 1) variable, with a fixed spread of scores.
    theta = nn.Parameter(torch.zeros(16_000))
    sampler = tb.SGFS([theta], 0.01, num_data=1, weight_decay=0, seed=0)

    def closure():
        theta.grad_sample = theta.detach().exp() - 3 + torch.tensor([[1.0], [-1.0]])
        return torch.zeros(2)

    for _ in range(600):
        sampler.step(closure)
    assert_within_error(theta.exp(), 3)
    assert_within_error((theta.exp() - 3) ** 2, 3, resolves=0.6)


def test_a_full_matrix_resumes_from_a_checkpoint():
    def advance(model, sampler):
        for _ in range(2):
            sampler.step(tb.per_example_closure(model, tb.Categorical(), fixed_data()))

    model, twin = mlp(), mlp()
    sampler, resumed = (tb.SGFS(m.parameters(), fisher="full", **SETTINGS) for m in (model, twin))
    advance(model, sampler)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(sampler.state_dict())
    advance(model, sampler)
    advance(twin, resumed)
    assert_same_bits(flat(twin), flat(model))


def stepped(model, closure=None, rows=20, **settings):
    batch = tuple(part[:rows] for part in fixed_data())
    sampler = tb.SGFS(model.parameters(), **SETTINGS | settings)
    sampler.step(closure or tb.per_example_closure(model, tb.Categorical(), batch))


MISTAKES = {
    "temperature must be a finite number above 0": lambda m: stepped(m, temperature=0),
    "lr must be at most 1": lambda m: stepped(m, lr=2),
    "fisher must be": lambda m: stepped(m, fisher="kron"),
    "two examples or more": lambda m: stepped(m, rows=1),
    "one loss for each example": lambda m: stepped(m, lambda: m(torch.ones(4, 3)).sum()),
    "do not detach": lambda m: stepped(m, lambda: torch.ones(4)),
    "per_example_closure": lambda m: tb.SGFS(m.parameters(), **SETTINGS).step(),
    "prior is flat": lambda m: stepped(m, lambda: m(torch.ones(4, 3))[:, 0], prior_precision=0),
    "diverged": lambda m: stepped(m, lambda: m(torch.ones(4, 3))[:, 0] * torch.nan),
    "BatchNorm in train mode": lambda m: stepped(nn.Sequential(m, nn.BatchNorm1d(2))),
    "without running statistics": lambda m: stepped(
        nn.Sequential(m, nn.BatchNorm1d(2, track_running_stats=False)).eval()
    ),
    "Use Samples.collect in a loop": lambda m: tb.sample(
        m, tb.Categorical(), fixed_data(), sampler=lambda p: tb.SGFS(p, **SETTINGS), steps=2
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_and_move_nothing(message):
    with pytest.raises((ValueError, TypeError, tb.DivergenceError), match=message):
        MISTAKES[message](model := mlp())
    assert_same_bits(flat(model), flat(mlp()))


def test_too_large_a_matrix_is_refused_when_the_sampler_is_built():
    with pytest.raises(MemoryError, match=r'1,001,000 weights.*fisher="diagonal"'):
        tb.SGFS(nn.Linear(1000, 1000).parameters(), fisher="full", **SETTINGS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_closures_mean_is_the_loss_when_binary_labels_are_ignored(dtype):
    model, x, likelihood = mlp(), torch.randn(4, 3), tb.Bernoulli()
    y = torch.tensor([[1, 0], [-100, 1], [-100, -100], [0, 0]], dtype=dtype)
    losses = tb.per_example_closure(model, likelihood, (x, y))()
    torch.testing.assert_close(losses.mean(), likelihood.loss(model(x), y))
