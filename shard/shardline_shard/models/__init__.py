"""Models see tensors, and never a request. `registry` finds the code for a checkpoint."""
