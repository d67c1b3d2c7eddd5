"""The loss and gradient of a chain of Linear layers, in one pass over tiles of rows on the CPU."""
