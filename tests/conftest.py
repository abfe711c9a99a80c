import os

# Tests run in two processes on tiny tensors, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
