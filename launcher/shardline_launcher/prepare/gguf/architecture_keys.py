"""What becomes of each key in a GGUF file's architecture section: it is used, harmless, switched off or refused."""

import logging

from gguf import ExpertGatingFuncType, PoolingType

from shardline_launcher.prepare.gguf.keys import (
    COUNT,
    FLAG,
    FRACTION,
    NOT_NEGATIVE,
    NUMBER,
    POSITIVE,
    SIZE,
    TEXT,
    Kind,
    Section,
    either,
    list_of,
    one_of,
)

logger = logging.getLogger(__name__)

MAX_POSITIONS = 1 << 24
"""Rotary angles are computed in float32, which cannot tell larger positions apart."""

_POSITIONS = Kind(f"an integer from 1 to {MAX_POSITIONS}", lambda value: SIZE.accepts(value) and value <= MAX_POSITIONS)
_ROPE_BASE = Kind("a number above 1", lambda value: NUMBER.accepts(value) and value > 1)

USED = {
    "block_count": SIZE,
    "nextn_predict_layers": COUNT,
    "context_length": _POSITIONS,
    "embedding_length": SIZE,
    "embedding_length_out": COUNT,
    "embedding_length_per_layer_input": COUNT,
    "feed_forward_length": either(COUNT, list_of(COUNT)),
    "attn_logit_softcapping": POSITIVE,
    "final_logit_softcapping": NOT_NEGATIVE,
    "pooling_type": one_of(*map(int, PoolingType)),
    "classifier.output_labels": list_of(TEXT),
    "expert_count": COUNT,
    "expert_used_count": COUNT,
    "expert_feed_forward_length": COUNT,
    "expert_shared_feed_forward_length": COUNT,
    "expert_shared_count": COUNT,
    "expert_group_count": COUNT,
    "expert_group_used_count": COUNT,
    "expert_gating_func": SIZE,
    "expert_weights_norm": FLAG,
    "expert_weights_scale": NOT_NEGATIVE,
    "leading_dense_block_count": COUNT,
    "moe_latent_size": COUNT,
    "hash_layer_count": COUNT,
    "swiglu_clamp_exp": either(NOT_NEGATIVE, list_of(NOT_NEGATIVE)),
    "swiglu_clamp_shexp": either(NOT_NEGATIVE, list_of(NOT_NEGATIVE)),
    "hyper_connection.count": SIZE,
    "hyper_connection.sinkhorn_iterations": COUNT,
    "hyper_connection.epsilon": FRACTION,
    "hyper_connection.low_rank": SIZE,
    "ple.layers": list_of(COUNT),
    "ple.ngram_size": SIZE,
    "ple.heads_per_ngram": SIZE,
    "ple.conv_kernel": SIZE,
    "ple.eos_token_id": COUNT,
    "ple.layer_multipliers": list_of(SIZE),
    "ple.head_offsets": list_of(COUNT),
    "ple.head_vocab_sizes": list_of(SIZE),
    "decoder_block_count": SIZE,
    "decoder_start_token_id": COUNT,
    **{f"dense_{index}_feat_{side}": SIZE for index in (2, 3) for side in ("in", "out")},
    "attention.causal": FLAG,
    "attention.head_count": SIZE,
    "attention.head_count_kv": either(SIZE, list_of(COUNT)),
    "attention.key_length": SIZE,
    "attention.key_length_swa": SIZE,
    "attention.value_length": SIZE,
    "attention.value_length_swa": SIZE,
    "attention.key_length_mla": SIZE,
    "attention.value_length_mla": SIZE,
    "attention.q_lora_rank": COUNT,
    "attention.kv_lora_rank": SIZE,
    "attention.indexer.head_count": SIZE,
    "attention.indexer.key_length": SIZE,
    "attention.indexer.top_k": SIZE,
    "attention.indexer.types": list_of(one_of(False, True)),
    "attention.compress_ratios": list_of(COUNT),
    "attention.compress_rope_freq_base": _ROPE_BASE,
    "attention.output_group_count": SIZE,
    "attention.output_lora_rank": SIZE,
    "attention.relative_buckets_count": SIZE,
    "attention.layer_norm_epsilon": FRACTION,
    "attention.layer_norm_rms_epsilon": FRACTION,
    "attention.shared_kv_layers": COUNT,
    "attention.sliding_window": COUNT,
    "attention.sliding_window_pattern": either(COUNT, list_of(one_of(False, True))),
    "attention.temperature_scale": NOT_NEGATIVE,
    "attention.temperature_length": _POSITIONS,
    "attention.recurrent_layers": list_of(one_of(False, True)),
    "full_attention_interval": SIZE,
    "rope.dimension_count": SIZE,
    "rope.dimension_count_swa": SIZE,
    "rope.dimension_sections": list_of(COUNT),
    "rope.freq_base": _ROPE_BASE,
    "rope.freq_base_swa": _ROPE_BASE,
    "rope.scale_linear": NOT_NEGATIVE,
    "rope.scaling.type": one_of("none", "linear", "yarn"),
    "rope.scaling.factor": NOT_NEGATIVE,
    "rope.scaling.attn_factor": POSITIVE,
    "rope.scaling.original_context_length": _POSITIONS,
    "rope.scaling.yarn_beta_fast": POSITIVE,
    "rope.scaling.yarn_beta_slow": POSITIVE,
    "rope.scaling.yarn_log_multiplier": NOT_NEGATIVE,
    "shortconv.l_cache": SIZE,
    "ssm.conv_kernel": SIZE,
    "ssm.group_count": SIZE,
    "ssm.inner_size": SIZE,
    "ssm.state_size": SIZE,
    "ssm.time_step_rank": SIZE,
}
"""Keys that some architecture reads. In a file whose architecture does not, they are refused like unknown keys."""

