"""Writes one choice of a chat completion: as a whole message, or as deltas."""

from shardline_router.core.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text, ToolCall
from shardline_router.core.reply import Reply
from shardline_router.core.request import Answer, Finish, Update
from shardline_router.dialects.openai.chat_bodies import ChatRequest
from shardline_router.dialects.openai.envelope import finish_reason
from shardline_router.dialects.openai.logprobs import chat_logprobs
from shardline_router.dialects.openai.replies import (
    AssistantMessage,
    ChatChoice,
    ChatChunkChoice,
    ChatFinishReason,
    Delta,
    FunctionDelta,
    MessageToolCall,
    ToolCallDelta,
)
from shardline_router.http.origin import Origin
from shardline_router.text.tokenizer import Tokenizer


class ChatChoiceWriter:
    def __init__(self, index: int, body: ChatRequest, tokenizer: Tokenizer, origin: Origin) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._origin = origin
        self._with_logprobs = body.wants_logprobs
        self._by_id = body.return_tokens_as_token_ids
        self._with_reasoning = body.include_reasoning
        self._call_is_forced = body.forced_function is not None
        self._uses_functions = body.uses_functions
        self._started = False
        self._call_index = -1
        self._ends_with_whole_call = False

    def whole(self, answer: Answer) -> ChatChoice:
        reply = Reply.of(answer)
        message: AssistantMessage = {"role": "assistant", "content": reply.text}
        if self._with_reasoning and reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls := reply.calls:
            message["content"] = reply.text or None
            tool_calls = [_tool_call(self._call_id(index), call) for index, call in enumerate(calls)]
            if self._uses_functions:
                message["function_call"] = tool_calls[0]["function"]
            else:
                message["tool_calls"] = tool_calls
            self._ends_with_whole_call = calls[-1].whole
        return {
            "index": self._index,
            "message": message,
            "logprobs": chat_logprobs(answer.tokens, self._tokenizer, self._by_id) if self._with_logprobs else None,
            "finish_reason": self._finish_reason(answer.finish),
        }

    def deltas(self, update: Update) -> list[ChatChunkChoice]:
        """A delta for each event. Clients concatenate strings, so the role, and a call's id and name, are sent once."""
        choices = []
        for token in update.tokens:
            for event in token.events:
                if delta := self._delta(event):
                    choices.append(self._choice(delta))
        if self._with_logprobs:
            if not choices:
                choices.append(self._choice({"content": ""}))
            choices[0]["logprobs"] = chat_logprobs(update.tokens, self._tokenizer, self._by_id)
        if not self._started:
            self._started = True
            choices.insert(0, self._choice({"role": "assistant", "content": ""}))
        if update.finish is not None:
            choices.append(self._choice({}, self._finish_reason(update.finish)))
        return choices

    def _delta(self, event: Event) -> Delta | None:
        match event:
            case Text(text):
                return {"content": text}
            case Reasoning(text) if self._with_reasoning:
                return {"reasoning_content": text}
            case CallStart(name):
                self._call_index += 1
                self._ends_with_whole_call = False
                function: FunctionDelta = {"name": name, "arguments": ""}
                call_id = self._call_id(self._call_index)
                return self._call_delta(
                    {"index": self._call_index, "id": call_id, "type": "function", "function": function}
                )
            case Arguments(text):
                return self._call_delta({"index": self._call_index, "function": {"arguments": text}})
            case CallEnd():
                self._ends_with_whole_call = True
        return None

    def _call_id(self, call_index: int) -> str:
        return "call_" + self._origin.unique(f"call {call_index} of choice {self._index}")[:24]

    def _call_delta(self, call: ToolCallDelta) -> Delta:
        if self._uses_functions:
            return {"function_call": call["function"]}
        return {"tool_calls": [call]}

    def _choice(self, delta: Delta, reason: ChatFinishReason | None = None) -> ChatChunkChoice:
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": reason}

    def _finish_reason(self, finish: Finish) -> ChatFinishReason:
        reason = finish_reason(finish)
        # OpenAI says `stop` after a call to a function that `tool_choice` named.
        chose_calls = self._ends_with_whole_call and not self._call_is_forced
        if reason == "stop" and chose_calls:
            return "function_call" if self._uses_functions else "tool_calls"
        return reason


def _tool_call(call_id: str, call: ToolCall) -> MessageToolCall:
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
