"""`shardline.v1`: the stubs that `make proto` generates from generate.proto."""
