"""The process behind `GrammarChecker`: a question on each line of its input, a verdict on each of its output."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardline_common.masks import compute_mask
from shardline_common.process.budget import GRAMMAR_BYTES, GRAMMAR_STACK_BYTES, limit_memory, limit_time, run_limited
from shardline_common.vocabulary import grammar_tokenizer
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Lark
from shardline_router.grammar.cleaning import SchemaError
from shardline_router.grammar.lark import to_llguidance
from shardline_router.grammar.loosening import loosen

MAX_MESSAGE_CHARACTERS = 400

Verdict = dict[str, Any]


def judge_grammar(tokenizer: LLTokenizer, grammar: str) -> Verdict:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    unenforced = _keywords_in(matcher.get_grammar_warnings())
    if not matcher.is_error():
        compute_mask(matcher, tokenizer)  # Some limits are only met by the first mask.
    # A grammar that allows no token is not at fault: its answer is empty.
    error = "" if "NoExtensionBias" in matcher.get_error() else matcher.get_error()
    # What follows the message is a quotation of the Lark text, which the client may never have seen.
    message = re.split(r"\n +\d+ \| ", error)[0].strip()
    return {"error": message[:MAX_MESSAGE_CHARACTERS], "unenforced": unenforced}


def judge_schema(tokenizer: LLTokenizer, schema: str, max_bytes: int, forgiving: bool, coarse: bool) -> Verdict:
    warned: list[str] = []

    def complaint_of(grammar: Lark) -> str:
        try:
            verdict = judge_grammar(tokenizer, to_llguidance(grammar, max_bytes))
        except InvalidRequest as error:
            return str(error).removeprefix("grammar is not valid: ")
        warned[:] = verdict["unenforced"]
        return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", verdict["error"])

    try:
        loosened, unenforced = loosen(json.loads(schema), complaint_of, forgiving, coarse)
    except SchemaError as error:
        return {"error": str(error)[:MAX_MESSAGE_CHARACTERS]}
    except RecursionError:
        return {"error": "it is too deeply nested to compile"}
    return {"error": "", "schema": loosened, "unenforced": sorted({*unenforced, *warned})}


def _keywords_in(warnings: Iterable[str]) -> list[str]:
    keywords = set()
    for warning in warnings:
        if warning.startswith("Unimplemented keys"):
            keywords.update(re.findall(r'"([$\w]+)"', warning))
        elif warning.startswith("Unknown format"):
            keywords.add("format")
        elif warning.startswith("min/maxProperties"):
            keywords.update(["minProperties", "maxProperties"])
        elif match := re.match(r"[a-z]+[A-Z]\w+", warning, re.ASCII):
            keywords.add(match[0])
    return sorted(keywords)


def main(tokenizer_path: str, vocab_size: str, seconds: str) -> None:
    tokenizer = grammar_tokenizer(tokenizer_path, int(vocab_size))

    def answer() -> None:
        limit_memory(GRAMMAR_BYTES)
        for line in sys.stdin:
            question = json.loads(line)
            judge = judge_schema if "schema" in question else judge_grammar
            with limit_time(float(seconds)):
                verdict = judge(tokenizer, **question)
            print(json.dumps(verdict), flush=True)

    run_limited(answer, GRAMMAR_STACK_BYTES)


if __name__ == "__main__":
    main(*sys.argv[1:])
