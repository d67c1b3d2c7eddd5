"""Every way to predict, built on a given model, for the tests that run over them all."""

import copy

import torch

import torch_bayes as tb


def shaken(model, then, count=3):
    """Calls ``then`` at a few other weights, and puts the model's own back."""
    before = copy.deepcopy(model.state_dict())
    for _ in range(count):
        for param in model.parameters():
            if param.requires_grad:
                param.detach().add_(0.1 * torch.randn_like(param))
        then()
    model.load_state_dict(before)


def plain(model, likelihood, data, forward=None, folder=None):
    return lambda: tb.predict(model, data[0], likelihood, forward=forward)


def samples(model, likelihood, data, forward=None, folder=None, on_disk=False):
    draws = tb.Samples(model, likelihood, forward=forward, directory=folder if on_disk else None)
    shaken(model, draws.add)
    return lambda: draws.predict(data[0])


def samples_on_disk(*arguments, **options):
    return samples(*arguments, **options, on_disk=True)


def running_average(model, likelihood, data, forward=None, folder=None):
    average = tb.RunningAverage(model, data[0], likelihood, forward=forward)
    shaken(model, average.add)
    return average.predict


def laplace(model, likelihood, data, forward=None, folder=None):
    fitted = tb.Laplace(model, likelihood, structure="diag", forward=forward).fit(data)
    return lambda: fitted.predict(data[0], draws=4)


def student(model, likelihood, data, forward=None, folder=None):
    teacher = tb.Samples(copy.deepcopy(model), likelihood)
    teacher.add()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    distiller = tb.Distiller.from_posterior(teacher, model, optimizer, forward=forward)
    distiller.step(data[0])
    return lambda: distiller.predict(data[0])


def infinite(model, likelihood, data, forward=None, folder=None):
    process = tb.InfiniteNetwork(tb.Prior.width_scaled(model), forward=forward)
    process.fit(data, likelihood)
    return lambda: process.predict(data[0], draws=4)


#: Those that run the model itself, whatever its layers.
NETWORKS = [plain, samples, samples_on_disk, running_average, laplace, student]
PREDICTORS = [*NETWORKS, infinite]
