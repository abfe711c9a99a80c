"""Agent frameworks, unmodified, against the real launcher: each calls a tool and then gives a typed result.

The default model is too small to decide when to call, so the first step requires a call and the second allows no more.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import clients, programs
from tests.router.dialects.agent_turns import MESSAGES, RESPONSES, SCHEMA, Agent, named_events, reasoner

pytestmark = pytest.mark.long

QUESTION = "What is the weather in Paris?"
WHOLE_AND_STREAMED = [{"asked": ["Paris"], "output": {"sky": "sunny"}}] * 2


@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_the_agents_sdk(smollm, api):
    def run(url, api, question):
        import asyncio
        from typing import Literal

        import agents
        import openai
        from pydantic import BaseModel

        class Report(BaseModel):
            sky: Literal["sunny", "rainy"]

        async def outcome(stream):
            asked = []

            @agents.function_tool(is_enabled=lambda context, agent: not asked)
            def weather(city: Literal["Paris", "Lima"]) -> str:
                """The weather in a city."""
                asked.append(city)
                return "It is sunny."

            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-")
            agents.set_default_openai_client(client, use_for_tracing=False)
            agents.set_default_openai_api(api)
            settings = agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
            agent = agents.Agent("Reporter", model="tgi", model_settings=settings, tools=[weather], output_type=Report)
            if stream:
                result = agents.Runner.run_streamed(agent, question, max_turns=3)
                assert len([event async for event in result.stream_events()]) > 10
            else:
                result = await agents.Runner.run(agent, question, max_turns=3)
            await client.close()
            return {"asked": asked, "output": result.final_output.model_dump()}

        return [asyncio.run(outcome(stream)) for stream in (False, True)]

    assert clients.run(run, smollm.url, api, QUESTION) == WHOLE_AND_STREAMED


@pytest.mark.parametrize("api", ["responses", "chat_completions", "messages"])
def test_pydantic_ai(smollm, api):
    def run(url, api, question):
        import asyncio
        from typing import Literal

        from pydantic import BaseModel
        from pydantic_ai import Agent, RunContext, Tool
        from pydantic_ai.capabilities import PrepareOutputTools
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.anthropic import AnthropicProvider
        from pydantic_ai.providers.openai import OpenAIProvider

        class Report(BaseModel):
            sky: Literal["sunny", "rainy"]

        def weather(context: RunContext[list], city: Literal["Paris", "Lima"]) -> str:
            """The weather in a city."""
            context.deps.append(city)
            return "It is sunny."

        # The result is a call too. Each step is offered the one tool that suits it.
        async def until_asked(context, tool):
            return None if context.deps else tool

        async def once_asked(context, tools):
            return tools if context.deps else []

        async def outcome(stream):
            settings = {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}
            if api == "messages":
                settings["extra_headers"] = {"anthropic-version": "2023-06-01"}  # or the client drops `temperature`
                model = AnthropicModel("tgi", provider=AnthropicProvider(base_url=url, api_key="-"))
            else:
                kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
                model = kind("tgi", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="-"))
            agent = Agent(
                model,
                output_type=Report,
                tools=[Tool(weather, prepare=until_asked)],
                capabilities=[PrepareOutputTools(once_asked)],
                model_settings=settings,
            )
            asked = []
            if not stream:
                return {"asked": asked, "output": (await agent.run(question, deps=asked)).output.model_dump()}
            async with agent.run_stream(question, deps=asked) as result:
                return {"asked": asked, "output": (await result.get_output()).model_dump()}

        return [asyncio.run(outcome(stream)) for stream in (False, True)]

    assert clients.run(run, smollm.url, api, QUESTION) == WHOLE_AND_STREAMED


@pytest.mark.parametrize(
    ("model", "path"), [("hosted_vllm/tgi", "/v1"), ("openai/responses/tgi", "/v1"), ("anthropic/tgi", "")]
)
def test_litellm(smollm, model, path):
    def run(url, model, question):
        import json

        import litellm

        def function(name, field, values):
            schema = {"type": "object", "properties": {field: {"type": "string", "enum": values}}, "required": [field]}
            return {"type": "function", "function": {"name": name, "parameters": schema}}

        tools = [function("weather", "city", ["Paris", "Lima"]), function("report", "sky", ["sunny", "rainy"])]
        options = {"api_base": url, "api_key": "-", "temperature": 0, "max_tokens": 60, "tools": tools}

        def call(name, messages, stream):
            choice = {"type": "function", "function": {"name": name}}
            reply = litellm.completion(model, messages, tool_choice=choice, stream=stream, **options)
            message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
            (made,) = message.tool_calls
            messages += [message.model_dump(), {"role": "tool", "tool_call_id": made.id, "content": "It is sunny."}]
            return json.loads(made.function.arguments)

        def outcome(stream):
            messages = [{"role": "user", "content": question}]
            return {"asked": [call("weather", messages, stream)["city"]], "output": call("report", messages, stream)}

        try:
            litellm.completion(model, [{"role": "user", "content": "1" * 9000}], **options)
        except litellm.ContextWindowExceededError:
            return [outcome(stream) for stream in (False, True)]
        raise AssertionError("the long prompt was served")

    assert clients.run(run, smollm.url + path, model, QUESTION) == WHOLE_AND_STREAMED


def test_vercels_sdk_with_its_default_provider(smollm, tmp_path):
    shutil.copytree(Path(__file__).with_name("vercel"), tmp_path, dirs_exist_ok=True)
    node = programs.find("node")
    environment = clients.environment() | {"OPENAI_BASE_URL": f"{smollm.url}/v1", "OPENAI_API_KEY": "-"}
    environment["PATH"] = f"{node.parent}:{environment['PATH']}"
    install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--prefer-offline"]
    subprocess.run(install, cwd=tmp_path, env=environment, check=True)

    printed = subprocess.run([node, "agent.js"], cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE)

    assert json.loads(printed.stdout) == WHOLE_AND_STREAMED


def test_openais_helpers_for_responses(smollm):
    def run(url, question):
        from typing import Literal

        import openai
        from pydantic import BaseModel

        class Weather(BaseModel):
            city: Literal["Paris", "Lima"]

        class Report(BaseModel):
            sky: Literal["sunny", "rainy"]

        responses = openai.OpenAI(base_url=f"{url}/v1", api_key="-").responses
        options = {"model": "tgi", "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}

        def streamed(**body):
            with responses.stream(**body) as stream:
                return stream.get_final_response()

        def outcome(create):
            first = create(input=question, tool_choice={"type": "function", "name": "Weather"}, **options)
            (call,) = first.output
            result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is sunny."}
            final = options | {"previous_response_id": first.id, "tool_choice": "none"}
            second = create(input=[result], text_format=Report, **final)
            assert responses.retrieve(second.id).output_text == second.output_text
            responses.delete(second.id)
            return {"asked": [call.parsed_arguments.city], "output": second.output_parsed.model_dump()}

        return [outcome(responses.parse), outcome(streamed)]

    assert clients.run(run, smollm.url, QUESTION) == WHOLE_AND_STREAMED


def test_anthropics_package(smollm):
    def run(url, question):
        from typing import Literal

        import anthropic
        from pydantic import BaseModel

        class Weather(BaseModel):
            city: Literal["Paris", "Lima"]

        class Report(BaseModel):
            sky: Literal["sunny", "rainy"]

        messages = anthropic.Anthropic(base_url=url, api_key="-").messages
        shared = {"model": "tgi", "tools": [{"name": "weather", "input_schema": Weather.model_json_schema()}]}
        options = shared | {"max_tokens": 60, "extra_body": {"temperature": 0}}

        def streamed(**body):
            with messages.stream(**body) as stream:
                return stream.get_final_message()

        def outcome(create):
            history = [{"role": "user", "content": question}]
            first = create(messages=history, tool_choice={"type": "tool", "name": "weather"}, **options)
            counted = messages.count_tokens(messages=history, **shared).input_tokens
            assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
            (call,) = first.content
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is sunny."}
            history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
            second = create(messages=history, output_format=Report, tool_choice={"type": "none"}, **options)
            assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
            return {"asked": [call.input["city"]], "output": second.parsed_output.model_dump()}

        return [outcome(messages.parse), outcome(streamed)]

    assert clients.run(run, smollm.url, QUESTION) == WHOLE_AND_STREAMED


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"top_logprobs": 1, "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        (RESPONSES, {"reasoning": {"summary": "auto"}, "max_output_tokens": 90}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}),
    ],
)
async def test_every_event_of_a_model_that_reasons_fits_the_packages_type(tmp_path, path, fields):
    """The packages do not check what they receive. The shard is scripted, since no small checkpoint reasons."""

    def validate(path, events):
        import anthropic
        import openai.types.responses
        from pydantic import TypeAdapter

        kinds = openai.types.responses.ResponseStreamEvent, anthropic.types.RawMessageStreamEvent
        return len(TypeAdapter(list[kinds[path.endswith("messages")]]).validate_python(events))

    async with reasoner(tmp_path) as wire:
        events = named_events(await wire.post(path, Agent(path, "Be brief.", QUESTION, stream=True, **fields).body))

    assert clients.run(validate, path, events) > 10
