"""From admitted sequences to forward passes, and from samples to `Generation`."""
