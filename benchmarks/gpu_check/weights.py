"""Models of real sizes that load in seconds: the host makes a few layers, and the device gets many copies of them."""

import re
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import transformers

from benchmarks.gpu_check.forms import MXFP4_BLOCK, Form, Tensors
from benchmarks.gpu_check.timing import Run, Sizes
from shardline_common.settings import ShardSettings
from shardline_shard.layers.linear import Part
from shardline_shard.models.loader import Loader
from shardline_shard.models.registry import load_native, text_config
from shardline_shard.ops.interface import Weight
from shardline_shard.parallel import Group
from shardline_shard.server.assembly import Assembly
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import weight_format

PERIODS = {"llama": 1, "qwen3_moe": 1, "gpt_oss": 2, "qwen3_5_text": 4}
"""After how many layers their kinds repeat."""
LAYER_SHARES = {"qwen3_moe": 3 / 8, "gpt_oss": 3 / 4}
"""Of the Llama's layers. The first then has as many bytes as the Llama, and the second is gpt-oss-20b."""
LAYER = re.compile(r"(?<=layers\.)\d+")


def configure(family: str, sizes: Sizes, layers: int) -> Any:
    heads = sizes.heads
    fields: dict[str, Any] = {
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads.query,
        "num_key_value_heads": heads.kv,
        "head_dim": heads.width,
    }
    if family == "qwen3_moe":
        fields |= {"hidden_size": sizes.width // 2, "moe_intermediate_size": sizes.expert_inner}
        fields |= {"num_experts": sizes.experts, "num_experts_per_tok": max(2, sizes.experts // 16)}
    elif family == "gpt_oss":
        width = max(sizes.width * 45 // 64 // MXFP4_BLOCK, 1) * MXFP4_BLOCK
        fields |= {"hidden_size": width, "intermediate_size": width}
        fields |= {"num_attention_heads": 2 * heads.query, "head_dim": heads.width // 2}
        fields |= {"num_local_experts": max(2, sizes.experts // 4), "num_experts_per_tok": max(2, sizes.experts // 32)}
        fields |= {"rope_parameters": {"rope_type": "default", "rope_theta": 150_000.0}}
    elif family == "qwen3_5_text":
        fields |= {"hidden_size": sizes.width // 2, "intermediate_size": sizes.inner // 2}
        fields |= {"linear_num_key_heads": heads.query // 2, "linear_num_value_heads": heads.query}
        fields |= {"linear_key_head_dim": heads.width, "linear_value_head_dim": heads.width}
    return transformers.AutoConfig.for_model(
        family, **fields, max_position_embeddings=32768, eos_token_id=None, pad_token_id=0
    )


def count_layers(family: str, run: Run) -> int:
    layers = int(run.sizes.layers * LAYER_SHARES.get(family, 1))
    return PERIODS[family] if run.rehearsal else max(layers, PERIODS[family])


def build(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@cache
def one_period(family: str, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Tensors:
    model = build(configure(family, sizes, PERIODS[family]), device, dtype)
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@cache
def weights_read(family: str, quantize: str | None, form: str) -> dict[str, Weight]:
    """Kept from the rehearsal, since quantizing takes long."""
    return {}


@dataclass(frozen=True, slots=True)
class RepeatingLoader(Loader):
    period: int = 1
    known: dict[str, Weight] = field(default_factory=dict)

    def read(self, part: Part) -> Weight:
        part = replace(part, module=LAYER.sub(lambda index: str(int(index[0]) % self.period), part.module))
        if repr(part) not in self.known:
            self.known[repr(part)] = Loader.read(self, part)
        return self.known[repr(part)]


def all_layers(family: str, run: Run, form: Form) -> Tensors:
    """The layers of every period are the same tensors."""
    layers, period, tensors = count_layers(family, run), PERIODS[family], {}
    for name, tensor in form.convert(one_period(family, run.sizes, run.device, run.dtype)).items():
        first = LAYER.search(name) if name.startswith("model.") else None
        for index in range(int(first[0]), layers, period) if first else [0]:
            tensors[LAYER.sub(str(index), name)] = tensor
    return tensors


def random_assembly(family: str, run: Run, settings: ShardSettings, form: Form) -> Assembly:
    ops, config = run.ops(settings), configure(family, run.sizes, count_layers(family, run))
    config.update(form.config)
    with tempfile.TemporaryDirectory() as directory:
        config.save_pretrained(directory)
        checkpoint = Checkpoint(directory, with_tensors=False)
    reader = weight_format(checkpoint.config, settings.quantize)
    known = weights_read(family, settings.quantize, form.name)
    loader = RepeatingLoader(
        settings, ops, Group(), checkpoint, reader, text_config(checkpoint.config), [], PERIODS[family], known
    )
    with checkpoint.borrowing(all_layers(family, run, form)):
        model, builder = load_native(loader)
        return Assembly(settings, model, ops, Group(), builder)
