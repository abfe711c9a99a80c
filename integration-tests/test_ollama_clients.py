"""Ollama's own package and LangChain's, unmodified."""

import asyncio
import base64
import json

import numpy as np
import pytest

from tests import clients
from tests.embedders import tiny_embedder
from tests.in_process import serve_checkpoint
from tests.router.dialects.agent_turns import ARGUMENTS, reasoner
from tests.vision import encoded, picture, tiny_vision_checkpoint

pytestmark = pytest.mark.long


async def run_client(function, wire, *arguments):
    return await asyncio.to_thread(clients.run, function, f"http://127.0.0.1:{wire.port}", *arguments)


def test_ollamas_package_lists_chats_generates_and_decides(smollm):
    def ask(url):
        import ollama

        client = ollama.Client(url)
        (listed,) = client.list().models
        assert client.ps().models[0].model == listed.model
        messages = [{"role": "user", "content": "Name a river."}]
        options = {"temperature": 0, "num_predict": 12}
        whole = client.chat(listed.model, messages, options=options, keep_alive="5m")
        streamed = client.chat(listed.model, messages, options=options, stream=True)
        schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
        decided = client.systemone(
            model=listed.model, state="Rain.", questions={"wet": {"type": "noul", "instructions": "Is it wet?"}}
        )
        try:
            client.pull("llama3")
        except ollama.ResponseError as error:
            refusal = error.error
        return {
            "size": listed.details.parameter_size,
            "capabilities": client.show(listed.model).capabilities,
            "texts": [
                whole.message.content,
                "".join(part.message.content for part in streamed),
                client.generate(listed.model, "Name a river.", options=options).response,
            ],
            "json": client.chat(listed.model, messages, format=schema, options={"temperature": 0}).message.content,
            "load": client.generate(listed.model).done_reason,
            "wet": decided.answers["wet"].noul,
            "refusal": refusal,
        }

    found = clients.run(ask, smollm.url)

    body = {"messages": [{"role": "user", "content": "Name a river."}], "temperature": 0, "max_tokens": 12}
    assert found["texts"] == [smollm.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]] * 3
    assert (found["size"], found["capabilities"], found["load"]) == ("134.52M", ["completion", "tools"], "load")
    assert json.loads(found["json"]).keys() == {"wet"} and 0 < found["wet"] < 1
    assert "no model store" in found["refusal"]


async def test_both_clients_read_reasoning_and_calls_and_send_them_back(tmp_path):
    def ask(url):
        import ollama
        from langchain_core.messages import HumanMessage, ToolMessage
        from langchain_ollama import ChatOllama

        def lamp(room: str) -> str:
            """Light a room."""

        messages = [{"role": "user", "content": "Light the house."}]
        client = ollama.Client(url)
        own = client.chat("fake/model", messages, tools=[lamp], think=True).message
        results = [{"role": "tool", "tool_name": "lamp", "content": text} for text in ("lit", "broken")]
        client.chat("fake/model", [*messages, own, *results], tools=[lamp], think=True)

        model = ChatOllama(base_url=url, model="fake/model", reasoning=True, validate_model_on_init=True)
        model, question = model.bind_tools([lamp]), HumanMessage("Light the house.")
        reply = model.invoke([question])
        pairs = zip(("lit", "broken"), reply.tool_calls, strict=True)
        model.invoke([question, reply, *(ToolMessage(text, tool_call_id=call["id"]) for text, call in pairs)])
        return [
            [own.thinking, own.content, [dict(call.function.arguments) for call in own.tool_calls]],
            [reply.additional_kwargs["reasoning_content"], reply.content, [call["args"] for call in reply.tool_calls]],
        ]

    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    async with reasoner(tmp_path) as wire:
        assert await run_client(ask, wire) == [["It is dark.", "One moment.", ARGUMENTS]] * 2
        for admit in wire.shards.admits[1::2]:
            prompt = wire.service.tokenizer.decode(admit.token_ids, False)
            assert prompt.index("küche") < prompt.index("\nlit") < prompt.index("\nbroken")


async def test_both_clients_send_pictures(tmp_path):
    def ask(url, image):
        import ollama
        from langchain_ollama import ChatOllama

        client, options = ollama.Client(url), {"temperature": 0, "num_predict": 6}
        assert "vision" in client.show("tiny").capabilities
        parts = [
            {"type": "image_url", "image_url": f"data:image/png;base64,{image}"},
            {"type": "text", "text": "What?"},
        ]
        return [
            client.generate("tiny", "What?", images=[image], options=options).response,
            ChatOllama(base_url=url, model="tiny", **options).invoke([{"role": "user", "content": parts}]).content,
        ]

    tiny_vision_checkpoint(tmp_path)
    image = base64.b64encode(encoded(picture())).decode()
    parts = [{"type": "image_url", "image_url": f"data:image/png;base64,{image}"}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 6}
    async with serve_checkpoint(tmp_path) as wire:
        expected = (await wire.post("/v1/chat/completions", body)).json["choices"][0]["message"]["content"]
        assert await run_client(ask, wire, image) == [expected] * 2


async def test_both_clients_embed(tmp_path):
    def ask(url, texts):
        import ollama
        from langchain_ollama import OllamaEmbeddings

        client = ollama.Client(url)
        assert client.show("tiny").capabilities == ["embedding"]
        return (
            client.embed("tiny", texts).embeddings,
            OllamaEmbeddings(base_url=url, model="tiny").embed_documents(texts),
            client.embeddings("tiny", texts[0]).embedding,
        )

    tiny_embedder("bert", tmp_path)
    texts = ["The ferry", "Bees " * 100]
    async with serve_checkpoint(tmp_path) as wire:
        own, langchains, plain = await run_client(ask, wire, texts)
        assert own == langchains == (await wire.post("/embed", {"inputs": texts})).json
        (unnormalized,) = (await wire.post("/embed", {"inputs": texts[0], "normalize": False})).json
    assert np.array_equal(np.float32(plain), np.float32(unnormalized))
