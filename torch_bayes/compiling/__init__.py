"""A step as a function of tensors, traced, compiled and replayed for the loops above it."""
