"""Range checks of a request's parameters, in TGI's order and wording, and their conversion to protobuf messages."""

import math
import secrets
from collections.abc import Iterable
from typing import NoReturn

from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.errors import InvalidRequest, Phrase
from shardline_router.core.limits import Limits
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Request
from shardline_router.core.sampling import FILTERS, PARAMETERS, Sampling
from shardline_router.text.tokenizer import Tokenizer

# The protocol has 32-bit floats, in which zero means off. Values are clamped to these magnitudes, so that none rounds
# to zero or overflows a logit. A value beyond them would choose the same tokens.
_TINY, _HUGE = 1e-30, 1e30
LONGEST_SALT = 1024
MOST_BAD_WORDS, LONGEST_BAD_WORD = 1024, 128
LONGEST_STOP = 4096  # Text that may yet become a stop string is searched again with every token.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so the seeds of a request's choices all differ

# In TGI's order, so that a request with several bad values gets TGI's error. Other parameters are checked after these.
_CHECKED_FIRST = (
    "temperature",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "top_p",
    "min_p",
    "typical_p",
)


def _refuse(param: str, rule: str) -> NoReturn:
    raise InvalidRequest(Phrase("{" + param + "} {}", rule), param)


def _require(holds: bool, param: str, rule: str) -> None:
    if not holds:
        _refuse(param, rule)


def set_by(flag: str) -> str:
    """A suffix for an error message that names the flag. It comes after TGI's wording, which clients match on."""
    return f" (the server's {flag} sets this limit)"


def check_best_of(best_of: int, most: int) -> None:
    flag = set_by("--max-best-of")
    _require(best_of == 1 or most > 1, "best_of", f"!= 1 is not allowed for this endpoint{flag}")
    _require(0 < best_of <= most, "best_of", f"must be > 0 and <= {most}. Given: {best_of}{flag}")


def check_alternatives(param: str, count: int, most: int) -> None:
    _require(0 <= count <= most, param, f"must be >= 0 and <= {most}. Given: {count}{set_by('--max-top-n-tokens')}")


def check_parameters(request: Request, settings: RouterSettings, limits: Limits) -> None:
    """Each condition states what must hold, so that NaN fails it."""
    best_of, most = request.best_of, settings.most_answers()
    if best_of is not None:
        check_best_of(best_of, most)
    _require(0 < request.n <= most, "n", f"must be > 0 and <= {most}. Given: {request.n}{set_by('--max-best-of')}")
    _require(best_of is None or best_of >= request.n, "best_of", f"must be >= `n`. Given: {best_of} and {request.n}")
    if request.logits and request.candidates > request.n:
        _refuse("best_of", "compares logprobs, so it cannot be above `n` where --logprobs-mode asks for logits")

    _check_sampling(request.sampling)
    _require(
        request.max_new_tokens is None or request.max_new_tokens >= 0, "max_new_tokens", "must be strictly positive"
    )
    _require((request.min_new_tokens or 0) >= 0, "min_new_tokens", "must not be negative")
    _require(request.max_time is None or request.max_time > 0, "max_time", "must be strictly positive")
    budget = request.reasoning_budget
    if budget is not None:
        _require(budget.tokens >= 0, "reasoning_budget", f"must not be negative. Given: {budget.tokens}")

    _require(abs(request.priority) < 2**63, "priority", "must fit a signed integer of 64 bits")
    salt = request.cache_salt
    if salt is not None:
        _require(0 < len(salt) <= LONGEST_SALT, "cache_salt", f"must have 1 to {LONGEST_SALT} characters")

    most = settings.max_stop_sequences
    stops = len(request.stop) + len(request.stop_token_ids)
    rule = f"supports up to {most} stop sequences. Given: {stops}{set_by('--max-stop-sequences')}"
    _require(stops <= most, "stop", rule)
    longest = max(map(len, [*request.stop, *request.stop_token_ids]), default=0)
    _require(longest <= LONGEST_STOP, "stop", f"entries may have {LONGEST_STOP} characters or ids. Given: {longest}")
    for count in (request.top_n_tokens, request.prompt_top_n_tokens):
        check_alternatives("top_n_tokens", count, settings.most_alternatives())
    _require(len(request.prompt) > 0, "prompt", "cannot be empty")
    if request.truncate is not None:
        most = limits.max_input_tokens
        rule = (
            f"must be strictly positive and less than {most}. Given: {request.truncate}{set_by('--max-input-tokens')}"
        )
        _require(0 < request.truncate <= most, "truncate", rule)
    _check_constraints(request, settings)


def _check_constraints(request: Request, settings: RouterSettings) -> None:
    if request.grammar is not None and settings.disable_grammar_support:
        raise InvalidRequest("grammar is not supported (the server has --disable-grammar-support)", "grammar")
    words = request.bad_words
    _require(len(words) <= MOST_BAD_WORDS, "bad_words", f"may have {MOST_BAD_WORDS} entries. Given: {len(words)}")
    rule = f"entries must have 1 to {LONGEST_BAD_WORD} characters"
    _require(all(0 < len(word) <= LONGEST_BAD_WORD for word in words), "bad_words", rule)
    for param in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"):
        size = getattr(request, param) or 0
        _require(size >= 0, param, "must not be negative")
        _require(not size or request.grammar is None, param, "cannot be used with a grammar")
    if request.grammar is not None:  # Like an n-gram ban, a forced token could take the answer outside its grammar.
        _require(request.forced_bos_token_id is None, "forced_bos_token_id", "cannot be used with a grammar")
        _require(request.forced_eos_token_id is None, "forced_eos_token_id", "cannot be used with a grammar")


