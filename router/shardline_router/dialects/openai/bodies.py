"""The request bodies of OpenAI's API, with the extensions that TGI's, LoRAX's and vLLM's clients send."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, StrictInt

from shardline_router.http.body import Body, Integer, LogitBias, Number, Strings

LONGEST_NAME = 256
"""Of a function or a special token. A prompt may repeat it for every message."""

Schema = dict[str, Any]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False
    """End the stream with a chunk that has `usage` and no choices."""
    continuous_usage_stats: bool = False
    """Put the usage so far in every chunk."""


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    """With `json_schema`, as OpenAI's clients send it."""
    value: Schema | str | None = None
    """The schema or the pattern, as TGI's clients send it."""
    schema_: Schema | str | None = Field(None, alias="schema")
    """The schema, as LoRAX's clients send it."""


class GenerationBody(Body):
    """What chat and completions share."""

    model: str | None = None
    """An adapter's name. Anything else is served by the base model."""
    max_completion_tokens: Integer | None = None
    """Wins over `max_tokens`. With neither, the answer may fill the context."""
    max_tokens: Integer | None = None
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    stop: Strings = Field(default_factory=list)
    ignore_eos: bool = Field(False, validation_alias=AliasChoices("ignore_eos", "ignore_eos_token"))
    n: Integer = 1
    best_of: Integer | None = None
    """Generate this many candidates and return the `n` with the best mean logprob."""

    temperature: Annotated[Number, Field(ge=0)] = 1.0
    """0 is greedy."""
    top_p: Annotated[Number, Field(ge=0, le=1)] = 1.0
    """0 is greedy, and 1 is off."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """0 and -1 are off."""
    seed: Integer | None = None
    frequency_penalty: Number = 0.0
    presence_penalty: Number = 0.0
    repetition_penalty: Number = 1.0
    logit_bias: LogitBias | list[Any] | None = None
    """Token ids and what to add to their logits, from -100 to 100. A list, as TGI takes, is ignored."""
    response_format: ResponseFormat | None = None

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    user: Any = None
    """Bookkeeping, without effect, as are the fields after it."""
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None


class CompletionRequest(GenerationBody):
    prompt: (
        str | Annotated[list[str], Field(fail_fast=True)] | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    """One prompt or several, as text or as token ids. Ids are used as given."""
    echo: bool = False
    """Put the prompt before the text, and in `logprobs`."""
    logprobs: Annotated[Integer, Field(ge=0)] | None = None
    """Report each token's logprob, with this many alternatives."""
    suffix: str | None = None
    """Not supported."""


class ImageUrl(Body):
    url: str
    detail: str | None = None


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Body):
    name: str = Field(max_length=LONGEST_NAME)
    arguments: str | Schema = Field("{}", validation_alias=AliasChoices("arguments", "parameters"))
    description: Any = None


class PastToolCall(Body):
    id: str | int = ""
    type: str = "function"
    function: CalledFunction
    index: Any = None


class ChatMessage(Body):
    role: str
    """`system`, `developer`, `user`, `assistant`, `tool`, or another role that the model's template knows."""
    content: Annotated[list[Part], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[PastToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | int | None = None
    refusal: Any = None
    annotations: Any = None


class Function(Body):
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=LONGEST_NAME)
    description: str | None = None
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = None
    """Arguments fit the schema with or without this."""


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(GenerationBody):
    messages: list[ChatMessage] = Field(fail_fast=True)
    """A final `assistant` message is continued."""
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0)] = 0
    tools: list[Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: Tool | str = "auto"
    """`auto`, `required`, `none`, or a function, which may also be given by its bare name."""
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None
    """Appended to the last message when tools may be called."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
