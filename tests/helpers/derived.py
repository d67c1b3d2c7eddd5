"""Networks whose outputs hold their own derivatives, written in each way that torch offers."""

import torch
from torch import nn


def by_autograd(function, x, create_graph=True):
    return torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=create_graph)[0]


def on_a_clone(function, x):
    with torch.enable_grad():
        return by_autograd(function, x.clone())


WAYS = {
    "autograd": by_autograd,
    "clone": on_a_clone,
    "no graph": lambda function, x: by_autograd(function, x, create_graph=False),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jacrev": lambda function, x: torch.vmap(torch.func.jacrev(lambda r: function(r[None]).sum()))(
        x
    ),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1],
}


class PlainNorm(nn.LayerNorm):
    def forward(self, x):
        spread = (x.var(-1, correction=0, keepdim=True) + self.eps).sqrt()
        return (x - x.mean(-1, keepdim=True)) / spread * self.weight + self.bias


class Oscillator(nn.Module):
    """u, and its first or second derivative plus k·u. Every one has the same weights."""

    def __init__(self, way="autograd", order=2, norm=nn.Identity):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.u = nn.Sequential(nn.Linear(1, 3), norm(3), nn.Tanh(), nn.Linear(3, 1)).double()
        self.k, self.way, self.order = nn.Parameter(torch.tensor(0.7).double()), way, order

    def forward(self, x):
        slope = WAYS[self.way]
        derivative = slope(self.u if self.order == 1 else lambda x: slope(self.u, x), x)
        return torch.cat([u := self.u(x), derivative + self.k * u], 1)


class Stencil(Oscillator):
    """The same with one hidden layer's derivatives written out, as an ordinary network."""

    def forward(self, x):
        hidden, w = self.u[0](x).tanh(), self.u[0].weight.T
        slopes = (1 - hidden**2) * w * (1 if self.order == 1 else -2 * hidden * w)
        return torch.cat([u := self.u(x), slopes @ self.u[3].weight.T + self.k * u], 1)
