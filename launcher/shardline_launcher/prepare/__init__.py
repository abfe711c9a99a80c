"""Fetching and checking all that the shards will load."""
