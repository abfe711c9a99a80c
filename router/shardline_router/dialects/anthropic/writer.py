"""Spells an answer's blocks as a message's content, and as the events of its stream."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson
from pydantic_core import from_json, to_json

from shardline_router.core.request import Answer, Finish, FinishReason, Prompt, Token
from shardline_router.dialects.blocks import Block, Blocks, Closed, Grew, Opened

Json = dict[str, Any]

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"
"""Nothing is signed or checked, but clients drop a thinking block without a signature from the history."""


class MessageWriter:
    def __init__(self, model: str, prompt: Prompt) -> None:
        self._key = uuid.uuid4().hex[:24]
        self._model = model
        self._prompt = prompt
        self._blocks = Blocks()

    def whole(self, answer: Answer) -> Json:
        self._blocks.add(answer.tokens, answer.finish)
        content = [self._content(block) for block in self._blocks.all]
        return self._empty() | self._ending(answer.finish) | {"content": content, "usage": self._usage(answer.finish)}

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty()}]

    def add(self, tokens: Iterable[Token], finish: Finish | None) -> list[Json]:
        events: list[Json] = []
        for change in self._blocks.add(tokens, finish):
            match change:
                case Opened(block):
                    empty = self._content(Block(block.index, block.kind, block.name), signature="")
                    events.append({"type": "content_block_start", "index": block.index, "content_block": empty})
                case Grew(block):
                    kind, field = _DELTAS[block.kind]
                    events.append(_delta(block, {"type": kind, field: change.text}))
                case Closed(block):
                    if block.kind == "reasoning":
                        events.append(_delta(block, {"type": "signature_delta", "signature": SIGNATURE}))
                    events.append({"type": "content_block_stop", "index": block.index})
        if finish is not None:
            events.append({"type": "message_delta", "delta": self._ending(finish), "usage": self._usage(finish)})
            events.append({"type": "message_stop"})
        return events

    def _empty(self) -> Json:
        return {
            "id": f"msg_{self._key}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(None),
        }

    def _content(self, block: Block, signature: str = SIGNATURE) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call_id = f"toolu_{self._key}_{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": _input(block)}

    def _ending(self, finish: Finish) -> Json:
        reason = "end_turn"
        if finish.reason is FinishReason.LENGTH:
            reason = "model_context_window_exceeded" if self._prompt.clamped else "max_tokens"
        elif finish.reason is FinishReason.STOP_SEQUENCE:
            reason = "stop_sequence"
        elif any(block.kind == "call" and block.whole for block in self._blocks.all):
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": finish.stop}

    def _usage(self, finish: Finish | None) -> Json:
        """Anthropic's `input_tokens` leaves out those from the cache, which are known only at the end."""
        cached = finish.cached_tokens if finish else 0
        return {
            "input_tokens": len(self._prompt.token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": finish.generated_tokens if finish else 0,
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(call: Block) -> orjson.Fragment:
    """Of a call that was cut off, the arguments that are complete."""
    if call.whole:
        return orjson.Fragment(call.text)
    with suppress(ValueError):
        return orjson.Fragment(to_json(from_json(call.text, allow_partial=True), inf_nan_mode="null"))
    return orjson.Fragment("{}")
