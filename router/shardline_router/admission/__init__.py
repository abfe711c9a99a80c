"""From a request to the `Admit` that describes it to the shards."""
