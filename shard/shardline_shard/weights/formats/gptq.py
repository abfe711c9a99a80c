"""GPTQ checkpoints, as AutoGPTQ and GPTQModel write them.

With n = 32 / bits, a module has `qweight` `[inputs / n, outputs]`, `qzeros` `[groups, outputs / n]`, `scales`
`[groups, outputs]` and `g_idx` `[inputs]`.
"""

from collections.abc import Mapping
from typing import Any

from shardline_common.process.errors import LaunchError
from shardline_shard.weights.formats.groups import GroupQuantized, consecutive_groups, to_bytes, to_signed, unpack
from shardline_shard.weights.formats.plain import Rows, WeightFormat
from shardline_shard.weights.stacks import Tensors

ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq(WeightFormat):
    name = "gptq"

    def __init__(self, config: Mapping[str, Any]) -> None:
        layout = config.get("checkpoint_format", config.get("format"))
        if config.get("is_marlin_format"):
            layout = "marlin"
        if layout not in (None, "gptq", "gptq_v2"):
            raise LaunchError(f"GPTQ weights in the {layout} layout are not supported; gptq and gptq_v2 are")
        if config.get("pack_dtype", "int32") != "int32":
            raise LaunchError(f"GPTQ weights packed in {config['pack_dtype']} are not supported; int32 is")
        for feature in ("adapter", "rotation"):
            if config.get(feature):
                raise LaunchError(f"GPTQ checkpoints with `{feature}` in their config are not supported")
        _check_bits(config.get("bits"))
        self._zeros_are_one_less = layout != "gptq_v2"
        self._reordered = bool(config.get("desc_act")) and not config.get("static_groups")
        self._group_size = int(config.get("group_size", -1))
        self.granule = max(1, self._group_size)

    def _shape(self, tensors: Tensors, module: str) -> tuple[int, ...] | None:
        if f"{module}.qweight" not in tensors:
            return None
        words, outputs = tensors.shape(f"{module}.qweight")
        return outputs, words * 32 // _bits(tensors, module)

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> GroupQuantized:
        words, zero_words, scales = (tensors.view(f"{module}.{name}") for name in ("qweight", "qzeros", "scales"))
        bits = _bits(tensors, module)
        if self._zeros_are_one_less:
            # Version 1 stores zero - 1. Adding to whole words also undoes the borrow that a zero point of 0 caused.
            zero_words = zero_words + ONE_IN_EACH_FIELD[bits]
        zeros = unpack(zero_words, bits).T
        values = to_bytes(words.T[rows])
        if bits == 8:
            values, zeros = to_signed(values), to_signed(zeros)
        if f"{module}.g_idx" in tensors:
            group_of = tensors.view(f"{module}.g_idx").long()
        else:
            group_of = consecutive_groups(len(words) * 32 // bits, self._group_size)
            if self._reordered and len(scales) > 1:
                raise LaunchError(f"the GPTQ config sets `desc_act`, but {module} has no `g_idx` to give the order")
            if group_of[-1] + 1 != len(scales):
                raise LaunchError(
                    f"{module} has {len(scales)} groups, which `group_size` {self._group_size} does not give"
                )
        return GroupQuantized(values, scales.T[rows], zeros[rows] if zeros.any() else None, group_of)


def _bits(tensors: Tensors, module: str) -> int:
    """From the shapes, since a config's `dynamic` section may give each module its own width."""
    bits = 32 * tensors.shape(f"{module}.qzeros")[1] // tensors.shape(f"{module}.qweight")[1]
    _check_bits(bits)
    return bits


def _check_bits(bits: object) -> None:
    if bits not in ONE_IN_EACH_FIELD:
        raise LaunchError(f"GPTQ weights of {bits} bits are not supported; 4 and 8 are")
