"""tb.fit_laplace on trained classifiers, beside the network, temperature scaling and laplace-torch.

laplace-torch has its defaults: a Kronecker last layer, one prior precision from the evidence, and
the probit. AUROC is by entropy, and for tb.fit_laplace by mutual information too.
"""

import copy
import time
import warnings
from collections.abc import Callable
from typing import Any

import laplace as peer
import torch
import trained_networks as networks
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.data import DataLoader, TensorDataset

import torch_bayes as tb


@torch.no_grad()
def features_and_logits(model: nn.Module, data: networks.Batches) -> tuple[Tensor, Tensor]:
    features: list[Tensor] = []
    with last_layer(model).register_forward_hook(lambda _, x, __: features.append(x[0])):
        logits = torch.cat([networks.logits_of(model, batch) for batch in data])
    return torch.cat(features), logits


def last_layer(model: nn.Module) -> nn.Module:
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


def labels(data: networks.Batches) -> Tensor:
    return torch.cat([networks.labels_of(batch) for batch in data])


def entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(-1)


def peers(model: nn.Module, train: networks.Batches) -> Callable[[Tensor], Tensor]:
    """On the last layer's inputs, which gives the same result sooner."""
    own = peer.Laplace(
        nn.Sequential(nn.Identity(), copy.deepcopy(last_layer(model))), "classification"
    )
    own.fit(DataLoader(TensorDataset(features_and_logits(model, train)[0], labels(train)), 500))
    own.optimize_prior_precision(pred_type="glm")
    return lambda features: torch.cat([own(rows) for rows in features.split(200)]).log()


def measure(name: str, flags: Any) -> dict[str, float]:
    model = networks.trained(name, flags.data, flags.cache)
    sets = networks.TASKS[name].sets(flags.data)
    scored = (sets.test, sets.unfamiliar)
    scored = (sets.choosing, sets.unfamiliar_for_choosing) if flags.choosing else scored
    y, found = labels(scored[0]), {}

    def score(method: str, log_probs: list[Tensor]) -> None:
        found[f"loss {method}"] = nll_loss(log_probs[0], y).item()
        found[f"auroc {method}"] = tb.auroc(*map(entropy, log_probs))

    features, logits = zip(*(features_and_logits(model, data) for data in scored), strict=True)
    held_out = features_and_logits(model, sets.validation)[1], labels(sets.validation)
    best = minimize_scalar(
        lambda c: float(cross_entropy(c * held_out[0], held_out[1])), None, (0, 5)
    )
    score("network", [own.log_softmax(-1) for own in logits])
    score("temperature", [(best.x * own).log_softmax(-1) for own in logits])
    score("peer", [*map(peers(model, sets.train), features)])

    epoch = networks.epoch_seconds(name, flags.data)
    for method, validation in (("ours", None), ("validated", sets.validation)):
        start = time.perf_counter()
        laplace = tb.fit_laplace(model, tb.Categorical(), sets.train, validation=validation)
        found[f"epochs {method}"] = (time.perf_counter() - start) / epoch
        each = [laplace.predict(data) for data in scored]
        score(method, [own.log_probs for own in each])
        found[f"auroc {method}, by MI"] = tb.auroc(*(own.mutual_information for own in each))
    return found


def main() -> None:
    parser = networks.parser(__doc__)
    text = "score on the examples for choosing defaults, not on the test sets"
    parser.add_argument("--choosing", action="store_true", help=text)
    flags = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    # The first fit of a process imports BackPACK and scipy.
    tb.fit_laplace(nn.Linear(1, 2), tb.Categorical(), (torch.randn(9, 1), torch.ones(9).long()))
    for name in flags.only:
        found = measure(name, flags)
        print(f"{name}{' (kept aside)' if networks.TASKS[name].aside else ''}")
        for kind, digits in (("loss", 4), ("auroc", 3), ("epochs", 1)):
            own = {key.removeprefix(kind): v for key, v in found.items() if key.startswith(kind)}
            print(
                f"  {kind}:",
                ";".join(f"{key} {v:.{digits}f}" for key, v in own.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
