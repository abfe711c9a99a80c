"""Telling a near-tie from a real difference.

Two correct servers round differently, so where the two best tokens are almost equally likely they may part ways, and
all that follows differs. Only the place where they part says anything, and the logprobs there say which case it is.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from shardline_launcher.commands.request_file import RequestLine

_ALTERNATIVES = 5  # The most that TGI gives by default.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "do_sample", "best_of", "n")
_COMPLETION_FIELDS = {"max_tokens": "max_new_tokens", "stop": "stop", "repetition_penalty": "repetition_penalty"}
_LOOKS_SPECIAL = re.compile(r"(<.+>|\[.+\])?")


@dataclass(frozen=True)
class Candidate:
    text: str
    logprob: float
    special: bool


@dataclass(frozen=True)
class Choice:
    """One position of an answer."""

    token: Candidate
    alternatives: list[Candidate]


def is_sampled(line: RequestLine) -> bool:
    body = line.body or {}
    if "inputs" in body and body.get("parameters") is None:
        return True  # As in TGI, where `"parameters": {}` is greedy.
    if "inputs" in body or _is_blooms(body):
        given = _parameters(body) or body
        if given.get("temperature") == 0 or given.get("top_k") == 1:
            return False
        return bool(given.get("do_sample")) or any(given.get(name) not in (None, 1) for name in _SAMPLING[:5])
    return body.get("temperature") != 0


def probe(line: RequestLine) -> RequestLine:
    """The same request, but greedy, whole, and with the likeliest tokens of each position."""
    body = line.body or {}
    if "inputs" in body:
        parameters = _greedy(_parameters(body)) | {"details": True, "top_n_tokens": _ALTERNATIVES}
        body = body | {"parameters": parameters | {"do_sample": False, "return_full_text": False}, "stream": False}
        return replace(line, url=line.url.replace("/generate_stream", "/generate"), body=body)
    body = _greedy(body) | {"stream": False}
    body.pop("stream_options", None)
    if _is_blooms(body):
        return replace(line, body=body | {"do_sample": False})
    body["temperature"] = 0
    if "prompt" in body:
        body |= {"logprobs": _ALTERNATIVES, "echo": False}
    elif "messages" in body and not line.url.endswith("/messages"):
        body |= {"logprobs": True, "top_logprobs": _ALTERNATIVES}
    elif "input" in body:
        body["top_logprobs"] = _ALTERNATIVES
    return replace(line, body=body)


def native_probe(line: RequestLine) -> RequestLine | None:
    """TGI's `/v1/completions` has no logprobs, but its own route has them for the same prompt."""
    body = line.body or {}
    if not isinstance(body.get("prompt"), str):
        return None
    parameters = {ours: body[theirs] for theirs, ours in _COMPLETION_FIELDS.items() if body.get(theirs)}
    if isinstance(parameters.get("stop"), str):
        parameters["stop"] = [parameters["stop"]]
    return probe(replace(line, url="/generate", body={"inputs": body["prompt"], "parameters": parameters}))


def _is_blooms(body: Mapping[str, Any]) -> bool:
    """The `text` of a body of Responses is an object."""
    return isinstance(body.get("text"), list | str)


def _parameters(body: Mapping[str, Any]) -> dict[str, Any]:
    return body["parameters"] if isinstance(body.get("parameters"), dict) else {}


def _greedy(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _SAMPLING}


def choices_in(body: Any, index: int = 0) -> list[Choice]:
    """The tokens of one answer in a reply to a probe; none if the server did not report them."""
    try:
        if isinstance(body, list):
            body = body[0]
        if "details" in body:
            details = body["details"]
            return list(map(_choice, details["tokens"], details["top_tokens"]))
        if "output" in body:
            (message,) = body["output"]  # Reasoning and calls have no logprobs there.
            return [_choice(entry, entry["top_logprobs"]) for entry in message["content"][0]["logprobs"]]
        logprobs = body["choices"][index if index < len(body["choices"]) else 0]["logprobs"]
        if "content" in logprobs:
            return [_choice(entry, entry["top_logprobs"]) for entry in logprobs["content"]]
        columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return [
            _choice({"text": text, "logprob": logprob}, [{"text": key, "logprob": top[key]} for key in top])
            for text, logprob, top in columns
        ]
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        return []


def _choice(token: Mapping[str, Any], alternatives: list[Mapping[str, Any]]) -> Choice:
    def candidate(entry: Mapping[str, Any]) -> Candidate:
        text = entry["text"] if "text" in entry else entry["token"]
        special = entry["special"] if "special" in entry else bool(_LOOKS_SPECIAL.fullmatch(text))
        return Candidate(text, -math.inf if entry["logprob"] is None else entry["logprob"], special)

    return Choice(candidate(token), [candidate(entry) for entry in alternatives])


def shared_length(old: str, new: str) -> int:
    return len(commonprefix([old, new]))  # noqa: RUF071  (these are not paths)


def gap_where_they_part(choices: list[Choice], old: str, new: str) -> float | None:
    """How far apart one server puts the token that leads to `old` and the one that leads to `new`.

    It is infinite if one of them is not among the likeliest, and None if the server's tokens do not lead there.
    """
    parting = shared_length(old, new)
    gaps = []
    offset = 0
    for choice in choices:
        candidates = [choice.token, *choice.alternatives]
        best = max(candidate.logprob for candidate in candidates)
        # The tokens may part before the texts do, as " c" and " car" do where the texts have " cat" and " car".
        for towards_old, old_end in _leading_to(old, offset, candidates):
            for towards_new, new_end in _leading_to(new, offset, candidates):
                if max(old_end, new_end) > parting:
                    gaps.append(best - min(towards_old.logprob, towards_new.logprob))
        ends = [end for text in (old, new) for _, end in _leading_to(text, offset, [choice.token])]
        if not ends:
            if choice.token.special:  # It is not in the text.
                continue
            break
        offset = max(ends)
        if offset > parting:
            return min(gaps, default=math.inf)
    return min(gaps, default=None)


def _leading_to(text: str, offset: int, candidates: list[Candidate]) -> Iterator[tuple[Candidate, int]]:
    """The candidates with which `text` goes on at `offset`, each with its end. An end token lies past the text."""
    for candidate in candidates:
        if candidate.special and candidate.text and offset == len(text):
            yield candidate, offset + 1
            continue
        # SentencePiece drops the blank of a token that is decoded alone, and of the first of a text.
        spellings = [candidate.text, f" {candidate.text}"] if candidate.text else [""]
        if offset == 0:
            spellings.append(candidate.text.removeprefix(" "))
        if (found := next((each for each in spellings if text.startswith(each, offset)), None)) is not None:
            yield candidate, offset + len(found)
