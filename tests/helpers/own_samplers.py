"""Samplers that the library lacks, written with public names alone."""

import math

import torch

import torch_bayes as tb


class LeimkuhlerMatthews(tb.MinibatchSampler):
    """SGLD with the mean of this step's noise and the last one's. The manual shows it."""

    buffer_names = ("last_noise",)

    def update(self, move):
        spread = math.sqrt(2 * move.lr * move.temperature / move.num_data)
        noise = move.noise()
        move.position += spread * (noise + move.state["last_noise"]) / 2 - move.lr * move.grad
        move.state["last_noise"] = noise


class Underdamped(tb.MinibatchSampler):
    """SGHMC's equations, with its momentum under another name."""

    buffer_names = ("velocity",)
    momentum_name = "velocity"
    has_inertia = True

    def __init__(self, params, lr, momentum=0.9, **common):
        super().__init__(params, lr, {"momentum": momentum}, **common)

    def update(self, move):
        mu, p = move.group["momentum"], move.state["velocity"]
        h = math.sqrt(2 * move.lr / (move.num_data * (1 + mu)))
        p -= h * move.num_data * move.grad
        move.position += h / 2 * p
        p.mul_(mu).add_(move.noise(), alpha=math.sqrt(move.temperature * (1 - mu**2)))
        move.position += h / 2 * p


class PlainWalk(tb.Sampler):
    """Random-walk Metropolis under a flat prior, with a ``step`` of its own."""

    closure_kind = "whole_data"
    uses_gradients = False
    rejects_moves = True

    def __init__(self, params, lr, num_data):
        settings = {"lr": lr, "num_data": num_data, "weight_decay": 0, "prior_precision": None}
        super().__init__(params, settings | {"temperature": 1.0, "seed": None, "chain": 0})

    @torch.no_grad()
    def step(self, closure):
        group, step, before = self.param_groups[0], self.steps_taken + 1, closure()
        starts = {param: param.clone() for param in group["params"]}
        for param, noise in self.keyed_noise(step).items():
            param += group["lr"] * noise
            self.state[param]["step"] = step
        if torch.rand(()).log() > group["num_data"] * (before - closure()):
            for param, start in starts.items():
                param.copy_(start)
        return before
