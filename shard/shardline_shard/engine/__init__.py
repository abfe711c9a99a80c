"""The step, on every rank, and the order of steps on a GPU."""
