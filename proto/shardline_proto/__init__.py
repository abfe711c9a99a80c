"""The gRPC contract between the router and the shards."""
