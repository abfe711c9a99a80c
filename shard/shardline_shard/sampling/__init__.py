"""From logits to tokens, on rank 0. A token depends on its own sequence and on nothing else in the batch."""
