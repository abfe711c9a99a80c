"""One agent's conversation as each chat route spells it, and a model that thinks, speaks and calls."""

import json

from tests.router.chat.chat_families import FAMILIES
from tests.router.wire import serve

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]}
LAMP = {"name": "lamp", "description": "Light a room."}
TOOLS = {
    CHAT: [{"type": "function", "function": LAMP | {"parameters": SCHEMA}}],
    RESPONSES: [{"type": "function", **LAMP, "parameters": SCHEMA}],
    MESSAGES: [LAMP | {"input_schema": SCHEMA}],
}
ARGUMENTS = [{"room": "hall"}, {"room": "küche"}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "lamp", "arguments": {json.dumps(each, ensure_ascii=False)}}}\n</tool_call>'
    for each in ARGUMENTS
)
EVERYTHING = f"<think>\nIt is dark.\n</think>\n\nOne moment.\n{CALLS}"


def reasoner(directory, reply=EVERYTHING, **options):
    return serve(FAMILIES["reasoning"].write(directory), reply, **options)


def prompt_of(wire):
    return wire.service.tokenizer.decode(wire.admitted.token_ids, False)


def named_events(reply):
    """Having checked that each event goes by its type, as Anthropic's clients need."""
    assert reply.status == 200, reply.data
    names = [line.removeprefix("event: ") for line in reply.data.decode("ascii").splitlines() if line[:6] == "event:"]
    assert names == [event["type"] for event in reply.events]
    return reply.events


class Agent:
    """Keeps a history as a client of the route does: it sends back what it was given, and a result for each call."""

    def __init__(self, path, system, question, **fields):
        self.path = path
        self.history = [{"role": "user", "content": question}]
        self._fields = {"tools": TOOLS[path], **fields}
        if path == CHAT:
            self.history.insert(0, {"role": "system", "content": system})
        else:
            self._fields["instructions" if path == RESPONSES else "system"] = system

    @property
    def body(self):
        return self._fields | {"input" if self.path == RESPONSES else "messages": self.history}

    def hear(self, reply, result):
        """Return the prompt's tokens, and how many of them came from the cache."""
        usage = reply["usage"]
        if self.path == CHAT:
            message = reply["choices"][0]["message"]
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": result} for call in message["tool_calls"]
            ]
            self.history += [message, *results]
            return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        if self.path == RESPONSES:
            ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
            results = [{"type": "function_call_output", "call_id": id, "output": result} for id in ids]
            self.history += [*reply["output"], *results]
            return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in ids]
        self.history += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
