"""OpenAI's own package and those built on it, unmodified, against the real launcher."""

import json

import jsonschema
import pytest

from tests import clients

pytestmark = pytest.mark.long

LAMP = {
    "type": "function",
    "function": {
        "name": "set_lamp",
        "description": "Switch the lamp on or off.",
        "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
    },
}


def test_openai_accumulates_a_stream_into_the_unstreamed_reply(smollm):
    def ask(url):
        import openai

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        model = client.models.retrieve(client.models.list().data[0].id).id
        messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]
        body = {"model": model, "messages": messages, "max_completion_tokens": 10, "n": 2, "seed": 5}
        body |= {"logprobs": True, "top_logprobs": 2, "presence_penalty": 0, "stop": None}
        whole = client.chat.completions.create(**body)
        type(whole).model_validate(whole.to_dict())
        with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
            try:
                streamed = stream.get_final_completion()
            except openai.LengthFinishReasonError as error:
                streamed = error.completion
        return model, whole.to_dict(), streamed.to_dict()

    model, whole, streamed = clients.run(ask, smollm.url)

    assert model == whole["model"] == streamed["model"] == smollm.get("/info")["model_id"]
    assert whole["choices"][0]["message"] != whole["choices"][1]["message"]
    for one, other in zip(whole["choices"], streamed["choices"], strict=True):
        assert (one["message"]["content"], "assistant") == (other["message"]["content"], other["message"]["role"])
        assert one["finish_reason"] == other["finish_reason"]
        assert one["logprobs"]["content"] == other["logprobs"]["content"]
    assert whole["usage"]["total_tokens"] == streamed["usage"]["total_tokens"]


def test_openai_parses_structured_answers_and_calls(smollm):
    def ask(url):
        from pathlib import Path
        from typing import Literal

        import openai
        from pydantic import BaseModel, Field

        class Place(BaseModel):
            country: Literal["France", "Peru"]

        class City(BaseModel):
            place: Place
            capital: bool

        class Save(BaseModel):
            place: Place
            tags: set[Literal["a", "b"]] = Field(max_length=1)
            path: Path = Field(json_schema_extra={"maxLength": 8})

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        body = {"model": "tgi", "messages": [{"role": "user", "content": "Describe Paris."}], "temperature": 0}
        body["max_tokens"] = 150
        city = client.chat.completions.parse(**body, response_format=City).choices[0].message.parsed
        tools = [openai.pydantic_function_tool(Save)]
        body |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        raw = client.chat.completions.with_raw_response.parse(**body)
        saved = raw.parse().choices[0].message.tool_calls[0].function.parsed_arguments
        return isinstance(city, City), isinstance(saved, Save), raw.headers["x-unenforced-keywords"]

    is_city, is_call, unenforced = clients.run(ask, smollm.url)

    assert is_city and is_call
    assert "uniqueItems" in unenforced


