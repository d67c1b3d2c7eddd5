"""Checks the examples that a model is fitted to."""

from torch import Tensor

from .batches import Batch, tensors_in
from .checks import all_finite


def checked_targets(batch: Batch) -> Tensor:
    if not isinstance(batch.targets, Tensor):
        raise ValueError(
            'Fitting needs targets in a tensor: give (x, y) as a tuple, or a mapping with "labels".'
            " A list [x, y] counts as two batches."
        )
    # Attention masks hold infinities on purpose. Elsewhere they show in the outputs.
    suspects = (tensor for tensor in tensors_in(batch.inputs) if not all_finite([tensor]))
    if any(tensor.isnan().any() for tensor in suspects):
        raise ValueError("The inputs hold NaN. Remove or impute such rows.")
    if not all_finite([batch.targets]):
        raise ValueError("The targets hold NaN or infinity. Remove or impute such rows.")
    return batch.targets
