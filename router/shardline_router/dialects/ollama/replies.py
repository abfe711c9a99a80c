"""The types of Ollama's replies. Durations are in nanoseconds."""

from typing import Any, Literal, NotRequired

from shardline_router.dialects.openai.replies import TokenLogprob
from shardline_router.http.encoding import Encoded, JsonObject


class OllamaError(JsonObject):
    error: str


class CalledFunction(JsonObject):
    index: int
    name: str
    arguments: Encoded[dict[str, Any]]


class OllamaToolCall(JsonObject):
    id: str
    function: CalledFunction


class OllamaReplyMessage(JsonObject):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[OllamaToolCall]]


class Progress(JsonObject):
    """What every line of an answer has. The last has the optional fields too."""

    model: str
    created_at: str
    done: bool
    logprobs: NotRequired[list[Encoded[TokenLogprob]]]
    done_reason: NotRequired[Literal["stop", "length", "load", "unload"]]
    total_duration: NotRequired[int]
    load_duration: NotRequired[int]
    prompt_eval_count: NotRequired[int]
    prompt_eval_duration: NotRequired[int]
    eval_count: NotRequired[int]
    eval_duration: NotRequired[int]


class OllamaChatReply(Progress):
    message: OllamaReplyMessage


class OllamaGenerateReply(Progress):
    response: str
    thinking: NotRequired[str]
    context: NotRequired[list[int]]


class OllamaEmbedReply(JsonObject):
    model: str
    embeddings: list[Encoded[Encoded[list[float]]]]
    total_duration: int
    prompt_eval_count: int


class OllamaEmbeddingsReply(JsonObject):
    embedding: list[float]


class Version(JsonObject):
    version: str


class ModelDetails(JsonObject):
    parent_model: str
    """For an adapter, the model that it adapts."""
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class ListedModel(JsonObject):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: ModelDetails


class Tags(JsonObject):
    models: list[ListedModel]


class RunningModel(ListedModel):
    expires_at: str
    size_vram: int
    context_length: int


class Running(JsonObject):
    models: list[RunningModel]


class Shown(JsonObject):
    template: str
    """The checkpoint's own, in Jinja."""
    parameters: str
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[str]
    modified_at: str
