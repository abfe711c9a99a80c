"""Rewrites OpenAI's messages into what a given template can render. The messages handed in are left as they are."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import orjson

from shardline_router.chat.abilities import Abilities
from shardline_router.chat.formats import GENERIC, CallFormat
from shardline_router.chat.template import Message
from shardline_router.core.events import ToolCall

_HOW_TO_CALL = f"""\
To call functions, reply with nothing but:
{GENERIC.write([ToolCall("...", "{...}")])}
If no function is needed, answer in plain text."""
_CONCLUDE = "Answer in a sentence or more."


def with_native_calls(messages: Sequence[Message], form: CallFormat, parallel: bool) -> list[Message]:
    """Give calls the shape that templates expect: arguments as an object, and ids of the length they insist on."""
    rewritten = []
    for message in messages:
        message = dict(message)
        if "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "id": _call_id(call["id"], form), "function": _parsed(call["function"])}
                for call in message["tool_calls"]
            ]
        if "tool_call_id" in message:
            message["tool_call_id"] = _call_id(message["tool_call_id"], form)
        rewritten.append(message)
    return rewritten if parallel else _one_call_a_message(rewritten)


def with_calls_as_text(messages: Sequence[Message], form: CallFormat) -> list[Message]:
    """Write calls as the model would have written them, and their results as what the user said next."""
    turns: list[list[Message]] = []
    names: dict[str, str] = {}
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if "tool_calls" in message:
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            text = form.write([_as_text(call["function"]) for call in message["tool_calls"]])
            message = {name: value for name, value in message.items() if name != "tool_calls"}
            message["content"] = joined(message["content"], "\n", text)
        elif is_result:
            name = names.get(message.get("tool_call_id", "")) or message.get("name", "the call")
            message = {"role": "user", "content": joined(f"Result of {name}:", " ", message["content"])}
        # Many templates insist that the user and the assistant take turns.
        if message["role"] == "user" and (is_result or follows_result) and turns and turns[-1][0]["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = is_result
    return [
        turn[0] if len(turn) == 1 else {"role": "user", "content": _join("\n", [each["content"] for each in turn])}
        for turn in turns
    ]


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[dict[str, Any]], *, may_conclude: bool, system_role: bool
) -> list[Message]:
    """List the tools at the start. `may_conclude` says that results have just come in, and free text may follow."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = f"You can call these functions:\n{listing}"
    if may_conclude:
        # Told again how to call, a small model repeats its last call for ever. The history shows the format.
        messages = [*messages[:-1], {**messages[-1], "content": joined(messages[-1]["content"], "\n\n", _CONCLUDE)}]
    else:
        instructions += f"\n\n{_HOW_TO_CALL}"
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [{**first, "content": joined(first["content"], "\n\n", instructions)}, *rest]
    if system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": joined(instructions, "\n\n", first["content"])}, *rest]


def for_template(message: Message, abilities: Abilities) -> Message:
    """Settle the role and the form of the content. Images that the template does not know become markup."""
    content = message["content"]
    has_images = not isinstance(content, str) and any(part["type"] == "image" for part in content)
    if abilities.needs_parts or (has_images and abilities.image_token):
        content = _parts(content)
    elif not isinstance(content, str):
        content = "".join(part["text"] if part["type"] == "text" else image_markup(part["url"]) for part in content)
    role = "system" if message["role"] == "developer" and not abilities.developer_role else message["role"]
    # Some templates know reasoning by this name.
    thinking = {"thinking": message["reasoning_content"]} if "reasoning_content" in message else {}
    return {**message, **thinking, "role": role, "content": content}


def image_markup(url: str) -> str:
    return f"![]({url.replace(')', '%29')})"


def joined(first: str | list[Any], separator: str, second: str | list[Any]) -> str | list[Any]:
    """Join two contents, each a text or a list of parts."""
    return _join(separator, [first, second])


def _join(separator: str, contents: Sequence[Any]) -> str | list[Any]:
    present = [content for content in contents if content]
    if all(isinstance(content, str) for content in present):
        return separator.join(present)
    return [part for content in present for part in (*_parts(separator), *_parts(content))][1:]


def _parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function["arguments"], str):
        return function
    try:
        return {**function, "arguments": orjson.loads(function["arguments"] or "{}")}
    except orjson.JSONDecodeError:
        # A call that was cut off is still part of the conversation.
        return function


def _as_text(function: dict[str, Any]) -> ToolCall:
    arguments = function["arguments"] or "{}"
    return ToolCall(
        function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )


def _call_id(given: str, form: CallFormat) -> str:
    if form.id_length is None or (len(given) == form.id_length and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[: form.id_length]


def _one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """Split parallel calls into a message each, followed by its result."""
    rewritten: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            rewritten += waiting.values()
            waiting = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            rewritten.append({**message, "tool_calls": calls[:1]})
            waiting = {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]}
            continue
        if message.get("tool_call_id") in waiting:
            rewritten.append(waiting.pop(message["tool_call_id"]))
        rewritten.append(message)
    return rewritten + list(waiting.values())
