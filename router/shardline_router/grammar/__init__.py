"""Constraints as llguidance grammars, and their check before they reach a shard."""
