"""The unmodified clients of TGI and LoRAX. Each `ask` runs in the clients' own environment."""

import json

import pytest

from tests import clients

pytestmark = pytest.mark.long

PROMPT = "The ferry leaves at"
MESSAGES = [{"role": "user", "content": "Name a river."}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def greedy(smollm):
    return smollm.generate(PROMPT, max_new_tokens=4)["generated_text"]


@pytest.fixture(scope="module")
def greedy_chat(smollm):
    reply = smollm.post("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 4, "temperature": 0})
    return reply["choices"][0]["message"]["content"]


def test_huggingface_hub_generates(smollm, greedy):
    def ask(url, prompt, expected):
        import pytest
        from huggingface_hub import InferenceClient
        from huggingface_hub.errors import ValidationError

        client = InferenceClient(url)
        assert client.text_generation(prompt, max_new_tokens=4, return_full_text=False) == expected
        assert "".join(client.text_generation(prompt, max_new_tokens=4, stream=True)) == expected

        reply = client.text_generation(
            prompt, max_new_tokens=4, details=True, decoder_input_details=True, top_n_tokens=2
        )
        assert "".join(token.text for token in reply.details.prefill) == prompt
        assert [top[0]["id"] for top in reply.details.top_tokens] == [token.id for token in reply.details.tokens]

        separators = {"type": "regex", "value": "a\u2028b\x85c"}
        *_, last = client.text_generation(prompt, grammar=separators, stream=True, details=True, return_full_text=False)
        assert (last.generated_text, last.details.finish_reason) == (separators["value"], "eos_token")

        for stream in (False, True):
            with pytest.raises(ValidationError, match="`top_k` must be strictly positive"):
                list(client.text_generation(prompt, top_k=0, stream=stream))

        client = InferenceClient(url, provider="hf-inference")
        assert client.health_check()
        return client.get_endpoint_info()

    assert clients.run(ask, smollm.url, PROMPT, greedy) == smollm.get("/info")


def test_huggingface_hub_chats(smollm, greedy_chat):
    def ask(url, messages, schema):
        from huggingface_hub import InferenceClient

        chat = InferenceClient(url).chat_completion
        chunks = chat(messages, max_tokens=4, temperature=0, stream=True)
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return [
            chat(messages, max_tokens=4, temperature=0).choices[0].message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            chat(messages, max_tokens=30, response_format=shape).choices[0].message.content,
        ]

    whole, streamed, shaped = clients.run(ask, smollm.url, MESSAGES, SCHEMA)

    assert whole == streamed == greedy_chat
    assert list(json.loads(shaped)) == ["ok"]


def test_text_generation(smollm, greedy, greedy_chat):
    def ask(url, prompt, expected, messages):
        import asyncio

        import pytest
        from text_generation import AsyncClient, Client
        from text_generation.errors import ValidationError
        from text_generation.types import Grammar, Message

        client = Client(url, timeout=120)
        reply = client.generate(prompt, max_new_tokens=4, top_n_tokens=3, decoder_input_details=True)
        assert reply.generated_text == expected
        assert [len(top) for top in reply.details.top_tokens] == [3] * 4
        assert reply.details.prefill[0].logprob is None

        events = list(client.generate_stream(prompt, max_new_tokens=4, top_n_tokens=2))
        assert "".join(event.token.text for event in events) == events[-1].generated_text == expected
        assert events[-1].details.finish_reason == "length"

        assert len(client.generate(prompt, max_new_tokens=2, best_of=3, do_sample=True).details.best_of_sequences) == 2
        assert client.generate(prompt, grammar=Grammar(type="regex", value=" noon")).generated_text == " noon"
        assert asyncio.run(AsyncClient(url, timeout=120).generate(prompt, max_new_tokens=4)).generated_text == expected
        with pytest.raises(ValidationError, match="`truncate`"):
            list(client.generate_stream(prompt, truncate=10**6))
        chat = client.chat([Message(**message) for message in messages], max_tokens=4, temperature=0.001, seed=1)
        return chat.choices[0].message.content

    assert clients.run(ask, smollm.url, PROMPT, greedy, MESSAGES) == greedy_chat


def test_lorax_client(smollm, greedy):
    def ask(url, prompt, expected, schema):
        import pytest
        from lorax import Client
        from lorax.errors import ValidationError

        client = Client(url)
        reply = client.generate(prompt, max_new_tokens=4, ignore_eos_token=True)
        assert reply.generated_text == expected
        *_, last = client.generate_stream(prompt, max_new_tokens=4)
        assert (last.generated_text, last.details.prompt_tokens) == (expected, reply.details.prompt_tokens)

        # Filtered tokens have no logprob, and this client refuses a null.
        reply = client.generate(prompt, max_new_tokens=4, top_p=0.8, top_k=3, return_k_alternatives=5, seed=1)
        assert all(1 <= len(token.alternative_tokens) <= 3 for token in reply.details.tokens)

        with pytest.raises(ValidationError, match="no-such-adapter"):
            client.generate(prompt, adapter_id="no-such-adapter")
        shape = {"type": "json_object", "schema": schema}
        return client.generate(prompt, max_new_tokens=30, response_format=shape).generated_text

    assert list(json.loads(clients.run(ask, smollm.url, PROMPT, greedy, SCHEMA))) == ["ok"]


def test_langchains_hugging_face_classes(smollm, greedy_chat):
    def ask(url, prompt, schema):
        from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint

        endpoint = HuggingFaceEndpoint(endpoint_url=url, max_new_tokens=5, seed=3)
        chat = ChatHuggingFace(llm=endpoint, model_id="tgi", max_tokens=40)
        tool = {"name": "report", "description": "Report the result.", "parameters": schema}
        return {
            "whole": endpoint.invoke(prompt),
            "streamed": "".join(endpoint.stream(prompt)),
            "chat": chat.invoke("Name a river.", max_tokens=4, temperature=0).content,
            "streamed chat": "".join(
                chunk.content for chunk in chat.stream("Name a river.", max_tokens=4, temperature=0)
            ),
            "calls": chat.bind_tools([tool], tool_choice=True).invoke("Did it work?").tool_calls,
        }

    answers = clients.run(ask, smollm.url, PROMPT, SCHEMA)

    defaults = {"temperature": 0.8, "top_p": 0.95, "typical_p": 0.95}
    assert answers["whole"] == smollm.generate(PROMPT, max_new_tokens=5, seed=3, **defaults)["generated_text"]
    assert answers["streamed"] == answers["whole"]
    assert answers["streamed chat"] == answers["chat"] == greedy_chat
    assert [(call["name"], list(call["args"])) for call in answers["calls"]] == [("report", ["ok"])]
