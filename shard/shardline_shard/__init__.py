"""A shard: one tensor-parallel rank of the model."""
