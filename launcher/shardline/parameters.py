"""The keyword arguments of `LLM.generate` and `LLM.chat`, and their conversion to a `Request`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from shardline_common.settings import Options
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Choices, Grammar, JsonSchema, Lark, Regex, Request
from shardline_router.core.sampling import FILTERS, NAMES, Sampling, SamplingKeywords
from shardline_router.http.body import check


@with_config(ConfigDict(allow_inf_nan=False))
class Parameters(SamplingKeywords, total=False):
    """With no temperature, filter or penalty, tokens are chosen as the checkpoint recommends, or else greedily.

    The checkpoint's generation config also has the defaults of the lengths and constraints.
    """

    max_new_tokens: int | None
    max_tokens: int | None
    """OpenAI's and vLLM's name for `max_new_tokens`."""
    min_new_tokens: int
    stop: str | list[str]
    """The text ends before the first of these."""
    stop_token_ids: list[int]
    """Each ends the answer as EOS does."""
    ignore_eos: bool
    n: int
    best_of: int | None

    do_sample: bool
    """Sample at temperature 1 unless another is given. A filter, such as `top_k`, `top_p` or `min_p`, implies it."""
    seed: int | None
    logit_bias: Mapping[int, float]
    no_repeat_ngram_size: int
    bad_words: list[str]
    forced_bos_token_id: int | None

    json_schema: Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    lark: str | None

    top_n_tokens: int
    prompt_logprobs: bool
    prompt_top_n_tokens: int
    """Alternatives for each token of the prompt. It implies `prompt_logprobs`."""
    return_routed_experts: bool
    routed_experts_prompt_start: int
    truncate: int | None
    add_special_tokens: bool
    skip_special_tokens: bool
    adapter_id: str | None
    cache_salt: str | None
    priority: int


_SCHEMA: TypeAdapter[Any] = TypeAdapter(Parameters)
_GRAMMARS: dict[str, type[Grammar]] = {"json_schema": JsonSchema, "regex": Regex, "choices": Choices, "lark": Lark}
_SAMPLING_FIELDS = {entry.name for entry in fields(Sampling)}


def base_request(parameters: Parameters, options: Options) -> Request:
    """The request without its prompt. The service checks the ranges."""
    unknown = sorted(parameters.keys() - Parameters.__annotations__.keys())
    if unknown:
        raise TypeError(f"there is no parameter {unknown[0]!r}; there are {', '.join(Parameters.__annotations__)}")
    given = {name: value for name, value in check(dict(parameters), _SCHEMA).items() if value is not None}
    if "max_tokens" in given:
        if "max_new_tokens" in given:
            raise InvalidRequest("`max_tokens` is another name of `max_new_tokens`; give only one", "max_tokens")
        given["max_new_tokens"] = given.pop("max_tokens")
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    given["extra_eos_token_ids"] = given.pop("stop_token_ids", ())
    if given.get("prompt_top_n_tokens"):
        given["prompt_logprobs"] = True
    routes_from = given.pop("routed_experts_prompt_start", 0)
    if given.pop("return_routed_experts", options.enable_return_routed_experts):
        given["routes_from"] = routes_from
    sampling, grammar = _take_sampling(given), _take_grammar(given)
    request = Request(
        prompt="", sampling=sampling, grammar=grammar, cut_stop=True, keep_aborted=True, prompt_ranks=True, **given
    )
    return request.with_logprobs_mode(options.logprobs_mode)


def _take_sampling(given: dict[str, Any]) -> Sampling:
    """Remove the sampling keywords from `given`."""
    values = {name: given.pop(name) for name in _SAMPLING_FIELDS & given.keys()}
    do_sample = given.pop("do_sample", None)
    if do_sample is None and NAMES.isdisjoint(values):
        return Sampling(**values, counts_skip_prompt=True, left_out=NAMES)
    if do_sample is None:
        do_sample = not FILTERS.isdisjoint(values)
    if do_sample:
        values.setdefault("temperature", 1.0)
    return Sampling(**values, counts_skip_prompt=True)


def _take_grammar(given: dict[str, Any]) -> Grammar | None:
    """Remove the grammar's keyword from `given`."""
    names = [name for name in _GRAMMARS if name in given]
    if not names:
        return None
    if len(names) > 1:
        raise InvalidRequest(f"give only one of `{names[0]}` and `{names[1]}`", names[1])
    grammar_type = _GRAMMARS[names[0]]
    return grammar_type(given.pop(names[0]))
