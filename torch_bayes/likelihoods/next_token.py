"""A causal language model's labels."""

from typing import Any

from ..data.labels import Labelling
from ..data.targets import IGNORED
from .categorical import Categorical


class NextToken(Categorical):
    """Hugging Face's ``labels=input_ids``: the logits at position t are about label t + 1.

        loss = −mean_t log softmax(output_t)[label_t+1]

    Outputs are (n, T, vocabulary) and labels (n, T). ``num_data`` counts the labels after each
    sequence's first, less those that are ignored. ``probs[:, -1]`` is the next token's.

    Args:
        ignore_index: A label that counts for nothing, such as padding.

    Examples:
        >>> tokens = torch.tensor([[0, 1, 2]])
        >>> logits = 99 * nn.functional.one_hot(tokens + 1, 4)
        >>> tb.NextToken().loss(logits, tokens)
        tensor(0.)
    """

    def __init__(self, *, ignore_index: int = IGNORED) -> None:
        super().__init__(ignore_index=ignore_index)

    def stored_settings(self) -> dict[str, Any]:
        return super().stored_settings()

    @property
    def labelling(self) -> Labelling:
        return super().labelling._replace(shifted=True)
