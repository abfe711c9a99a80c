"""The bodies of the embedding and reranking routes, and the types of their replies."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator, Field, StrictInt

from shardline_router.admission.framing import Side
from shardline_router.admission.inputs import InputOptions
from shardline_router.core.errors import InvalidRequest
from shardline_router.http.body import Body, Integer, Strings, Tenancy, refuse_unsupported
from shardline_router.http.call import Call
from shardline_router.http.encoding import Encoded, JsonObject


def _batched(value: object) -> object:
    """One text, or one list of token ids, stands for a list of one."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    if isinstance(value, str) or is_ids:
        return [value]
    return value


TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[
    list[str | TokenIds],
    Field(fail_fast=True, examples=[["What is deep learning?"]]),
    BeforeValidator(_batched, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]
Query = Annotated[str, Field(examples=["What is deep learning?"])]
Count = Annotated[Integer, Field(ge=0)]
EXAMPLE_TEXTS = [["Deep learning trains networks of many layers.", "Cheese is made of milk."]]


class Reading(Body):
    """Truncation and prompt options."""

    truncate: bool = True
    """Cut an input that is too long, which is otherwise refused."""
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"
    """The side from which such an input is truncated."""
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    """Cut each input to so many tokens, whatever `truncate` says. -1 is the model's limit."""
    truncation_side: Side | None = None
    """vLLM's name for `truncation_direction`."""
    prompt_name: str | None = None
    """Use this one of the checkpoint's prompts."""

    def to_options(self) -> InputOptions:
        limit = self.truncate_prompt_tokens
        if limit == 0:
            raise InvalidRequest("`truncate_prompt_tokens` must be -1 or at least 1", "truncate_prompt_tokens")
        side: Side | None = self.truncation_side
        if side is None:
            side = "left" if self.truncation_direction.lower() == "left" else "right"
        if limit is None and not self.truncate:
            side = None
        if limit == -1:
            limit = None
        return InputOptions(truncate=side, max_tokens=limit, prompt_name=self.prompt_name)


class TextReading(Reading):
    add_special_tokens: bool = True
    """If false, texts get none of the tokenizer's special tokens, and token ids need none."""

    def to_options(self) -> InputOptions:
        return replace(super().to_options(), add_special_tokens=self.add_special_tokens)


class ModelFields(Tenancy):
    model: str | None = None
    """The name of an adapter, or of the base model."""

    async def request_fields(self, call: Call) -> dict[str, Any]:
        adapter_id = await call.adapter_of(self.model)
        return {"adapter_id": adapter_id, "cache_salt": self.cache_salt, "priority": self.priority}


class EmbeddingFields(ModelFields, TextReading):
    dimensions: Integer | None = None
    """Keep so many leading values, for a model that was trained for that."""
    normalize: bool = True
    """Scale each vector to a length of 1."""
    use_activation: bool = True
    """vLLM's name for `normalize`."""

    @property
    def normalizes(self) -> bool:
        return self.normalize and self.use_activation


class EmbeddingsRequest(EmbeddingFields):
    input: Texts
    truncate: bool = False
    """Cut an input that is too long, which is otherwise refused."""
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    """Of the values in base64, as is `endianness`."""
    endianness: Literal["native", "little", "big"] = "little"
    user: str | None = None


class EmbedRequest(EmbeddingFields):
    inputs: Texts


class Sentences(Body):
    source_sentence: Query
    sentences: list[str] = Field(fail_fast=True, min_length=1, examples=EXAMPLE_TEXTS)


class SimilarityRequest(ModelFields):
    inputs: Sentences = Field(examples=[{"source_sentence": "What is deep learning?", "sentences": EXAMPLE_TEXTS[0]}])
    parameters: Reading = Field(default_factory=Reading)


class RerankFields(ModelFields, Reading):
    query: Query
    raw_scores: bool = False
    """Logits, in place of their sigmoids."""
    use_activation: bool = True
    """vLLM's opposite of `raw_scores`."""
    max_tokens_per_query: Count = 0
    """Keep so many leading tokens of the query. 0 is all."""
    max_tokens_per_doc: Count = 0
    """The same for each document."""
    instruction: str | None = None
    """In place of the checkpoint's prompt."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Not supported."""

    @property
    def is_raw(self) -> bool:
        return self.raw_scores or not self.use_activation

    def to_options(self) -> InputOptions:
        refuse_unsupported(self, {"chat_template_kwargs": {}})
        return replace(
            super().to_options(),
            max_query_tokens=self.max_tokens_per_query or None,
            max_document_tokens=self.max_tokens_per_doc or None,
            instruction=self.instruction,
        )


class Document(Body):
    text: str


class RerankRequest(RerankFields):
    documents: list[str | Document] = Field(fail_fast=True, examples=EXAMPLE_TEXTS)
    top_n: Count = 0
    """0 is all."""
    return_documents: bool = True
    rank_fields: Strings | None = None
    """Only `text`."""
    max_chunks_per_doc: Integer | None = None
    """Only 1: a long document is cut, and not scored in chunks."""

    def to_options(self) -> InputOptions:
        refuse_unsupported(self, {"rank_fields": ["text"], "max_chunks_per_doc": 1})
        return super().to_options()


class RerankRequestV2(RerankRequest):
    return_documents: bool = False


class RankRequest(RerankFields):
    texts: list[str] = Field(fail_fast=True, examples=EXAMPLE_TEXTS)
    return_text: bool = False


class EmbeddingUsage(JsonObject):
    prompt_tokens: int
    total_tokens: int


class EmbeddingEntry(JsonObject):
    object: Literal["embedding"]
    index: int
    embedding: Encoded[list[float]] | str


class EmbeddingList(JsonObject):
    object: Literal["list"]
    model: str
    data: list[Encoded[EmbeddingEntry]]
    usage: EmbeddingUsage


class DocumentText(JsonObject):
    text: str


class RankedDocument(JsonObject):
    index: int
    relevance_score: float
    document: NotRequired[DocumentText]


class TokenCounts(JsonObject):
    input_tokens: int


class RankingMeta(JsonObject):
    tokens: TokenCounts


class Ranking(JsonObject):
    id: str
    model: str
    results: list[RankedDocument]
    usage: EmbeddingUsage
    meta: RankingMeta
    """Cohere's place for the usage."""


class Rank(JsonObject):
    index: int
    score: float
    text: NotRequired[str]
