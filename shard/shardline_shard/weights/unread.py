"""Refuses a checkpoint that has tensors which loading did not read, unless they are known to change no result."""

import re
from collections.abc import Iterator

from shardline_common.model_files import text_config
from shardline_common.process.errors import LaunchError
from shardline_shard.weights.checkpoint import Checkpoint

MOST_NAMED = 3

# Each table maps the reason why tensors are harmless to a pattern that is searched for in their names.
HARMLESS = {
    "rotary tables are computed from the config": r"rotary\w*\.(\w*inv_freq|cos_cached|sin_cached)$",
    "positions and token types are counted, not looked up": r"(^|\.)(position_ids|token_type_ids)$",
    "sinusoidal positions are computed from the config": r"embed_positions(\.weights|\._float_tensor)?$",
    "the causal mask is built into attention": r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$",
    "a trainer's bookkeeping": r"\.(version|_extra_state)$",
    "activations are not quantized": r"[._](input|output|activation)_(scale|scale_ub|global_scale|zero_point)$",
    "only an fp8 KV cache is scaled": r"\.(q|k|v|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.[kv]_bias$",
    "calibration statistics, which the stored scales already hold": r"_quantizer\._amax$",
    "the matrix itself shows its shape": r"\.weight_shape$",
    "a prediction head only drafts, and the model verifies each draft": r"(^|\.)mtp[._]",
    "a head that is used only in training": r"(^|\.)(v_head|multiple_choice_head)\.",
    "audio is neither read nor written": r"(^|\.)(\w*audio\w*|talker|token2wav|code2wav)\.",
    "only the tower's patches are used, not its pooled vector": r"vision_(model|tower)\.head\.",
    "only an encoder's states are used, not its pooled vector": r"(^|\.)pooler\.dense\.",
    "T5 has no position bias in cross-attention": r"\.EncDecAttention\.relative_attention_bias\.weight$",
}
HARMLESS_WITHOUT_IMAGES = {
    "the tower is left out": r"(^|\.)(\w*(vision|visual|image|projector)\w*|connector|vqmodel)(\.|$)",
}
HARMLESS_WITHOUT_LOGITS = {
    "a head that predicts tokens": r"(^|\.)(lm_head|cls|vocab_transform|vocab_layer_norm|vocab_projector)\.",
    "a head for another task, which sentence-transformers drops too": r"(^|\.)(classifier|qa_outputs)\.",
}


def refuse_unread(checkpoint: Checkpoint, *, takes_images: bool = False, generates: bool = True) -> None:
    """Call this when a model has been loaded from `checkpoint`. Every rank reaches the same verdict."""
    patterns = [*harmless_patterns(takes_images, generates), *_prediction_layers(checkpoint)]
    harmless = re.compile("|".join(patterns))
    unread = sorted(name for name in checkpoint.unread if not harmless.search(name))
    if not unread:
        return
    names = ", ".join(f"`{name}`" for name in unread[:MOST_NAMED])
    if len(unread) > MOST_NAMED:
        names += f" and {len(unread) - MOST_NAMED} more"
    raise LaunchError(
        f"The checkpoint in {checkpoint.path} has tensors that the model in its config does not use: {names}. "
        "Answers without them could be wrong. Correct the config, or remove the tensors if they are left over."
    )


def harmless_patterns(takes_images: bool, generates: bool) -> list[str]:
    patterns = list(HARMLESS.values())
    if not takes_images:
        patterns += HARMLESS_WITHOUT_IMAGES.values()
    if not generates:
        patterns += HARMLESS_WITHOUT_LOGITS.values()
    return patterns


def _prediction_layers(checkpoint: Checkpoint) -> Iterator[str]:
    """DeepSeek and GLM store their prediction heads as further layers. Yield a pattern for each."""
    config = text_config(checkpoint.config)
    count = config.get("num_hidden_layers") or 0
    for index in range(count, count + (config.get("num_nextn_predict_layers") or 0)):
        yield rf"\.layers\.{index}\."
    for name in checkpoint:
        if name.endswith(".hnorm.weight"):  # Quantizers drop the setting, and keep the layer.
            yield re.escape(checkpoint.stored_name(name).removesuffix("hnorm.weight"))
