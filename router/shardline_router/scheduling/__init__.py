"""Who runs in each step, and in which blocks. Plain data, without I/O."""
