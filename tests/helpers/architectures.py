"""Small networks with four outputs: one for each kind of layer, and each way to fool BackPACK."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Case(NamedTuple):
    """``factored`` names the layers with Kronecker factors, unless all that could have them do."""

    build: object
    shape: tuple = (3,)
    factored: tuple | None = None
    warns: bool = False
    tokens: int = 0

    def model(self, dtype=torch.float64):
        model = self.build().to(dtype)
        for name, tensor in model.state_dict().items():  # Norms start out as the identity.
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if "var" in name else tensor.add_(
                    0.2 * torch.randn_like(tensor)
                )
        return model

    def inputs(self, count, dtype=torch.float64):
        if self.tokens:
            return torch.randint(self.tokens, (count, *self.shape))
        return torch.randn(count, *self.shape, dtype=dtype)


class Doubled(nn.Linear):
    def forward(self, x):
        return functional.linear(x, 2 * self.weight, self.bias)


class Renamed(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def mlp(*middle):
    return lambda: nn.Sequential(nn.Linear(3, 5), *(make() for make in middle), nn.Linear(5, 4))


def cnn(*layers, features):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(features, 4))


def three(function):
    return lambda: Net(function, a=nn.Linear(3, 3), b=nn.Linear(3, 3), head=nn.Linear(3, 4))


def tied():
    model = three(lambda m, x: m.head(m.b(m.a(x).tanh()).tanh()))()
    model.b.weight = model.a.weight
    return model


def hooked():
    model = mlp(nn.Tanh)()
    model[0].register_forward_hook(lambda module, inputs, output: 3 * output)
    model[2].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    model[2].register_forward_hook(lambda module, inputs, output: output.sin())
    return model


def frozen_middle():
    model = mlp(nn.Tanh, lambda: nn.Linear(5, 5), nn.Tanh)()
    model[2].requires_grad_(False)
    model[0].bias.requires_grad_(False)
    model[4].weight.requires_grad_(False)
    return model


def residual(m, x):
    h = m.a(x)
    out = m.b(h.tanh())
    out += h.sin()
    return m.head(out.relu_())


def language_model():
    model = Net(
        lambda m, x: m.head(m.embed(x).cumsum(1).tanh()),
        embed=nn.Embedding(4, 3),
        head=nn.Linear(3, 4),
    )
    model.head.weight = model.embed.weight
    return model


def transformer(batch_first):
    def run(m, x):
        return m.head(m.block(x).mean(1) if batch_first else m.block(x.transpose(0, 1)).mean(0))

    block = nn.TransformerEncoderLayer(4, 2, 3, batch_first=batch_first)
    return Net(run, block=block, head=nn.Linear(4, 4))


CASES = {
    "linear": Case(lambda: nn.Linear(3, 4)),
    "tanh": Case(mlp(nn.Tanh)),
    "gelu, dropout, silu": Case(mlp(nn.GELU, nn.Dropout, nn.SiLU)),
    "in-place relu": Case(mlp(lambda: nn.ReLU(inplace=True))),
    "prelu": Case(mlp(nn.PReLU)),
    "batch norm": Case(mlp(lambda: nn.BatchNorm1d(5), nn.Tanh)),
    "layer and rms norm": Case(mlp(lambda: nn.LayerNorm(5), nn.Tanh, lambda: nn.RMSNorm(5))),
    "no biases": Case(
        lambda: nn.Sequential(nn.Linear(3, 2, False), nn.Tanh(), nn.Linear(2, 4, False))
    ),
    "frozen parts": Case(frozen_middle),
    "output activation": Case(lambda: nn.Sequential(nn.Linear(3, 4), nn.LogSoftmax(-1))),
    "output clamp": Case(lambda: Net(lambda m, x: m.a(x).clamp_(max=1.0), a=nn.Linear(3, 4))),
    "residual, in place": Case(three(residual)),
    "unused layer": Case(three(lambda m, x: m.head(m.a(x).tanh())), factored=("a", "head")),
    "discarded call": Case(
        three(lambda m, x: (m.head(m.a(x).tanh()), m.b(x))[0]), factored=("a", "head")
    ),
    "hooks": Case(hooked),
    "linear subclass": Case(mlp(nn.Tanh, lambda: Renamed(5, 5))),
    "scaled subclass": Case(mlp(nn.Tanh, lambda: Doubled(5, 5)), factored=("0", "3"), warns=True),
    "used twice": Case(
        three(lambda m, x: m.head(m.a(m.b(m.a(x).tanh())))), factored=("b", "head"), warns=True
    ),
    "used outside": Case(
        three(lambda m, x: m.head(m.b(m.a(x).tanh() @ m.a.weight))),
        factored=("b", "head"),
        warns=True,
    ),
    "called by keyword": Case(
        three(lambda m, x: m.head(m.b(m.a(input=x).tanh()))), factored=("b", "head"), warns=True
    ),
    "tied": Case(tied, factored=("head",), warns=True),
    "raw parameter": Case(
        lambda: Net(
            lambda m, x: m.scale * m.a(x), a=nn.Linear(3, 4), scale=nn.Parameter(torch.tensor(1.5))
        ),
        warns=True,
    ),
    "weight norm": Case(
        mlp(nn.Tanh, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))),
        factored=("0", "3"),
        warns=True,
    ),
    "conv1d": Case(
        lambda: cnn(nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2), features=12), (2, 7)
    ),
    "conv2d": Case(
        lambda: cnn(nn.Conv2d(2, 2, (2, 3), padding=(1, 0)), nn.MaxPool2d(2), features=4), (2, 4, 4)
    ),
    "conv3d": Case(
        lambda: cnn(nn.Conv3d(1, 2, 2, bias=False, padding="valid"), features=8), (1, 3, 3, 2)
    ),
    "conv, same": Case(
        lambda: cnn(nn.Conv2d(1, 1, (2, 3), padding="same", padding_mode="replicate"), features=9),
        (1, 3, 3),
    ),
    "conv, reflect": Case(
        lambda: cnn(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"), features=9), (1, 3, 3)
    ),
    "conv, circular": Case(
        lambda: cnn(nn.Conv1d(1, 2, 3, padding=1, padding_mode="circular"), features=8), (1, 4)
    ),
    "divisor override": Case(
        lambda: cnn(nn.Conv2d(1, 2, 2), nn.AvgPool2d(2, divisor_override=3), features=8), (1, 5, 5)
    ),
    "conv, norms": Case(
        lambda: cnn(
            nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.GELU(), nn.GroupNorm(1, 2), features=8
        ),
        (1, 3, 3),
    ),
    "conv head": Case(lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.Flatten()), (2, 2, 2)),
    "grouped conv": Case(lambda: cnn(nn.Conv1d(2, 4, 2, groups=2), features=8), (2, 3), warns=True),
    "grouped, circular": Case(
        lambda: cnn(nn.Conv1d(2, 2, 3, 1, 1, groups=2, padding_mode="circular"), features=6),
        (2, 3),
        warns=True,
    ),
    "transposed conv": Case(
        lambda: cnn(nn.ConvTranspose2d(2, 1, 2, stride=2), features=16), (2, 2, 2), warns=True
    ),
    "sequence": Case(mlp(nn.Tanh), (2, 3)),
    "mixed sequence": Case(three(lambda m, x: m.head(m.b(m.a(x).cumsum(1).tanh()))), (3, 3)),
    "pooled sequence": Case(three(lambda m, x: m.head(m.b(m.a(x).tanh().mean(1)))), (6, 3)),
    "first token": Case(three(lambda m, x: m.head(m.b(m.a(x).tanh())[:, 0])), (2, 3)),
    "flattened tokens": Case(
        three(lambda m, x: m.head(m.b(m.a(x.flatten(0, 1)).tanh()).view(len(x), -1, 3).sum(1))),
        (2, 3),
    ),
    "tokens first": Case(
        three(lambda m, x: m.head(m.b(m.a(x.transpose(0, 1)).tanh().prod(0)))),
        (2, 3),
        ("b", "head"),
        warns=True,
    ),
    "embedding": Case(lambda: cnn(nn.Embedding(5, 2), features=6), (3,), tokens=5),
    "padded embedding": Case(
        lambda: cnn(nn.Embedding(9, 2, padding_idx=0), features=4), (2,), tokens=5
    ),
    "tied embedding": Case(language_model, (2,), factored=(), tokens=4),
    "positions": Case(
        lambda: Net(
            lambda m, x: m.head((x + m.place(torch.arange(2, device=x.device))).prod(1)),
            place=nn.Embedding(2, 3),
            head=nn.Linear(3, 4),
        ),
        (2, 3),
    ),
    "lstm": Case(
        lambda: Net(
            lambda m, x: m.head(m.rnn(x)[0][:, -1]),
            rnn=nn.LSTM(3, 2, batch_first=True),
            head=nn.Linear(2, 4),
        ),
        (3, 3),
        warns=True,
    ),
    "transformer": Case(
        lambda: transformer(True), (3, 4), ("block.linear1", "block.linear2", "head"), warns=True
    ),
    "transformer, tokens first": Case(lambda: transformer(False), (3, 4), ("head",), warns=True),
}
