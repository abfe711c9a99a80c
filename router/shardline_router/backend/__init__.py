"""The router's side of the shards: connections, the step loop, the answers that it writes, and adapter slots."""
