from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Protocol(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTOCOL_UNSPECIFIED: _ClassVar[Protocol]
    PROTOCOL_VERSION: _ClassVar[Protocol]

class CacheKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CACHE_KIND_FULL: _ClassVar[CacheKind]
    CACHE_KIND_WINDOW: _ClassVar[CacheKind]
    CACHE_KIND_SOURCE: _ClassVar[CacheKind]
    CACHE_KIND_STATE: _ClassVar[CacheKind]

class OffloadAction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OFFLOAD_ACTION_FIND: _ClassVar[OffloadAction]
    OFFLOAD_ACTION_KEEP: _ClassVar[OffloadAction]
    OFFLOAD_ACTION_FETCH: _ClassVar[OffloadAction]

class StreamEnd(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STREAM_END_NONE: _ClassVar[StreamEnd]
    STREAM_END_PAUSE: _ClassVar[StreamEnd]
    STREAM_END_EXIT: _ClassVar[StreamEnd]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNFINISHED: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_EOS_TOKEN: _ClassVar[FinishReason]
    FINISH_REASON_ERROR: _ClassVar[FinishReason]
PROTOCOL_UNSPECIFIED: Protocol
PROTOCOL_VERSION: Protocol
CACHE_KIND_FULL: CacheKind
CACHE_KIND_WINDOW: CacheKind
CACHE_KIND_SOURCE: CacheKind
CACHE_KIND_STATE: CacheKind
OFFLOAD_ACTION_FIND: OffloadAction
OFFLOAD_ACTION_KEEP: OffloadAction
OFFLOAD_ACTION_FETCH: OffloadAction
STREAM_END_NONE: StreamEnd
STREAM_END_PAUSE: StreamEnd
STREAM_END_EXIT: StreamEnd
FINISH_REASON_UNFINISHED: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_EOS_TOKEN: FinishReason
FINISH_REASON_ERROR: FinishReason

class InfoRequest(_message.Message):
    __slots__ = ("protocol_version",)
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    def __init__(self, protocol_version: _Optional[int] = ...) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("protocol_version", "addresses", "stages", "model_type", "vocab_size", "max_positions", "decoder_start_token_id", "source_length", "modalities", "block_size", "max_step_rows", "max_step_grants", "max_drafts", "max_predicted_drafts", "adapter_slots", "device", "device_name", "dtype", "backend", "instruction_set", "quantization", "speculator", "fingerprint", "cache_groups", "pool_blocks", "pool_block_bytes", "offload", "implementation", "implementation_lacks", "pooler", "route_shape")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    MODEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    DECODER_START_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MODALITIES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_GRANTS_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    MAX_PREDICTED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_SET_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    SPECULATOR_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_FIELD_NUMBER: _ClassVar[int]
    IMPLEMENTATION_FIELD_NUMBER: _ClassVar[int]
    IMPLEMENTATION_LACKS_FIELD_NUMBER: _ClassVar[int]
    POOLER_FIELD_NUMBER: _ClassVar[int]
    ROUTE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    stages: int
    model_type: str
    vocab_size: int
    max_positions: int
    decoder_start_token_id: int
    source_length: int
    modalities: _containers.RepeatedScalarFieldContainer[str]
    block_size: int
    max_step_rows: int
    max_step_grants: int
    max_drafts: int
    max_predicted_drafts: int
    adapter_slots: int
    device: str
    device_name: str
    dtype: str
    backend: str
    instruction_set: str
    quantization: str
    speculator: str
    fingerprint: str
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    pool_blocks: _containers.RepeatedScalarFieldContainer[int]
    pool_block_bytes: _containers.RepeatedScalarFieldContainer[int]
    offload: OffloadInfo
    implementation: str
    implementation_lacks: str
    pooler: Pooler
    route_shape: RouteShape
    def __init__(self, protocol_version: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., stages: _Optional[int] = ..., model_type: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_positions: _Optional[int] = ..., decoder_start_token_id: _Optional[int] = ..., source_length: _Optional[int] = ..., modalities: _Optional[_Iterable[str]] = ..., block_size: _Optional[int] = ..., max_step_rows: _Optional[int] = ..., max_step_grants: _Optional[int] = ..., max_drafts: _Optional[int] = ..., max_predicted_drafts: _Optional[int] = ..., adapter_slots: _Optional[int] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., dtype: _Optional[str] = ..., backend: _Optional[str] = ..., instruction_set: _Optional[str] = ..., quantization: _Optional[str] = ..., speculator: _Optional[str] = ..., fingerprint: _Optional[str] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., pool_blocks: _Optional[_Iterable[int]] = ..., pool_block_bytes: _Optional[_Iterable[int]] = ..., offload: _Optional[_Union[OffloadInfo, _Mapping]] = ..., implementation: _Optional[str] = ..., implementation_lacks: _Optional[str] = ..., pooler: _Optional[_Union[Pooler, _Mapping]] = ..., route_shape: _Optional[_Union[RouteShape, _Mapping]] = ...) -> None: ...

class RouteShape(_message.Message):
    __slots__ = ("layers", "active", "dtype")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    layers: int
    active: int
    dtype: str
    def __init__(self, layers: _Optional[int] = ..., active: _Optional[int] = ..., dtype: _Optional[str] = ...) -> None: ...

class Pooler(_message.Message):
    __slots__ = ("width", "whole_inputs", "only")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    WHOLE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    width: int
    whole_inputs: bool
    only: bool
    def __init__(self, width: _Optional[int] = ..., whole_inputs: bool = ..., only: bool = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "pool", "window", "private")
    KIND_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    kind: CacheKind
    pool: int
    window: int
    private: bool
    def __init__(self, kind: _Optional[_Union[CacheKind, str]] = ..., pool: _Optional[int] = ..., window: _Optional[int] = ..., private: bool = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("group", "ids")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    group: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class OffloadInfo(_message.Message):
    __slots__ = ("block_bytes", "batch_bytes")
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    BATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    block_bytes: _containers.RepeatedScalarFieldContainer[int]
    batch_bytes: int
    def __init__(self, block_bytes: _Optional[_Iterable[int]] = ..., batch_bytes: _Optional[int] = ...) -> None: ...

class OffloadRequest(_message.Message):
    __slots__ = ("action", "fingerprint", "keys", "ticket")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    action: OffloadAction
    fingerprint: str
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    ticket: int
    def __init__(self, action: _Optional[_Union[OffloadAction, str]] = ..., fingerprint: _Optional[str] = ..., keys: _Optional[_Iterable[bytes]] = ..., ticket: _Optional[int] = ...) -> None: ...

class OffloadResponse(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, found: _Optional[_Iterable[bool]] = ...) -> None: ...

class BlockCopies(_message.Message):
    __slots__ = ("keys", "ids", "fingerprint", "ticket")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    ids: _containers.RepeatedScalarFieldContainer[int]
    fingerprint: str
    ticket: int
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., ids: _Optional[_Iterable[int]] = ..., fingerprint: _Optional[str] = ..., ticket: _Optional[int] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("step", "release", "admit", "grants", "encoder_rows", "discard", "end", "awaited", "repeats", "save", "load")
    STEP_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_ROWS_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    step: int
    release: _containers.RepeatedScalarFieldContainer[int]
    admit: _containers.RepeatedCompositeFieldContainer[Admit]
    grants: _containers.RepeatedCompositeFieldContainer[Grant]
    encoder_rows: int
    discard: _containers.RepeatedCompositeFieldContainer[Blocks]
    end: StreamEnd
    awaited: int
    repeats: int
    save: BlockCopies
    load: BlockCopies
    def __init__(self, step: _Optional[int] = ..., release: _Optional[_Iterable[int]] = ..., admit: _Optional[_Iterable[_Union[Admit, _Mapping]]] = ..., grants: _Optional[_Iterable[_Union[Grant, _Mapping]]] = ..., encoder_rows: _Optional[int] = ..., discard: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., end: _Optional[_Union[StreamEnd, str]] = ..., awaited: _Optional[int] = ..., repeats: _Optional[int] = ..., save: _Optional[_Union[BlockCopies, _Mapping]] = ..., load: _Optional[_Union[BlockCopies, _Mapping]] = ...) -> None: ...

class Admit(_message.Message):
    __slots__ = ("request_id", "token_ids", "prompt_length", "cached_length", "cached_blocks", "parent_id", "sampling", "limits", "constraint", "scoring", "adapter_slot", "source_ids", "media", "spans", "pooling", "prediction")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CACHED_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PARENT_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINT_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_IDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    cached_length: int
    cached_blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    parent_id: int
    sampling: Sampling
    limits: Limits
    constraint: Constraint
    scoring: Scoring
    adapter_slot: int
    source_ids: _containers.RepeatedScalarFieldContainer[int]
    media: _containers.RepeatedCompositeFieldContainer[Media]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    pooling: Pooling
    prediction: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, request_id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., cached_length: _Optional[int] = ..., cached_blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., parent_id: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., constraint: _Optional[_Union[Constraint, _Mapping]] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ..., adapter_slot: _Optional[int] = ..., source_ids: _Optional[_Iterable[int]] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., prediction: _Optional[_Iterable[int]] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("skip", "token_types")
    SKIP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    skip: int
    token_types: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, skip: _Optional[int] = ..., token_types: _Optional[_Iterable[int]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "length")
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    start: int
    length: int
    def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "repetition_penalty", "frequency_penalty", "relative_frequency", "presence_penalty", "repetition_skips_prompt", "counts_skip_prompt", "logit_bias", "watermark", "log_softmax")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_FREQUENCY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_SKIPS_PROMPT_FIELD_NUMBER: _ClassVar[int]
    COUNTS_SKIP_PROMPT_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    LOG_SOFTMAX_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    relative_frequency: bool
    presence_penalty: float
    repetition_skips_prompt: bool
    counts_skip_prompt: bool
    logit_bias: LogitBias
    watermark: Watermark
    log_softmax: bool
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., seed: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., relative_frequency: bool = ..., presence_penalty: _Optional[float] = ..., repetition_skips_prompt: bool = ..., counts_skip_prompt: bool = ..., logit_bias: _Optional[_Union[LogitBias, _Mapping]] = ..., watermark: _Optional[_Union[Watermark, _Mapping]] = ..., log_softmax: bool = ...) -> None: ...

class LogitBias(_message.Message):
    __slots__ = ("token_ids", "values")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("gamma", "delta")
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    delta: float
    def __init__(self, gamma: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_new_tokens", "min_new_tokens", "eos_token_ids", "ignore_eos")
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    max_new_tokens: int
    min_new_tokens: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    def __init__(self, max_new_tokens: _Optional[int] = ..., min_new_tokens: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: bool = ...) -> None: ...

class Constraint(_message.Message):
    __slots__ = ("grammar", "allowed_token_ids", "no_repeat_ngram_size", "forced_tokens", "grammar_prefix", "suppressed_token_ids", "begin_suppressed_token_ids", "begin_index", "bad_words", "encoder_no_repeat_ngram_size", "reasoning_budget", "language_ids", "timestamps")
    class ForcedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    FORCED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_PREFIX_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_SUPPRESSED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_INDEX_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    REASONING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_IDS_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMPS_FIELD_NUMBER: _ClassVar[int]
    grammar: str
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    no_repeat_ngram_size: int
    forced_tokens: _containers.ScalarMap[int, int]
    grammar_prefix: str
    suppressed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    begin_suppressed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    begin_index: int
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    encoder_no_repeat_ngram_size: int
    reasoning_budget: ReasoningBudget
    language_ids: _containers.RepeatedScalarFieldContainer[int]
    timestamps: Timestamps
    def __init__(self, grammar: _Optional[str] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., no_repeat_ngram_size: _Optional[int] = ..., forced_tokens: _Optional[_Mapping[int, int]] = ..., grammar_prefix: _Optional[str] = ..., suppressed_token_ids: _Optional[_Iterable[int]] = ..., begin_suppressed_token_ids: _Optional[_Iterable[int]] = ..., begin_index: _Optional[int] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ..., encoder_no_repeat_ngram_size: _Optional[int] = ..., reasoning_budget: _Optional[_Union[ReasoningBudget, _Mapping]] = ..., language_ids: _Optional[_Iterable[int]] = ..., timestamps: _Optional[_Union[Timestamps, _Mapping]] = ...) -> None: ...

class Timestamps(_message.Message):
    __slots__ = ("first_control_id", "first_id", "max_initial")
    FIRST_CONTROL_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_INITIAL_FIELD_NUMBER: _ClassVar[int]
    first_control_id: int
    first_id: int
    max_initial: int
    def __init__(self, first_control_id: _Optional[int] = ..., first_id: _Optional[int] = ..., max_initial: _Optional[int] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("ids", "spans_prompt")
    IDS_FIELD_NUMBER: _ClassVar[int]
    SPANS_PROMPT_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    spans_prompt: bool
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., spans_prompt: bool = ...) -> None: ...

class ReasoningBudget(_message.Message):
    __slots__ = ("tokens", "start", "end", "end_ids", "opened", "token_bytes")
    class TokenBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    END_IDS_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    start: bytes
    end: bytes
    end_ids: _containers.RepeatedScalarFieldContainer[int]
    opened: bool
    token_bytes: _containers.ScalarMap[int, bytes]
    def __init__(self, tokens: _Optional[int] = ..., start: _Optional[bytes] = ..., end: _Optional[bytes] = ..., end_ids: _Optional[_Iterable[int]] = ..., opened: bool = ..., token_bytes: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("top_n_tokens", "raw", "prefill_from", "prefill_top_n_tokens", "logits", "prefill_ranks", "routes_from")
    TOP_N_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FROM_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOP_N_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_RANKS_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FROM_FIELD_NUMBER: _ClassVar[int]
    top_n_tokens: int
    raw: bool
    prefill_from: int
    prefill_top_n_tokens: int
    logits: bool
    prefill_ranks: bool
    routes_from: int
    def __init__(self, top_n_tokens: _Optional[int] = ..., raw: bool = ..., prefill_from: _Optional[int] = ..., prefill_top_n_tokens: _Optional[int] = ..., logits: bool = ..., prefill_ranks: bool = ..., routes_from: _Optional[int] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("modality", "data", "start", "length", "extent", "source_length", "text_before", "text_after", "add_special_tokens")
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TEXT_BEFORE_FIELD_NUMBER: _ClassVar[int]
    TEXT_AFTER_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    modality: str
    data: bytes
    start: int
    length: int
    extent: int
    source_length: int
    text_before: str
    text_after: str
    add_special_tokens: bool
    def __init__(self, modality: _Optional[str] = ..., data: _Optional[bytes] = ..., start: _Optional[int] = ..., length: _Optional[int] = ..., extent: _Optional[int] = ..., source_length: _Optional[int] = ..., text_before: _Optional[str] = ..., text_after: _Optional[str] = ..., add_special_tokens: bool = ...) -> None: ...

class ExpandRequest(_message.Message):
    __slots__ = ("media",)
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    media: _containers.RepeatedCompositeFieldContainer[Media]
    def __init__(self, media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ...) -> None: ...

class ExpandResponse(_message.Message):
    __slots__ = ("token_ids", "start", "length", "extent")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    start: int
    length: int
    extent: int
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., start: _Optional[int] = ..., length: _Optional[int] = ..., extent: _Optional[int] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("request_id", "max_rows", "new_blocks", "snapshots")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    max_rows: int
    new_blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    def __init__(self, request_id: _Optional[int] = ..., max_rows: _Optional[int] = ..., new_blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("length", "block")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    length: int
    block: int
    def __init__(self, length: _Optional[int] = ..., block: _Optional[int] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("step", "generations", "forward_ns", "total_ns", "starved")
    STEP_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_NS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_NS_FIELD_NUMBER: _ClassVar[int]
    STARVED_FIELD_NUMBER: _ClassVar[int]
    step: int
    generations: _containers.RepeatedCompositeFieldContainer[Generation]
    forward_ns: int
    total_ns: int
    starved: bool
    def __init__(self, step: _Optional[int] = ..., generations: _Optional[_Iterable[_Union[Generation, _Mapping]]] = ..., forward_ns: _Optional[int] = ..., total_ns: _Optional[int] = ..., starved: bool = ...) -> None: ...

class Generation(_message.Message):
    __slots__ = ("request_id", "tokens", "top_tokens", "prefill_tokens", "computed", "finish", "error", "prefill_top_tokens", "drafts_proposed", "drafts_accepted", "grammar_wait_ns", "routes", "encoding", "vector")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_PROPOSED_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_WAIT_NS_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    tokens: Tokens
    top_tokens: _containers.RepeatedCompositeFieldContainer[Tokens]
    prefill_tokens: Tokens
    computed: int
    finish: FinishReason
    error: str
    prefill_top_tokens: _containers.RepeatedCompositeFieldContainer[Tokens]
    drafts_proposed: int
    drafts_accepted: int
    grammar_wait_ns: int
    routes: Routes
    encoding: bool
    vector: bytes
    def __init__(self, request_id: _Optional[int] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., top_tokens: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ..., prefill_tokens: _Optional[_Union[Tokens, _Mapping]] = ..., computed: _Optional[int] = ..., finish: _Optional[_Union[FinishReason, str]] = ..., error: _Optional[str] = ..., prefill_top_tokens: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ..., drafts_proposed: _Optional[int] = ..., drafts_accepted: _Optional[int] = ..., grammar_wait_ns: _Optional[int] = ..., routes: _Optional[_Union[Routes, _Mapping]] = ..., encoding: bool = ..., vector: _Optional[bytes] = ...) -> None: ...

class Routes(_message.Message):
    __slots__ = ("start", "experts")
    START_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    start: int
    experts: bytes
    def __init__(self, start: _Optional[int] = ..., experts: _Optional[bytes] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("ids", "logprobs", "ranks")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("slot", "name", "parts")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    name: str
    parts: _containers.RepeatedCompositeFieldContainer[WeightedAdapter]
    def __init__(self, slot: _Optional[int] = ..., name: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[WeightedAdapter, _Mapping]]] = ...) -> None: ...

class WeightedAdapter(_message.Message):
    __slots__ = ("path", "weight")
    PATH_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    path: str
    weight: float
    def __init__(self, path: _Optional[str] = ..., weight: _Optional[float] = ...) -> None: ...

class LoadAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ControlRequest(_message.Message):
    __slots__ = ("update", "copy_checkpoint", "add_tensors", "tensor_bytes", "complete", "prepare", "commit", "discard", "join", "leave", "sleep", "load_weights", "start_engine")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    COPY_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ADD_TENSORS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    LOAD_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    START_ENGINE_FIELD_NUMBER: _ClassVar[int]
    update: str
    copy_checkpoint: str
    add_tensors: TensorList
    tensor_bytes: TensorBytes
    complete: bool
    prepare: str
    commit: bool
    discard: bool
    join: TrainerGroup
    leave: str
    sleep: bool
    load_weights: bool
    start_engine: bool
    def __init__(self, update: _Optional[str] = ..., copy_checkpoint: _Optional[str] = ..., add_tensors: _Optional[_Union[TensorList, _Mapping]] = ..., tensor_bytes: _Optional[_Union[TensorBytes, _Mapping]] = ..., complete: bool = ..., prepare: _Optional[str] = ..., commit: bool = ..., discard: bool = ..., join: _Optional[_Union[TrainerGroup, _Mapping]] = ..., leave: _Optional[str] = ..., sleep: bool = ..., load_weights: bool = ..., start_engine: bool = ...) -> None: ...

class TensorList(_message.Message):
    __slots__ = ("tensors", "group", "flattened")
    class Tensor(_message.Message):
        __slots__ = ("name", "dtype", "shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    FLATTENED_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorList.Tensor]
    group: str
    flattened: bool
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorList.Tensor, _Mapping]]] = ..., group: _Optional[str] = ..., flattened: bool = ...) -> None: ...

class TensorBytes(_message.Message):
    __slots__ = ("index", "data")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    index: int
    data: bytes
    def __init__(self, index: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class TrainerGroup(_message.Message):
    __slots__ = ("name", "backend", "master_address", "master_port", "rank_offset", "world_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    MASTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MASTER_PORT_FIELD_NUMBER: _ClassVar[int]
    RANK_OFFSET_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    backend: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    def __init__(self, name: _Optional[str] = ..., backend: _Optional[str] = ..., master_address: _Optional[str] = ..., master_port: _Optional[int] = ..., rank_offset: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...
