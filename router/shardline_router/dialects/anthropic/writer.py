"""Writes a reply's segments as a message's content blocks, whole or as the events of a stream."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json

from shardline_router.core.reply import Reply, Segment, SegmentDelta, SegmentEnd, SegmentStart
from shardline_router.core.request import Answer, Finish, FinishReason, Prompt, Token
from shardline_router.dialects.anthropic.replies import (
    ContentBlock,
    MessageEvent,
    MessageReply,
    MessageUsage,
    StopReason,
)
from shardline_router.http.encoding import Encoded, raw_json
from shardline_router.http.origin import Origin

# By the kind of segment: the type of its deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"
"""Nothing is signed or checked, but clients drop a thinking block without a signature from the history."""


class MessageWriter:
    def __init__(self, model: str, prompt: Prompt, origin: Origin) -> None:
        self._key = origin.unique("reply")[:24]
        self._model = model
        self._prompt = prompt
        self._reply = Reply()

    def whole(self, answer: Answer) -> MessageReply:
        self._reply.add(answer.tokens, answer.finish)
        return {
            **self._empty_message(),
            "content": [self._block(segment, SIGNATURE) for segment in self._reply.segments],
            "stop_reason": self._stop_reason(answer.finish),
            "stop_sequence": answer.finish.stop,
            "usage": self._usage(answer.finish),
        }

    def begin(self) -> list[MessageEvent]:
        return [{"type": "message_start", "message": self._empty_message()}]

    def add(self, tokens: Iterable[Token], finish: Finish | None) -> list[MessageEvent]:
        events: list[MessageEvent] = []
        for change in self._reply.add(tokens, finish):
            segment = change.segment
            match change:
                case SegmentDelta():
                    kind, field = _DELTAS[segment.kind]
                    events.append(_delta(segment, {"type": kind, field: change.text}))
                case SegmentStart():
                    empty = self._block(change.empty, signature="")
                    events.append({"type": "content_block_start", "index": segment.index, "content_block": empty})
                case SegmentEnd():
                    if segment.kind == "reasoning":
                        events.append(_delta(segment, {"type": "signature_delta", "signature": SIGNATURE}))
                    events.append({"type": "content_block_stop", "index": segment.index})
        if finish is not None:
            ending = {"stop_reason": self._stop_reason(finish), "stop_sequence": finish.stop}
            events.append({"type": "message_delta", "delta": ending, "usage": self._usage(finish)})
            events.append({"type": "message_stop"})
        return events

    def _empty_message(self) -> MessageReply:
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

    def _block(self, segment: Segment, signature: str) -> ContentBlock:
        if segment.kind == "reasoning":
            return {"type": "thinking", "thinking": segment.text, "signature": signature}
        if segment.kind == "text":
            return {"type": "text", "text": segment.text}
        call_id = f"toolu_{self._key}_{segment.index}"
        return {"type": "tool_use", "id": call_id, "name": segment.name, "input": _input(segment)}

    def _stop_reason(self, finish: Finish) -> StopReason:
        if finish.reason is FinishReason.LENGTH:
            return "model_context_window_exceeded" if self._prompt.clamped else "max_tokens"
        if finish.reason is FinishReason.STOP_SEQUENCE:
            return "stop_sequence"
        if any(call.whole for call in self._reply.calls):
            return "tool_use"
        return "end_turn"

    def _usage(self, finish: Finish | None) -> MessageUsage:
        """Anthropic's `input_tokens` leaves out the cached ones, whose number is known only at the end."""
        cached = generated = 0
        if finish is not None:
            cached, generated = finish.cached_tokens, finish.generated_tokens
        return {
            "input_tokens": len(self._prompt.token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }


def _delta(segment: Segment, delta: dict[str, str | None]) -> MessageEvent:
    return {"type": "content_block_delta", "index": segment.index, "delta": delta}


def _input(call: Segment) -> Encoded[dict[str, Any]]:
    """A call that was cut off keeps the arguments that are complete."""
    if call.whole:
        return raw_json(call.text)
    try:
        return raw_json(to_json(from_json(call.text, allow_partial=True), inf_nan_mode="null"))
    except ValueError:
        return raw_json("{}")
