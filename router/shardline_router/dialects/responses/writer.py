"""Writes a reply's segments as a response's output items, whole or as the events of a stream."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Literal, NamedTuple, cast

from shardline_router.chat.template import Message
from shardline_router.core.reply import Reply, Segment, SegmentDelta, SegmentEnd, SegmentStart
from shardline_router.core.request import Finish, FinishReason, Token
from shardline_router.dialects.openai.logprobs import chat_logprobs
from shardline_router.dialects.openai.replies import OpenAIError, TokenLogprob
from shardline_router.dialects.responses.bodies import ResponseRequest
from shardline_router.dialects.responses.calls import CallWriter, call_writer
from shardline_router.dialects.responses.items import dump_tools
from shardline_router.dialects.responses.replies import (
    AnyOutput,
    EchoedOptions,
    EventFields,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputText,
    Response,
    ResponseEvent,
)
from shardline_router.dialects.responses.store import item_id
from shardline_router.http.encoding import Encoded
from shardline_router.http.errors import ApiError
from shardline_router.http.origin import Origin
from shardline_router.text.tokenizer import Tokenizer


class _PartNames(NamedTuple):
    """A segment of text or reasoning is an item with one part. These are the names that differ between their kinds."""

    id_prefix: str
    part_type: Literal["output_text", "reasoning_text", "summary_text"]
    part_events: str
    text_events: str
    position: EventFields


_TEXT = _PartNames("msg", "output_text", "content_part", "output_text", {"content_index": 0})
_REASONING = _PartNames("rs", "reasoning_text", "content_part", "reasoning_text", {"content_index": 0})
_SUMMARY = _PartNames("rs", "summary_text", "reasoning_summary_part", "reasoning_summary_text", {"summary_index": 0})


class ResponseWriter:
    def __init__(
        self,
        body: ResponseRequest,
        model: str,
        stored: bool,
        tokenizer: Tokenizer,
        history: Sequence[Message],
        origin: Origin,
    ) -> None:
        self.id = f"resp_{origin.unique('reply')}"
        self._origin = origin
        self._tokenizer = tokenizer
        self._with_logprobs = body.wants_logprobs
        self._names = {"text": _TEXT, "reasoning": _REASONING if body.reasoning.summary is None else _SUMMARY}
        self._functions = body.functions(history)
        self._reply = Reply()
        # Both are by the index of a segment.
        self._calls: dict[int, CallWriter] = {}
        self._logprobs: dict[int, list[Encoded[TokenLogprob]]] = defaultdict(list)
        self._sequence_numbers = count()

        echoed = cast(EchoedOptions, body.model_dump(include=set(EchoedOptions.__annotations__)))
        # Where these are not sent, the checkpoint's defaults apply and not the body's.
        sampling = body.model_dump(include={"temperature", "top_p"}, exclude_unset=True)
        self._response: Response = {
            "id": self.id,
            "object": "response",
            "created_at": origin.created,
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": stored,
            "truncation": "disabled",
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "tools": dump_tools(body.tools),
            **echoed,
            "temperature": sampling.get("temperature"),
            "top_p": sampling.get("top_p"),
            "output": [],
        }

    def response(self, *, logprobs: bool = True) -> Response:
        output = [self._item(segment, logprobs=logprobs) for segment in self._reply.segments]
        return {**self._response, "output": output}

    def begin(self) -> list[ResponseEvent]:
        return [self._event(kind, {"response": self.response()}) for kind in ("created", "in_progress")]

    def add(self, tokens: Iterable[Token], finish: Finish | None, input_tokens: int) -> list[ResponseEvent]:
        events: list[ResponseEvent] = []
        for change in self._reply.add(tokens, finish):
            match change:
                case SegmentDelta():
                    events += self._delta_events(change)
                case SegmentStart():
                    events += self._start_events(change.empty)
                case SegmentEnd():
                    events += self._end_events(change.segment)
        if finish is not None:
            self._finish(finish, input_tokens)
            events.append(self._event(self._response["status"], {"response": self.response()}))
        return events

    def fail(self, error: ApiError) -> list[ResponseEvent]:
        code, message = "server_error", error.message
        self._response["status"] = "failed"
        self._response["error"] = {"code": code, "message": message}
        # The `openai` package's type has these fields at the top, but the package raises only if they are nested.
        nested: OpenAIError = {"type": code, "param": None, "code": code, "message": message}
        notice = self._event("error", {"code": code, "message": message, "param": None, "error": nested})
        notice["type"] = "error"  # The only type without a prefix.
        return [notice, self._event("failed", {"response": self.response()})]

    def _finish(self, finish: Finish, input_tokens: int) -> None:
        response = self._response
        if finish.reason is FinishReason.LENGTH:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["status"] = "completed"
            response["completed_at"] = int(self._origin.now())
        response["usage"] = {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finish.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": input_tokens + finish.generated_tokens,
        }

    def _start_events(self, empty: Segment) -> Iterator[ResponseEvent]:
        if empty.kind == "call":
            self._calls[empty.index] = call_writer(self._functions[empty.name])
        item = self._item_with(empty, parts=[])
        item["status"] = "in_progress"
        yield self._event("output_item.added", {"output_index": empty.index, "item": item})
        if empty.kind != "call":
            part = self._part(empty, logprobs=False)
            yield self._event_in(empty, f"{self._names[empty.kind].part_events}.added", {"part": part})

    def _delta_events(self, change: SegmentDelta) -> Iterator[ResponseEvent]:
        segment = change.segment
        if segment.kind == "call":
            call = self._calls[segment.index]
            added = call.delta(change.text)
            if call.event_prefix and added:
                yield self._event_in(segment, f"{call.event_prefix}.delta", {"delta": added})
            return
        event = self._event_in(segment, f"{self._names[segment.kind].text_events}.delta", {"delta": change.text})
        if segment.kind == "text":
            event["logprobs"] = []
            if self._with_logprobs:
                event["logprobs"] = chat_logprobs(change.tokens, self._tokenizer)["content"]
                self._logprobs[segment.index] += event["logprobs"]
        yield event

    def _end_events(self, segment: Segment) -> Iterator[ResponseEvent]:
        if segment.kind == "call":
            call = self._calls[segment.index]
            if call.event_prefix:
                yield self._event_in(segment, f"{call.event_prefix}.done", call.done(segment))
        else:
            names, part = self._names[segment.kind], self._part(segment, logprobs=True)
            done = self._event_in(segment, f"{names.text_events}.done", {"text": part["text"]})
            if "logprobs" in part:
                done["logprobs"] = part["logprobs"]
            yield done
            yield self._event_in(segment, f"{names.part_events}.done", {"part": part})
        item = self._item(segment, logprobs=True)
        yield self._event("output_item.done", {"output_index": segment.index, "item": item})

    def _item(self, segment: Segment, *, logprobs: bool) -> AnyOutput:
        if segment.kind == "call":
            return self._item_with(segment, parts=[])
        return self._item_with(segment, parts=[self._part(segment, logprobs=logprobs)])

    def _item_with(self, segment: Segment, parts: list[OutputText]) -> AnyOutput:
        head: OutputItem = {"id": self._item_id(segment), "status": "completed" if segment.whole else "incomplete"}
        if segment.kind == "call":
            call_id = item_id("call", self.id, segment.index)
            return self._calls[segment.index].item({**head, "call_id": call_id}, segment)
        if segment.kind == "text":
            return OutputMessage({**head, "type": "message", "role": "assistant", "content": parts})
        item: OutputReasoning = {"id": head["id"], "status": head["status"], "type": "reasoning", "summary": []}
        if self._names["reasoning"] is _SUMMARY:
            item["summary"] = parts
        else:
            item["content"] = parts
        return item

    def _part(self, segment: Segment, *, logprobs: bool) -> OutputText:
        part: OutputText = {"type": self._names[segment.kind].part_type, "text": segment.text}
        if segment.kind == "text":
            part["annotations"] = []
            part["logprobs"] = self._logprobs[segment.index] if logprobs else []
        return part

    def _item_id(self, segment: Segment) -> str:
        if segment.kind == "call":
            return item_id(self._calls[segment.index].id_prefix, self.id, segment.index)
        return item_id(self._names[segment.kind].id_prefix, self.id, segment.index)

    def _event_in(self, segment: Segment, kind: str, fields: EventFields) -> ResponseEvent:
        """An event about a segment's item, and about its one part if it has one."""
        fields = {"item_id": self._item_id(segment), "output_index": segment.index, **fields}
        if segment.kind != "call":
            fields.update(self._names[segment.kind].position)
        return self._event(kind, fields)

    def _event(self, kind: str, fields: EventFields) -> ResponseEvent:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
