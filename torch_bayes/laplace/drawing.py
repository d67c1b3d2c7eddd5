"""Draws of the weights as ``Samples``, which predict through the network itself."""

from collections.abc import Iterator

from torch import Tensor, nn

from ..likelihoods import Likelihood
from ..priors.padding import restore_padding
from ..samples import Samples
from ..samples.copies import private_copy, samples_on_a_copy
from ..storage.files import PathLike
from .adjustment import Adjustment, adjusted_forward, adjusted_likelihood
from .gaussian import WeightGaussian
from .network import untie_weights


def as_samples(
    weights: WeightGaussian,
    model: nn.Module,
    likelihood: Likelihood,
    adjustment: Adjustment,
    n: int,
    seed: int,
    directory: PathLike | None,
) -> Samples:
    """The logits' factor c goes into the last layer if it can: c·f(w + δ/c) ≈ c·f(w) + J·δ."""
    network, factor = weights.network, adjustment.logits
    model = untie_weights(private_copy(model)) if network.is_untied else model
    head = _whole_head(weights)
    outside = adjustment._replace(logits=1.0) if head else adjustment

    def draws() -> Iterator[dict[str, Tensor]]:
        for deviations in weights.draws(seed):
            draw = {
                name: network.parameters[name] + own / factor for name, own in deviations.items()
            }
            draw |= {name: factor * draw[name] for name in head}
            restore_padding(model, draw)
            yield draw

    forward = adjusted_forward(network.forward, likelihood, outside)
    own = adjusted_likelihood(likelihood, adjustment)
    return samples_on_a_copy(model, own, draws(), n, directory, forward)


def _whole_head(weights: WeightGaussian) -> list[str]:
    """The parameters of the layer that gives the outputs, if the posterior has all of them."""
    if weights.plan.head is None:
        return []
    block = weights.plan.blocks[weights.plan.head]
    layer = weights.network.model.get_submodule(block.layer or "")
    return list(block.shapes) if len(block.shapes) == len([*layer.parameters()]) else []