def _check_sampling(sampling: Sampling) -> None:
    broken_rules = {}
    for parameter in PARAMETERS:
        value = getattr(sampling, parameter.name)
        if value != parameter.off and not parameter.is_valid(value):
            broken_rules[parameter.name] = parameter.rule
    for name in (*_CHECKED_FIRST, *broken_rules):
        if name in broken_rules:
            _refuse(name, broken_rules[name])


def check_token_ids(request: Request, vocab_size: int) -> None:
    """The lists may be long, so this belongs off the event loop."""
    lists: list[tuple[str, Iterable[int]]] = [
        ("prompt", Parts.of(request.prompt).token_ids),
        ("continuation", request.continuation),
        ("prediction", () if isinstance(request.prediction, str) else request.prediction),
        ("logit_bias", request.sampling.logit_bias),
        ("allowed_token_ids", request.allowed_token_ids),
        ("eos_token_ids", request.eos_token_ids),
        ("extra_eos_token_ids", request.extra_eos_token_ids),
        ("forced_bos_token_id", [request.forced_bos_token_id or 0]),
        ("forced_eos_token_id", [request.forced_eos_token_id or 0]),
        *(("stop", run) for run in request.stop_token_ids),
    ]
    for param, token_ids in lists:
        for token_id in token_ids:
            if not 0 <= token_id < vocab_size:
                _refuse(param, f"token ids must be >= 0 and < {vocab_size}. Given: {token_id}")
    for bias in request.sampling.logit_bias.values():
        if not -100 <= bias <= 100:
            _refuse("logit_bias", f"values must be >= -100 and <= 100. Given: {bias}")


def to_sampling(sampling: Sampling, settings: RouterSettings, vocab_size: int) -> pb.Sampling:
    """Parameters that are off stay zero in the message, as do the filters and the seed of a greedy request."""
    message = pb.Sampling(
        relative_frequency=sampling.relative_frequency,
        repetition_skips_prompt=sampling.repetition_skips_prompt,
        counts_skip_prompt=sampling.counts_skip_prompt,
    )
    if sampling.logit_bias:
        message.logit_bias.token_ids.extend(list(sampling.logit_bias))
        message.logit_bias.values.extend(list(sampling.logit_bias.values()))
    is_greedy = sampling.temperature == 0
    values = sampling.enabled()
    if values.get("top_k", 0) >= vocab_size:  # It removes nothing, and may not fit in 32 bits.
        del values["top_k"]
    for name, value in values.items():
        if is_greedy and name in FILTERS:
            continue
        if isinstance(value, float):
            value = math.copysign(min(max(abs(value), _TINY), _HUGE), value)
        setattr(message, name, value)
    if not is_greedy:
        message.seed = _random_seed() if sampling.seed is None else sampling.seed % 2**64
    if sampling.watermark:
        message.watermark.gamma = settings.watermark_gamma
        message.watermark.delta = settings.watermark_delta
    return message


def choice_seed(sampling: Sampling, first_seed: int, index: int) -> int:
    """Derive the seed of choice `index` from the request's. Choice 0 gets the same answer as with `n=1`."""
    if index and sampling.seed is None:
        return _random_seed()
    return (first_seed + index * _SEED_STRIDE) % 2**64


def _random_seed() -> int:
    # JavaScript reads integers exactly only up to 53 bits, and a client must be able to send the seed back.
    return secrets.randbits(53)


def to_constraint(
    request: Request, tokenizer: Tokenizer, vocab_size: int, prompt_length: int, max_new_tokens: int
) -> pb.Constraint:
    """The constraint without its grammar, which is compiled later. `prompt_length` counts only decoder tokens."""
    longest_ngram = prompt_length + max_new_tokens + 1  # A larger size bans nothing, and may not fit in 32 bits.
    words = _tokenize_bad_words(request.bad_words, tokenizer)
    constraint = pb.Constraint(
        allowed_token_ids=sorted(set(request.allowed_token_ids)),
        no_repeat_ngram_size=min(request.no_repeat_ngram_size or 0, longest_ngram),
        encoder_no_repeat_ngram_size=min(request.encoder_no_repeat_ngram_size or 0, longest_ngram),
        bad_words=[pb.BadWord(ids=ids) for ids in words if ids and max(ids) < vocab_size],
        grammar_prefix=request.grammar_prefix if request.grammar else "",
    )
    if request.forced_bos_token_id is not None and prompt_length == 1:
        constraint.forced_tokens[0] = request.forced_bos_token_id
    if request.forced_eos_token_id is not None and max_new_tokens:
        constraint.forced_tokens[max_new_tokens - 1] = request.forced_eos_token_id
    return constraint


def _tokenize_bad_words(words: Iterable[str], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Tokenize each word twice, since it has other tokens at the start of a text than after a space."""
    sequences = set()
    for word in words:
        bare = word if word.isspace() else word.lstrip()
        for text in (bare, " " + bare):
            sequences.add(tuple(tokenizer.encode(text, add_special_tokens=False)))
    return sorted(sequences)
