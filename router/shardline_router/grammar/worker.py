"""The process behind `grammar.GrammarChecker`: a grammar on each line of its input, a verdict on each of its output."""

import json
import resource
import signal
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardline_common.vocabulary import grammar_tokenizer

MAX_MESSAGE_CHARACTERS = 400
MAX_WARNINGS = 20
MAX_EXTRA_BYTES = 1 << 30


def judge(tokenizer: LLTokenizer, grammar: str) -> dict[str, object]:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    warnings = [warning[:100] for warning in matcher.get_grammar_warnings()[:MAX_WARNINGS]]
    if not matcher.is_error():
        matcher.compute_bitmask()  # Some limits are only met by the first mask.
    # A grammar that allows no token is not at fault: its answer is empty.
    error = "" if "NoExtensionBias" in matcher.get_error() else matcher.get_error()
    # What follows the message is a quotation of the Lark text, which the client may never have seen.
    message = error.split("\n   1 | ")[0].strip()
    return {"error": message[:MAX_MESSAGE_CHARACTERS], "warnings": warnings}


def limit_memory() -> None:
    """Make a runaway compilation abort this process before the kernel picks a shard to kill."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and ceiling == resource.RLIM_INFINITY:
        with open("/proc/self/statm") as status:
            data = int(status.read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (data + MAX_EXTRA_BYTES, ceiling))


def main(tokenizer_path: str, vocab_size: str, seconds: str) -> None:
    tokenizer = grammar_tokenizer(tokenizer_path, int(vocab_size))
    limit_memory()
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, float(seconds))  # Unhandled, the signal ends the process.
        verdict = judge(tokenizer, line.strip())
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