HARMLESS = {
    "vocab_size": "the embedding matrix gives the size",
    "tensor_data_layout": "it is a description that llama.cpp does not read",
    "n_deepstack_layers": "the tower's own file says which of its layers they are",
    "attention.layer_norm_epsilon": "an architecture that does not read it has only RMS norms",
    "rope.dimension_sections": "a text token has the same position on every axis",
    "ple.image_token_id": "the placeholders of an image are hashed as they stand in the prompt",
    "rope.scaling.finetuned": "it only records how the model was trained",
}

ENCODER_SECTIONS = ("vision.", "audio.", "mm.")
"""Harmless too: they describe the encoders of images and audio, and a tower's own file does so too."""

IGNORED = {
    "rope.scaling.yarn_attn_factor": (
        "converters store either YaRN's whole amplitude or a multiplier of it there, so the amplitude is computed "
        "from the scaling factor, as in llama.cpp"
    ),
}
"""Keys that are left out with a warning."""

SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0,),
    "logit_scale": (0,),
    "residual_scale": (0,),
    "use_parallel_residual": (False,),
    "leading_dense_block_count": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (ExpertGatingFuncType.SOFTMAX,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
"""The values with which a key that the architecture does not read asks for nothing new."""


def refuse_unread(keys: Section) -> None:
    """Call this last. A key that nothing has read would change the results, unless a list above says otherwise."""
    for name in keys.unread():
        if name in HARMLESS or name.startswith(ENCODER_SECTIONS):
            continue
        if name in IGNORED:
            logger.warning("Ignoring `%s%s` in %s: %s.", keys.prefix, name, keys.path.name, IGNORED[name])
        elif not keys.holds(name, SWITCHED_OFF.get(name, ())):
            raise keys.refusal(
                name,
                "that setting is not supported for this model. Use the checkpoint that the file was made from or, if "
                f"the key is a stray one, drop it with `gguf-new-metadata --remove-metadata {keys.prefix}{name}`",
            )
