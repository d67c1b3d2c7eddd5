"""Small builders of networks whose width is free, for the tests of their limits."""

import torch
from torch import nn

import torch_bayes as tb


class Net(nn.Module):
    """Runs ``function(self, x)``, with the given layers as attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def applying(function):
    return Net(lambda _, z: function(z))


def stack(*units, width=4, inputs=2, outputs=1, bias=True):
    """A hidden layer for each of ``units``."""
    layers = [nn.Linear(inputs, width, bias)]
    for unit in units:
        layers += [unit, nn.Linear(width, width, bias)]
    return nn.Sequential(*layers[:-1], nn.Linear(width, outputs, bias))


def limit(model, **scales):
    return tb.InfiniteNetwork(tb.Prior.width_scaled(model, **scales))


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64)
