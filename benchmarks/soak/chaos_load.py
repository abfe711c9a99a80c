"""The chaos round's model and requests, and the form in which their answers are compared.

The model is tiny and random, so that thousands of answers take minutes. Its logprobs show a wrong bit all the same.
"""

import base64
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.soak.clients import GRAMMARS, Body
from tests.vision import encoded, picture, tiny_vision_checkpoint

ADAPTERS = ("amber", "birch", "cedar")
OPENINGS = ["", "You keep a lighthouse, and you write in your log every night. " * 3, "tick tock " * 12]
SCHEMA = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "cellar", "tower"]}, "on": {"type": "boolean"}},
    "required": ["room", "on"],
    "additionalProperties": False,
}
# A random model fills JSON with whitespace. Without the penalty, few calls would be complete.
CALL_PENALTY = {"frequency_penalty": 1.0}
NATIVE, CHAT = "/generate_stream", "/v1/chat/completions"
# Ids and times, which a twin draws anew, and what a reply that is not streamed says of the prefix cache.
INCIDENTAL = re.compile(r'(?<=[-_])[0-9a-f]{24,}|"(?:created|created_at|completed_at|cached_tokens)":\d+')


@dataclass(frozen=True)
class Case:
    path: str
    body: Body
    features: frozenset[str]

    @property
    def is_streamed(self) -> bool:
        return "not streamed" not in self.features

    def twin(self, answer: list[str]) -> "Case":
        """The same request or, if it had no seed, with the seed that its answer reports."""
        if "unseeded" not in self.features:
            return self
        parameters = self.body["parameters"] | {"seed": json.loads(answer[-1])["details"]["seed"]}
        return Case(self.path, self.body | {"parameters": parameters}, self.features)


def comparable(answer: list[str]) -> str:
    """Number the ids and times by their first appearance, so that one that changes within an answer still shows."""
    numbers: dict[str, str] = {}
    return INCIDENTAL.sub(lambda match: numbers.setdefault(match[0], f"<{len(numbers)}>"), "\n".join(answer))


def write_model(directory: Path) -> tuple[Path, Path]:
    """Return the folders of a vision-language model and of its adapters."""
    model = tiny_vision_checkpoint(directory / "model")
    config = peft.LoraConfig(target_modules=r".*text_model.*_proj", init_lora_weights=False)
    for seed, name in enumerate(ADAPTERS):
        torch.manual_seed(seed)
        base = transformers.AutoModelForImageTextToText.from_pretrained(model)
        peft.get_peft_model(base, config).save_pretrained(str(directory / "adapters" / name))
    return model, directory / "adapters"


class CaseMaker:
    """Draws one request, and notes the features that it uses."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._features: set[str] = set()
        self._text = f"{rng.choice(OPENINGS)}Entry {rng.randrange(1000)}:"
        self._tokens = rng.randint(40, 140)
        self._adapter = rng.choice(ADAPTERS) if self._uses("adapter", 0.3) else None

    def case(self) -> Case:
        routes = {
            NATIVE: self._native,
            CHAT: self._chat,
            "/v1/completions": self._completion,
            "/v1/responses": self._response,
            "/v1/messages": self._message,
        }
        (path,) = self._rng.choices(list(routes), weights=[3, 4, 1, 1, 1])
        body = routes[path]()
        return Case(path, body, frozenset({path, *self._features}))

    def _uses(self, feature: str, share: float) -> bool:
        is_used = self._rng.random() < share
        if is_used:
            self._features.add(feature)
        return is_used

    def _sampling(self) -> Body:
        if self._uses("seeded", 0.6):
            return {"temperature": 0.9, "top_p": 0.95, "seed": self._rng.getrandbits(32)}
        self._features.add("greedy")
        return {"temperature": 0}

    def _openai(self) -> Body:
        return {"model": self._adapter, "stream": True, **self._sampling()}

    def _native(self) -> Body:
        parameters: Body = {"do_sample": True} if self._uses("unseeded", 0.4) else self._sampling()
        parameters |= {"max_new_tokens": self._tokens, "details": True, "adapter_id": self._adapter}
        if self._uses("grammar", 0.3):
            parameters["grammar"] = self._rng.choice(GRAMMARS)
        if self._uses("penalties", 0.3):
            parameters |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
        return {"inputs": self._text, "parameters": parameters}

    def _chat(self) -> Body:
        content: list[Body] = [{"type": "text", "text": self._text}]
        if self._uses("image", 0.3):
            file = base64.b64encode(encoded(picture(self._rng.randrange(8)))).decode()
            content.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}"}})
        body = self._openai() | {"messages": [{"role": "user", "content": content}], "max_tokens": self._tokens}
        body |= {"logprobs": True, "stream_options": {"include_usage": True}}
        if self._uses("tool call", 0.25):
            body["tools"] = [{"type": "function", "function": {"name": "lamp", "parameters": SCHEMA}}]
            body |= {"tool_choice": "required", **CALL_PENALTY}
        elif self._uses("grammar", 0.2):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": SCHEMA}}
            body["prediction"] = {"content": '{"room": "hall", "on": true}'}
        if self._uses("several answers", 0.2):
            body["n"] = 2
        if self._uses("not streamed", 0.25):
            body["stream"] = False
        return body

    def _completion(self) -> Body:
        self._features.add("several answers")
        return self._openai() | {"prompt": [self._text, "Once"], "max_tokens": self._tokens // 2, "logprobs": 1}

    def _response(self) -> Body:
        body = self._openai() | {"input": self._text, "max_output_tokens": self._tokens, "top_logprobs": 1}
        if self._uses("tool call", 0.3):
            body["tools"] = [{"type": "function", "name": "lamp", "parameters": SCHEMA}]
            body |= {"tool_choice": "required", **CALL_PENALTY}
        return body

    def _message(self) -> Body:
        body = self._openai() | {"messages": [{"role": "user", "content": self._text}], "max_tokens": self._tokens}
        if self._uses("tool call", 0.3):
            body["tools"] = [{"name": "lamp", "input_schema": SCHEMA}]
            body |= {"tool_choice": {"type": "any"}, **CALL_PENALTY}
        return body
