"""Chat templates render as they do in transformers, and cannot leave their sandbox."""

import json
from datetime import datetime

import pytest
from transformers import PreTrainedTokenizerFast

from shardline_router.chat.template import ChatTemplate, TemplateError
from tests.router.chat.chat_families import FAMILIES, Family

TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "<żółw> & 'co'", "parameters": {"z": 1, "a": 2}}}
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"b": "é<", "a": [1, None]}}}
TALK = [
    {"role": "user", "content": " Hi <b>\n"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "海龟?"},
]
LOOP = [
    *TALK,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "7", "tool_call_id": "abcdefghi"},
]
FEATURES = """\
  {% set state = namespace(seen=0) %}
  {% for message in messages %}
    {% if loop.index == 2 %}{% continue %}{% elif loop.index == 4 %}{% break %}{% endif %}
    {% set state.seen = state.seen + 1 %}
    {% generation %}{% set inner = 1 %}{{ message.content.strip().upper() }}{% endgeneration %}
    {{ inner }}{{ message | tojson(indent=1, sort_keys=true) }}{{ message | tojson(ensure_ascii=true) }}
  {% endfor %}
{{ state.seen }} {{ documents }} {{ tools is none }} {{ dict(a=1) }} {{ eos_token }} {{ bos_token }} {{ mood }}
"""


def both(family, directory):
    family.write(directory)
    return ChatTemplate.load(str(directory)), PreTrainedTokenizerFast.from_pretrained(directory)


@pytest.mark.parametrize("name", ["plain", "hermes", "reasoning", "llama", "mistral", "mistral args", "features"])
def test_rendering_equals_transformers(tmp_path, name):
    ours, theirs = both(FAMILIES.get(name, Family(FEATURES)), tmp_path)
    for messages, tools in [(TALK, None), (LOOP, TOOLS)]:
        for variables in [{}, {"enable_thinking": False, "mood": "calm", "eos_token": "!"}]:
            expected = theirs.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True, **variables
            )
            assert ours.render(messages, tools=tools, variables=variables) == expected


@pytest.mark.parametrize("name", ["plain", "strict", "llama"])
def test_a_final_message_is_continued_as_in_transformers(tmp_path, name):
    ours, theirs = both(FAMILIES[name], tmp_path)
    messages = [{"role": "user", "content": "end"}, {"role": "assistant", "content": "end"}]
    expected = theirs.apply_chat_template(messages, tokenize=False, continue_final_message=True)

    assert ours.render(messages, continue_final_message=True) == expected
    messages[-1]["content"] += " \n"
    assert ours.render(messages, continue_final_message=True) == expected


def test_templates_know_the_date():
    assert ChatTemplate({"default": "{{ strftime_now('%Y') }}"}, {}).render(TALK) == str(datetime.now().year)


def test_templates_are_found_wherever_checkpoints_keep_them(tmp_path):
    def loaded(config=None, **options):
        return ChatTemplate.load(str(tmp_path), config).render(TALK, **options)

    with pytest.raises(TemplateError, match="no chat template"):
        loaded()
    (tmp_path / "processor_config.json").write_text('{"chat_template": "processor"}')
    assert loaded() == "processor"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ bos_token }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named, "bos_token": {"content": "B"}}))
    assert (loaded(), loaded(tools=TOOLS)) == ("B", "tools")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "json"}')
    assert loaded() == "json"
    (tmp_path / "chat_template.jinja").write_text("jinja {{ bos_token }}")
    assert loaded() == "jinja B"
    (tmp_path / "own.json").write_text('{"chat_template": "own {{ bos_token }}", "bos_token": "O"}')
    assert loaded(str(tmp_path / "own.json")) == "own O"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "may not set"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{% if %}", "does not compile"),
    ],
)
def test_a_template_that_fails_or_reaches_out_is_an_error(source, cause):
    with pytest.raises(TemplateError, match=cause):
        ChatTemplate({"default": source}, {}).render(TALK)
