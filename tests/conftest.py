import os

# Tests run in two processes on tiny tensors, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this when it is first imported, which torch or transformers may do before any test of the kernels.
os.environ.setdefault("TRITON_INTERPRET", "1")
