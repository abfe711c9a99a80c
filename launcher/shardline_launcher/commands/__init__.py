"""The subcommands of `shardline`."""
