"""Writes an answer as Ollama's JSON objects: one for a whole reply, or one for each line of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import cast

from shardline_router.core.reply import Reply, SegmentDelta, SegmentEnd
from shardline_router.core.request import Finish, FinishReason, Prompt, Token
from shardline_router.dialects.ollama.replies import (
    OllamaChatReply,
    OllamaGenerateReply,
    OllamaReplyMessage,
    OllamaToolCall,
    Progress,
)
from shardline_router.dialects.openai.logprobs import chat_logprobs
from shardline_router.http.call import Call
from shardline_router.http.encoding import raw_json


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


@dataclass(slots=True)
class Line:
    """What some tokens add to an answer, before it takes the shape of one of the two routes."""

    progress: Progress
    text: str = ""
    thinking: str = ""
    calls: list[OllamaToolCall] = field(default_factory=list)
    context: list[int] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.thinking or self.calls or "logprobs" in self.progress)

    def as_chat(self) -> OllamaChatReply:
        message: OllamaReplyMessage = {"role": "assistant", "content": self.text}
        if self.thinking:
            message["thinking"] = self.thinking
        if self.calls:
            message["tool_calls"] = self.calls
        return {**self.progress, "message": message}

    def as_generate(self) -> OllamaGenerateReply:
        reply = cast("OllamaGenerateReply", {**self.progress, "response": self.text})
        if self.thinking:
            reply["thinking"] = self.thinking
        if self.context:
            reply["context"] = self.context
        return reply


def new_line(call: Call, model: str) -> Line:
    return Line({"model": model, "created_at": timestamp(call.origin.now()), "done": False})


class LineWriter:
    def __init__(self, call: Call, model: str, *, is_parsed: bool, with_logprobs: bool, with_context: bool) -> None:
        """An answer `is_parsed` into reasoning, text and calls if its prompt came from the chat template."""
        self._call, self._model = call, model
        self._reply = Reply() if is_parsed else None
        self._with_logprobs, self._with_context = with_logprobs, with_context
        self._token_ids: list[int] = []
        self._calls = 0

    def add(self, tokens: Sequence[Token]) -> Line:
        line = new_line(self._call, self._model)
        self._token_ids += (token.id for token in tokens)
        if self._with_logprobs and tokens:
            line.progress["logprobs"] = chat_logprobs(tokens, self._call.service.tokenizer)["content"]
        if self._reply is None:
            line.text = "".join(token.content for token in tokens)
            return line
        for change in self._reply.add(tokens, finish=None):
            segment = change.segment
            if isinstance(change, SegmentDelta) and segment.kind == "text":
                line.text += change.text
            elif isinstance(change, SegmentDelta) and segment.kind == "reasoning":
                line.thinking += change.text
            elif isinstance(change, SegmentEnd) and segment.kind == "call":  # One that is cut off never ends.
                line.calls.append(self._tool_call(segment.name, segment.text))
        return line

    def finish(self, line: Line, prompt: Prompt, finish: Finish) -> Line:
        """Make `line` the answer's last."""
        timings = finish.timings
        line.progress |= {
            "done": True,
            "done_reason": "length" if finish.reason is FinishReason.LENGTH else "stop",
            "total_duration": nanoseconds(timings.total),
            "load_duration": nanoseconds(timings.validation),
            "prompt_eval_count": len(prompt.token_ids),
            "prompt_eval_duration": nanoseconds(timings.first_token - timings.validation - timings.queue),
            "eval_count": finish.generated_tokens,
            "eval_duration": nanoseconds(timings.total - timings.first_token),
        }
        if self._with_context:
            line.context = [*prompt.token_ids, *self._token_ids]
        return line

    def _tool_call(self, name: str, arguments: str) -> OllamaToolCall:
        index = self._calls
        self._calls += 1
        call_id = "call_" + self._call.origin.unique(f"call {index}")[:24]
        return {"id": call_id, "function": {"index": index, "name": name, "arguments": raw_json(arguments)}}
