"""The types of OpenAI's replies, with the fields that vLLM adds."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field

from shardline_router.http.encoding import Encoded, JsonObject

ChatFinishReason = Literal["stop", "length", "abort", "tool_calls", "function_call"]


class PromptTokensDetails(JsonObject):
    cached_tokens: int


class CompletionTokensDetails(JsonObject):
    accepted_prediction_tokens: int
    """The tokens of `prediction` that appeared in the answer."""
    rejected_prediction_tokens: int
    """Those that did not. They do not count in `completion_tokens`."""


class Usage(JsonObject):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]
    """With `prediction`, summed over the answers that have ended."""


class Header(JsonObject):
    id: str
    created: int
    model: str
    system_fingerprint: str


class RankedLogprob(JsonObject):
    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str


PromptLogprobs = list[Encoded[dict[str, RankedLogprob] | None]]
_PROMPT_TOKEN_IDS = Field(description="With `return_token_ids`; in a stream, in a choice's first chunk.")
_PROMPT_LOGPROBS = Field(
    description="With `prompt_logprobs`: for each token but the first, itself and its alternatives by id."
)
_ROUTED_EXPERTS = Field(
    description="With `return_routed_experts`: a `.npy` file in base64, `[tokens - 1, layers, experts per token]`."
)


class PromptFields(JsonObject):
    prompt_token_ids: NotRequired[Annotated[list[int], _PROMPT_TOKEN_IDS]]
    prompt_logprobs: NotRequired[Annotated[PromptLogprobs, _PROMPT_LOGPROBS]]


class VersionSpan(JsonObject):
    """The generated tokens from `start` up to `end` come from this version of the weights, or of the adapter."""

    version: str
    start: int
    end: int


class Choice(JsonObject):
    index: int
    weight_versions: NotRequired[
        Annotated[list[VersionSpan], Field(description="With --enable-training-api; in a stream, at the end.")]
    ]
    token_ids: NotRequired[Annotated[list[int], Field(description="With `return_token_ids`.")]]
    routed_experts: NotRequired[Annotated[str, _ROUTED_EXPERTS]]


class CompletionLogprobs(JsonObject):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[Encoded[dict[str, float] | None]]
    text_offset: list[int]


class CompletionChoice(Choice, PromptFields):
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "abort"] | None


class Completion(Header):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage


class CompletionChunk(Header):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage | None


class TopLogprob(JsonObject):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(JsonObject):
    content: list[Encoded[TokenLogprob]]


class FunctionCall(JsonObject):
    name: str
    arguments: str
    """JSON text."""


class MessageToolCall(JsonObject):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(JsonObject):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]
    function_call: NotRequired[FunctionCall]
    """In place of `tool_calls`, for a request with `functions`."""


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatCompletion(Header, PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class FunctionDelta(JsonObject):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(JsonObject):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class Delta(JsonObject):
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCallDelta]]
    function_call: NotRequired[FunctionDelta]


class ChatChunkChoice(Choice):
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None


class ChatCompletionChunk(Header, PromptFields):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: Usage | None


class ModelCard(JsonObject):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    """Tokens in a prompt and its answer together."""
    tasks: list[str]
    """What the model is for: `generate`, `embed`, `rerank`, `classify` or `transcribe`."""


class ModelList(JsonObject):
    object: Literal["list"]
    data: list[ModelCard]


class OpenAIError(JsonObject):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIErrorReply(JsonObject):
    error: OpenAIError
    error_type: str
    """As on the native routes. TGI's clients choose their exception by it."""
