"""What the launcher, the router and the shards share. Nothing here imports torch."""
