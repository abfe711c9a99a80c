"""Small stand-ins for families of chat models: a template in each one's manner, and a tokenizer with its markers."""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|end|>"

PLAIN = """\
{% for message in messages %}{{ '<|turn|>' + message.role + '\\n' + message.content + eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"""

# No system role, and the two others must take turns.
STRICT = """\
{% for message in messages %}
{% if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}
{{ '<|turn|>' + message.role + '\\n' + message.content | trim + eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"""

HERMES = """\
{% if tools %}<|turn|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}{{ eos_token }}{% endif %}
{% for message in messages %}
<|turn|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"""

REASONING = (
    HERMES
    + """\
{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{% if add_generation_prompt and always_think %}{{ '<think>\\n' }}{% endif %}"""
)

LLAMA_3 = """\
{% if tools is not none %}<|turn|>{{ tools | tojson(indent=2) }}{{ eos_token }}{% endif %}
{% for message in messages %}
<|turn|>{{ 'ipython' if message.role == 'tool' else message.role }}
{% if 'tool_calls' in message %}
{% if message.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set call = message.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ message.content | trim }}{% endif %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"""

_MISTRAL = """\
{% macro checked(id) %}{{ id if id | length == 9 else raise_exception('ids have nine characters') }}{% endmacro %}
{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{% for message in messages %}
{% if message.tool_calls %}CALLS{{ eos_token }}
{% elif message.role == 'tool' %}[TOOL_RESULTS]{{ checked(message.tool_call_id) }} {{ message.content }}
{% elif message.role == 'assistant' %}{{ message.content + eos_token }}
{% else %}[INST]{{ message.content }}[/INST]{% endif %}
{% endfor %}"""
MISTRAL = _MISTRAL.replace(
    "CALLS{{",
    """[TOOL_CALLS] [{% for call in message.tool_calls %}{{ (call.function | tojson)[:-1] }}, \
"id": "{{ checked(call.id) }}"}{{ '' if loop.last else ', ' }}{% endfor %}]{{""",
)
MISTRAL_ARGS = _MISTRAL.replace(
    "CALLS{{",
    """{% for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]\
{{ call.function.arguments | tojson }}{% endfor %}{{""",
)

VISION = """\
{% for message in messages %}{{ message.role | capitalize }}:{% for part in message.content %}
{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    """Single tokens that are not flagged as special."""

    def write(self, directory: Path) -> Path:
        """Write the tokenizer's files, as a checkpoint has them."""
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        # Merges that straddle the parts of a call, as those of real vocabularies do.
        sample = ['>\n{"name": "', '", "arguments": {"', '"}}\n</', "}}]", '"}}, {"', "the call", "\n\n"] * 2
        trainer = trainers.BpeTrainer(
            vocab_size=320,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            special_tokens=[END, "<|turn|>", *self.special],
            show_progress=False,
        )
        tokenizer.train_from_iterator(sample, trainer)
        tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in self.added])
        directory.mkdir(parents=True, exist_ok=True)
        tokenizer.save(str(directory / "tokenizer.json"))
        config = {"chat_template": self.template, "eos_token": END, "tokenizer_class": "PreTrainedTokenizerFast"}
        (directory / "tokenizer_config.json").write_text(json.dumps(config))
        return directory


FAMILIES = {
    "plain": Family(PLAIN),
    "strict": Family(STRICT),
    "hermes": Family(HERMES),
    "qwen": Family(HERMES, added=("<tool_call>", "</tool_call>")),
    "reasoning": Family(REASONING, added=("<tool_call>", "</tool_call>", "<think>", "</think>")),
    "reasoning in text": Family(REASONING),
    "reasoning in special tokens": Family(REASONING, special=("<think>", "</think>")),
    "llama": Family(LLAMA_3, special=("<|python_tag|>",)),
    "mistral": Family(MISTRAL, special=("[TOOL_CALLS]",)),
    "mistral args": Family(MISTRAL_ARGS, special=("[TOOL_CALLS]",), added=("[ARGS]",)),
    "vision": Family(VISION, special=("<image>",)),
}
