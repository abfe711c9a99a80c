"""Writes generated tokens as the assistant's message, whole or as deltas."""

import uuid
from collections.abc import Sequence
from typing import Any

from shardline_router.chat.model import Turn
from shardline_router.chat.parser import Kind, Piece, ReplyParser
from shardline_router.core.request import Answer, Finish, Token, Update
from shardline_router.dialects.openai.envelope import Choice, finish_reason
from shardline_router.dialects.openai.logprobs import chat_logprobs
from shardline_router.text.tokenizer import Tokenizer


class MessageWriter:
    """Writes one choice."""

    def __init__(self, index: int, turn: Turn, tokenizer: Tokenizer, with_logprobs: bool, call_is_forced: bool) -> None:
        self._index = index
        self._parser = ReplyParser(turn.shape)
        self._marker_ids = turn.marker_ids
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs
        self._call_is_forced = call_is_forced
        self._started = False
        self._calls = 0

    def whole(self, answer: Answer) -> Choice:
        texts = {Kind.CONTENT: "", Kind.REASONING: ""}
        calls: list[dict[str, Any]] = []
        for kind, text in self._read(answer.tokens, is_last=True):
            if kind is Kind.CALL:
                calls.append(_new_call(text))
            elif kind is Kind.ARGUMENTS:
                calls[-1]["function"]["arguments"] += text
            else:
                texts[kind] += text
        message: dict[str, Any] = {"role": "assistant", "content": texts[Kind.CONTENT] or (None if calls else "")}
        if texts[Kind.REASONING]:
            message["reasoning_content"] = texts[Kind.REASONING]
        if calls:
            message["tool_calls"] = calls
        return {
            "index": self._index,
            "message": message,
            "logprobs": chat_logprobs(answer.tokens, self._tokenizer) if self._with_logprobs else None,
            "finish_reason": self._finish_reason(answer.finish),
        }

    def deltas(self, update: Update) -> list[Choice]:
        """Clients join every string that is repeated, so the role, and a call's id and name, are sent once."""
        pieces = self._read(update.tokens, is_last=update.finish is not None)
        choices = [self._choice(self._delta(piece)) for piece in pieces]
        if self._with_logprobs:
            choices = choices or [self._choice({"content": ""})]
            choices[0]["logprobs"] = chat_logprobs(update.tokens, self._tokenizer)
        if not self._started:
            self._started = True
            choices.insert(0, self._choice({"role": "assistant", "content": ""}))
        if update.finish is not None:
            choices.append(self._choice({}, self._finish_reason(update.finish)))
        return choices

    def _read(self, tokens: Sequence[Token], is_last: bool) -> list[Piece]:
        # Where markers are special tokens, the text comes with all special tokens, and the others must go.
        texts = [
            token.content.replace(token.text, "")
            if token.special and token.id not in self._marker_ids
            else token.content
            for token in tokens
        ]
        pieces = self._parser.feed("".join(texts))
        return pieces + self._parser.finish() if is_last else pieces

    def _delta(self, piece: Piece) -> dict[str, Any]:
        match piece.kind:
            case Kind.CONTENT:
                return {"content": piece.text}
            case Kind.REASONING:
                return {"reasoning_content": piece.text}
            case Kind.CALL:
                self._calls += 1
                return {"tool_calls": [{"index": self._calls - 1, **_new_call(piece.text)}]}
            case Kind.ARGUMENTS:
                return {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": piece.text}}]}

    def _choice(self, delta: dict[str, Any], reason: str | None = None) -> Choice:
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": reason}

    def _finish_reason(self, finish: Finish) -> str:
        reason = finish_reason(finish)
        # OpenAI says `stop` after a call to a function that `tool_choice` named.
        chose_calls = self._parser.ends_with_whole_call and not self._call_is_forced
        return "tool_calls" if reason == "stop" and chose_calls else reason


def _new_call(name: str) -> dict[str, Any]:
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": ""}}
