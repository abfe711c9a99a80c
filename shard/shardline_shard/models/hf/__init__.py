"""The transformers back end, for models without native code. Start at `lanes`.

Both of its lanes run transformers' modules, with their matrices on our kernels:

- `paged` also replaces attention, convolutions and scans, so it has batched steps, the prefix cache, drafts, adapters
  and tensor parallelism.
- `stock` keeps transformers' attention and cache, and runs one sequence at a time.
"""
