"""From files to `Weight`s: checkpoints, adapters and weight formats."""
