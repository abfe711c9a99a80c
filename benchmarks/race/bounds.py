"""The most tokens per second that a machine's limits allow on each workload."""

from benchmarks.limits import Limits
from benchmarks.race.models import Size
from benchmarks.race.work import CROWD

WEIGHT_BITS = {"16-bit": 12, "int8": 8, "Q4_K_M": 4.9, "Q2_K": 3.1, "IQ3_S": 3.6}


def bounds(size: Size, limits: Limits, precision: str) -> dict[str, float]:
    """A step takes as long as its reading or its arithmetic, whichever is slower, and nothing else takes any time."""
    weight_bytes = WEIGHT_BITS[precision] / 8
    kind = "bfloat16" if precision == "16-bit" else "int8"

    def step(rows: int, sampled: int, keys_per_row: float, keys_read: float) -> float:
        linear = (rows * size.layer_weights + sampled * size.head_weights) / limits.multiply_adds[kind]
        attention = rows * keys_per_row * size.products_per_key / limits.multiply_adds["bfloat16"]
        return max(linear + attention, (size.weights * weight_bytes + keys_read * size.cache_bytes) / limits.bandwidth)

    crowd_prefill = step(sum(CROWD), 16, sum(n * n / 2 for n in CROWD) / sum(CROWD), 0)
    return {
        "solo": 128 / (step(16, 1, 8, 0) + 127 * step(1, 1, 80, 80)),
        "crowd": 16 * 64 / (crowd_prefill + 63 * step(16, 16, 160, 16 * 160)),
        "long": 2048 / step(2048, 1, 1024, 0),
        "warm": 8 * 32 / (step(128, 8, 1032, 1024) + 31 * step(8, 8, 1056, 1024 + 8 * 32)),
        "copy": 128 / step(120 + 127, 128, 124, 0),  # as if one draft were the whole answer
        "deep": 1 / step(1, 1, 6176, 6176),
    }
