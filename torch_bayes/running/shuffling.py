"""Each chain's order of rows, as a pure function of the seed, the chain and the epoch."""

import torch
from torch import Tensor

from ..kernels.noise import philox
from ..randomness import keyed_seed

_ROWS_AT_ONCE = 1 << 18  # For one chain. Short epochs are shuffled several at a time.
_KEYS_AT_ONCE = 1 << 22  # For all chains. It bounds the temporaries, of about 60 bytes a key.


class Shuffle:
    """Minibatches without replacement, the same on any device and beside any other chains.

    An epoch leaves out the rows that would make a short last batch, as ``Feed`` does.
    """

    def __init__(
        self, seed: int, chains: int, size: int, batch_size: int, device: torch.device
    ) -> None:
        self.key, self.chains, self.device = keyed_seed(seed, "shuffle"), chains, device
        self.size, self.batch_size = size, min(batch_size, size)
        self.steps_an_epoch = size // self.batch_size
        self._first_step = 0
        self._rows = torch.empty(0, chains, self.batch_size, dtype=torch.int64, device=device)

    def rows(self, first_step: int, count: int) -> Tensor:
        """The minibatches of ``count`` steps, counted from 0: (step, chain, row)."""
        parts, end = [], first_step + count
        while first_step < end:
            if not 0 <= first_step - self._first_step < len(self._rows):
                self._shuffle_from(first_step // self.steps_an_epoch)
            parts.append(self._rows[first_step - self._first_step : end - self._first_step])
            first_step += len(parts[-1])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _shuffle_from(self, epoch: int) -> None:
        # A GPU is best used by few large shuffles; on the CPU a short run should not pay for one.
        budget = _ROWS_AT_ONCE * (16 if self.device.type == "cuda" else 1)
        count = min(max(1, budget // (self.size * self.chains)), max(1, epoch))
        epochs = torch.arange(epoch, epoch + count, device=self.device)
        chains = torch.arange(self.chains, device=self.device)
        parts = chains.split(max(1, _KEYS_AT_ONCE // (count * self.size)))
        orders = torch.cat([self._orders(epochs, part) for part in parts], 1)
        batches = orders.unflatten(2, (self.steps_an_epoch, self.batch_size))
        self._rows = batches.transpose(1, 2).flatten(0, 1).contiguous()
        self._first_step = epoch * self.steps_an_epoch

    def _orders(self, epochs: Tensor, chains: Tensor) -> Tensor:
        """Sorts the rows by random 63-bit keys: (epoch, chain, row)."""
        pairs = torch.arange((self.size + 1) // 2, device=self.device)
        counter = (pairs, chains[:, None], epochs[:, None, None], pairs.new_zeros(()))
        a, b, c, d = philox(counter, self.key)
        keys = torch.stack([a << 31 ^ b, c << 31 ^ d], -1).flatten(-2)[..., : self.size]
        return keys.argsort()[..., : self.steps_an_epoch * self.batch_size]
