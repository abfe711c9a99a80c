"""A model to call from Python."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import index
from typing import Any, Literal, Self, Unpack

from pydantic import TypeAdapter

from shardline.controls import TrainingControls
from shardline.parameters import Parameters, base_request
from shardline.results import Completion, Embedding
from shardline.runtime import Runtime
from shardline_common.settings import DEFAULT_MODEL
from shardline_common.tenants import Tenant
from shardline_launcher.config.keywords import FlagValue, read_keywords
from shardline_router.admission.inputs import InputOptions
from shardline_router.chat.conversation import Conversation
from shardline_router.core.caller import Caller
from shardline_router.core.errors import InvalidRequest, RequestError
from shardline_router.core.request import Request
from shardline_router.dialects.openai.chat_bodies import ChatRequest
from shardline_router.http.body import check
from shardline_router.service.service import Service

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_CHAT_BODY: TypeAdapter[Any] = TypeAdapter(ChatRequest)


class LLM(TrainingControls):
    """The engine of `shardline serve`, with its shards as child processes and no port.

    The methods take any number of inputs, wait where the server would answer 429, and return a list in the order of
    the inputs. Several threads may call them at once, and their requests are batched together. An input that cannot be
    served raises a `RequestError`; with `keep_errors` its result has an `error` instead, and the others go on.
    """

    def __init__(self, model_id: str | os.PathLike[str] = DEFAULT_MODEL, **flags: FlagValue) -> None:
        """Download the model if need be, and load it. `flags` are those of `serve`, as in `max_total_tokens=2048`.

        Raises TypeError or ValueError for a flag that cannot be read, and LaunchError if the model cannot be served.
        """
        self._options = read_keywords({"model_id": model_id, "log_level": "warn", **flags})
        super().__init__(Runtime(self._options))
        self._finalizer = weakref.finalize(self, self._runtime.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the shards, which gives their memory back. It also happens when the object or the program ends."""
        self._finalizer()

    def generate(
        self, prompts: str | Iterable[Prompt], *, keep_errors: bool = False, **parameters: Unpack[Parameters]
    ) -> list[Completion]:
        """Continue each prompt: a text, or a list of token ids."""
        base = base_request(parameters, self._options)

        async def job(service: Service, prompt: Prompt) -> Completion:
            return await _complete(service, replace(base, prompt=_checked(prompt)), is_chat=False)

        inputs: list[Prompt] = [prompts] if isinstance(prompts, str) else list(prompts)
        on_error = _failed_completion if keep_errors else None
        return self._runtime.map(job, inputs, on_error)

    def chat(
        self,
        conversations: Messages | Iterable[Messages],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        keep_errors: bool = False,
        **parameters: Unpack[Parameters],
    ) -> list[Completion]:
        """Answer a conversation, or each of several. Messages and tools are written as for OpenAI's API."""
        base = base_request(parameters, self._options)
        shared = {
            "tools": list(tools),
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "chat_template_kwargs": chat_template_kwargs,
        }

        def read(messages: Messages) -> Conversation:
            body: ChatRequest = check({"messages": messages, **shared}, _CHAT_BODY)
            return body.to_conversation()

        async def job(service: Service, messages: Messages) -> Completion:
            conversation = await service.offload(read, messages)
            request = await service.chat_request(conversation, base, service.offload, Tenant())
            return await _complete(service, request, is_chat=True)

        inputs: list[Any] = list(conversations)
        if inputs and isinstance(inputs[0], Mapping):  # These are the messages of one conversation.
            inputs = [inputs]
        on_error = _failed_completion if keep_errors else None
        return self._runtime.map(job, inputs, on_error)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: Literal["right", "left"] | None = None,
        keep_errors: bool = False,
    ) -> list[Embedding]:
        """Embed each text. One that is too long is an error, unless `truncate` names the side to cut."""
        if truncate not in ("right", "left", None):
            raise InvalidRequest(f"`truncate` must be 'right', 'left' or None. Given: {truncate!r}", "truncate")
        options = InputOptions(truncate=truncate, prompt_name=prompt_name)

        async def job(service: Service, text: str) -> Embedding:
            vectors = await service.embedder.embed(
                service.generate, [_checked(text)], options, dimensions=dimensions, normalize=normalize
            )
            return Embedding(text=text, vector=vectors.values[0].copy(), prompt_tokens=vectors.tokens)

        inputs = [texts] if isinstance(texts, str) else list(texts)
        on_error = _failed_embedding if keep_errors else None
        return self._runtime.map(job, inputs, on_error)


async def _complete(service: Service, request: Request, is_chat: bool) -> Completion:
    (result,) = await service.generate([request], Caller(route="LLM.chat" if is_chat else "LLM.generate"))
    return Completion.of(result, is_chat)


def _checked(prompt: Prompt) -> Prompt:
    """Convert numpy's strings and integers, and refuse the None or NaN that a data frame has for a missing value."""
    if isinstance(prompt, str):
        return str(prompt)
    try:
        if not isinstance(prompt, bytes):
            return [index(token_id) for token_id in prompt]
    except TypeError:
        pass
    raise InvalidRequest(f"an input must be a text or a list of token ids. Given: {repr(prompt)[:60]}", "prompt")


def _failed_completion(_: object, error: RequestError) -> Completion:
    return Completion(error=str(error))


def _failed_embedding(text: str, error: RequestError) -> Embedding:
    return Embedding(text=text, error=str(error))