def test_openai_runs_a_tool_loop(smollm):
    def ask(url, tool):
        import openai

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        messages = [{"role": "user", "content": "Switch the lamp on."}]
        tool["function"]["strict"] = True
        body = {"model": "tgi", "tools": [tool], "temperature": 0, "max_tokens": 60}
        with client.chat.completions.stream(**body, messages=messages, tool_choice="required") as stream:
            first = stream.get_final_completion()
        messages.append(first.choices[0].message)
        for call in first.choices[0].message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "The lamp is on."})
        second = client.chat.completions.create(**body | {"max_tokens": 8}, messages=messages, tool_choice="none")
        third = client.chat.completions.create(**body | {"max_tokens": 8}, messages=messages)
        return first.to_dict(warnings=False), second.to_dict(), third.to_dict()

    first, second, third = clients.run(ask, smollm.url, LAMP)

    assert first["choices"][0]["finish_reason"] == "tool_calls"
    for call in first["choices"][0]["message"]["tool_calls"]:
        assert call["function"]["name"] == "set_lamp"
        jsonschema.validate(json.loads(call["function"]["arguments"]), LAMP["function"]["parameters"])
    for reply in (second, third):
        assert reply["choices"][0]["message"]["content"] and "tool_calls" not in reply["choices"][0]["message"]
    assert third["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_openai_raises_the_right_error_before_a_stream_begins(smollm):
    def ask(url):
        import openai

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        hello, essay = ([{"role": "user", "content": text}] for text in ("Hi", "pebble " * 9000))
        failures = []
        for attempt in (
            lambda: client.chat.completions.create(model="tgi", messages=hello, temperature=-1, stream=True),
            lambda: client.chat.completions.create(model="tgi", messages=essay),
            lambda: client.images.generate(prompt="Hi"),
        ):
            try:
                attempt()
            except openai.APIStatusError as error:
                failures.append((type(error).__name__, error.param, error.code, error.message))
        return failures

    temperature, overflow, unserved = clients.run(ask, smollm.url)

    assert temperature[:2] == ["BadRequestError", "temperature"]
    assert (overflow[0], overflow[2]) == ("BadRequestError", "context_length_exceeded")
    assert unserved[0] == "NotFoundError" and "/docs lists the routes" in unserved[3]


def test_huggingface_hub_chats(smollm):
    def ask(url, tool):
        from huggingface_hub import InferenceClient

        chat = InferenceClient(url).chat_completion
        messages = [{"role": "user", "content": "Switch the lamp on."}]
        lines = {"type": "regex", "value": "a\u2028b\u0085c"}
        schema = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": tool["function"]["parameters"]}}
        schema["json_schema"]["schema"]["additionalProperties"] = False
        stream = chat(messages, response_format=lines, stream=True)
        call = chat(messages, tools=[tool], tool_choice="set_lamp", tool_prompt="Use the lamp.", temperature=0)
        return (
            "".join(chunk.choices[0].delta.content or "" for chunk in stream),
            chat(messages, response_format=schema, temperature=0).choices[0].message.content,
            call.choices[0].message.tool_calls[0].function.arguments,
        )

    lines, answer, arguments = clients.run(ask, smollm.url, LAMP)

    assert lines == "a\u2028b\u0085c"
    for text in (answer, arguments):
        jsonschema.validate(json.loads(text), LAMP["function"]["parameters"])


def test_langchain_chats_calls_tools_and_completes(smollm):
    def ask(url):
        from langchain_core.exceptions import ContextOverflowError
        from langchain_core.messages import HumanMessage
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI, OpenAI
        from pydantic import BaseModel

        @tool
        def set_lamp(on: bool) -> str:
            """Switch the lamp on or off."""
            return "done"

        class Lamp(BaseModel):
            on: bool

        server = {"base_url": f"{url}/v1", "api_key": "-", "model": "tgi", "temperature": 0}
        chat, brief = ChatOpenAI(**server, max_tokens=60), ChatOpenAI(**server, max_tokens=6)
        question = HumanMessage("Switch the lamp on.")
        called = chat.bind_tools([set_lamp], tool_choice="any", parallel_tool_calls=False).invoke([question])
        history = [question, called, *(set_lamp.invoke(call) for call in called.tool_calls)]
        try:
            overflow = brief.invoke("pebble " * 9000)
        except ContextOverflowError:
            overflow = "recognised"
        return {
            "texts": [brief.invoke(history).content, "".join(chunk.content for chunk in brief.stream(history))],
            "call": called.tool_calls[0],
            "structured": [
                isinstance(chat.with_structured_output(Lamp, method=method).invoke([question]), Lamp)
                for method in ("json_schema", "function_calling")
            ],
            "overflow": overflow,
            "batch": OpenAI(**server, max_tokens=1).batch([f"{n}, {n + 1}," for n in range(20)]),
        }

    seen = clients.run(ask, smollm.url)

    assert seen["texts"][0] == seen["texts"][1] != ""
    assert seen["call"]["name"] == "set_lamp" and isinstance(seen["call"]["args"]["on"], bool)
    assert seen["structured"] == [True, True]
    assert seen["overflow"] == "recognised"
    assert len(seen["batch"]) == 20


@pytest.mark.parametrize("choice", [True, "set_lamp"])
def test_langchain_calls_tools_through_its_hugging_face_classes(smollm, choice):
    def ask(url, tool, choice):
        from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint

        chat = ChatHuggingFace(llm=HuggingFaceEndpoint(endpoint_url=url, max_new_tokens=40), model_id="tgi")
        return chat.bind_tools([tool], tool_choice=choice).invoke("Switch the lamp on.").tool_calls

    (call,) = clients.run(ask, smollm.url, LAMP, choice)

    jsonschema.validate(call["args"], LAMP["function"]["parameters"])
