"""The sampling parameters: how a request holds them, and the one table that describes them.

The fields of every dialect's body, the OpenAPI document, the range checks, the checkpoint's defaults, the message to
the shards and the log line are all derived from `PARAMETERS`. To add a parameter, use the same name for:

1. a field of `Sampling` in generate.proto, where zero means off;
2. a field of `Sampling`, a key of `SamplingKeywords` and a row of `PARAMETERS`, all in this file;
3. a logits processor in the shard's sampling/processors.py;
4. a field of `GenerationConfig`, if checkpoints can set its default.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from typing_extensions import TypedDict  # pydantic cannot read typing.TypedDict on Python 3.11.


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The defaults are greedy decoding with everything off. Admission checks the ranges."""

    temperature: float = 0.0
    """0 is greedy, and then the seed and the filters have no effect."""
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    typical_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0

    seed: int | None = None
    """Taken modulo 2**64; random if absent. Further choices of the request derive theirs from it."""
    relative_frequency: bool = False
    """Divide counts by the number of tokens counted, as TGI does."""
    repetition_skips_prompt: bool = False
    counts_skip_prompt: bool = False
    """Count only the output for the frequency and presence penalties, as OpenAI does."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark: bool = False

    left_out: frozenset[str] = frozenset()
    """The parameters that the client did not set. The checkpoint's default, if there is one, replaces their values."""

    def enabled(self) -> dict[str, float]:
        """The parameters of the table that are not off, by name."""
        values = {}
        for parameter in PARAMETERS:
            value = getattr(self, parameter.name)
            if value != parameter.off:
                values[parameter.name] = value
        return values


class SamplingKeywords(TypedDict, total=False):
    """The table's parameters as keywords of `shardline.LLM`, written out so that editors and type checkers see them."""

    temperature: float
    top_p: float | None
    top_k: int | None
    min_p: float | None
    typical_p: float | None
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float


class ParameterKind(Enum):
    TEMPERATURE = auto()
    FILTER = auto()
    """Removes unlikely tokens. Greedy decoding ignores it, and in most dialects setting it turns sampling on."""
    PENALTY = auto()
    """Changes logits, and so applies to greedy decoding too."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DialectSpelling:
    """How one dialect departs from a parameter's row. Only compatibility with another server calls for one."""

    default: float | None = None
    """For a body without the field. By default the parameter is off."""
    also_off: tuple[float, ...] = ()
    """Special values that turn the parameter off."""
    bounds: Mapping[str, float] = field(default_factory=dict)
    """Pydantic's `ge`, `gt` and `le`. They are checked as the body is read, before the row's own range."""
    note: str = ""
    """Added to the description."""
    checkpoint_default: bool = True
    """Whether the checkpoint's generation config replaces the default, in a dialect that reads that config."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Parameter:
    name: str
    """The same in every dialect, in `Sampling`, in generate.proto and in the generation config."""
    kind: ParameterKind
    description: str
    """For the OpenAPI document."""
    value_type: type[int] | type[float] = float
    off: float | None
    """The value that has no effect, and the field's default in `Sampling`."""
    is_valid: Callable[[float], bool]
    """Written as what must hold, so that NaN fails. For an integer, it must also bound the value to the proto's."""
    rule: str
    """The error message for an invalid value, after the parameter's name. Clients match on TGI's wording."""

    openai: DialectSpelling = DialectSpelling()
    """Also for Anthropic's Messages."""
    tgi: DialectSpelling = DialectSpelling()
    lightllm: DialectSpelling = DialectSpelling()
    bloom: DialectSpelling = DialectSpelling()
    ollama: DialectSpelling = DialectSpelling()


PARAMETERS = (
    Parameter(
        name="temperature",
        kind=ParameterKind.TEMPERATURE,
        description="Divides the logits before sampling. 0 is greedy, whatever else is set.",
        off=0.0,
        is_valid=lambda temperature: 0 <= temperature < math.inf,
        rule="must be strictly positive",
        openai=DialectSpelling(default=1.0, bounds={"ge": 0}),
        tgi=DialectSpelling(default=1.0),
        lightllm=DialectSpelling(default=1.0),
        bloom=DialectSpelling(default=1.0),
        ollama=DialectSpelling(default=0.8),
    ),
    Parameter(
        name="top_p",
        kind=ParameterKind.FILTER,
        description="Keep the most likely tokens until their probabilities add up to this. 1 is off.",
        off=1.0,
        is_valid=lambda mass: 0 < mass <= 1,
        rule="must be > 0.0 and < 1.0",
        openai=DialectSpelling(also_off=(0,), bounds={"ge": 0, "le": 1}, note="0 is greedy."),
        ollama=DialectSpelling(default=0.9, also_off=(0,), note="0 is greedy."),
    ),
    Parameter(
        name="top_k",
        kind=ParameterKind.FILTER,
        description="Keep this many of the most likely tokens.",
        value_type=int,
        off=None,
        is_valid=lambda count: count > 0,  # Admission turns it off if it covers the vocabulary.
        rule="must be strictly positive",
        openai=DialectSpelling(default=0, also_off=(0, -1), bounds={"ge": -1}, note="0 and -1 are off."),
        tgi=DialectSpelling(also_off=(-1,), note="-1 is off."),
        lightllm=DialectSpelling(default=-1, also_off=(0, -1), note="0 and -1 are off."),
        bloom=DialectSpelling(default=50, also_off=(0, -1), note="0 and -1 are off."),
        ollama=DialectSpelling(default=40, also_off=(0, -1), note="0 and -1 are off."),
    ),
    Parameter(
        name="min_p",
        kind=ParameterKind.FILTER,
        description="Drop the tokens whose probability is below this fraction of the best token's. 0 is off.",
        off=0.0,
        is_valid=lambda fraction: 0 <= fraction <= 1,
        rule="must be >= 0.0 and <= 1.0",
        openai=DialectSpelling(bounds={"ge": 0, "le": 1}),
        lightllm=DialectSpelling(checkpoint_default=False),
        bloom=DialectSpelling(checkpoint_default=False),
    ),
    Parameter(
        name="typical_p",
        kind=ParameterKind.FILTER,
        description="The probability mass that locally typical sampling keeps. 1 is off.",
        off=1.0,
        is_valid=lambda mass: 0 < mass <= 1,
        rule="must be > 0.0 and < 1.0",
        openai=DialectSpelling(bounds={"gt": 0, "le": 1}),
        lightllm=DialectSpelling(checkpoint_default=False),
    ),
    Parameter(
        name="frequency_penalty",
        kind=ParameterKind.PENALTY,
        description="Subtracted from a token's logit for each time that the token has occurred. 0 is off.",
        off=0.0,
        is_valid=lambda penalty: -2 <= penalty <= 2,
        rule="must be >= -2.0 and <= 2.0",
        tgi=DialectSpelling(note="As in TGI, the count is divided by the number of tokens counted."),
        bloom=DialectSpelling(checkpoint_default=False),
    ),
    Parameter(
        name="presence_penalty",
        kind=ParameterKind.PENALTY,
        description="Subtracted once from the logit of each token that has occurred. 0 is off.",
        off=0.0,
        is_valid=lambda penalty: -2 <= penalty <= 2,
        rule="must be >= -2.0 and <= 2.0",
        bloom=DialectSpelling(checkpoint_default=False),
    ),
    Parameter(
        name="repetition_penalty",
        kind=ParameterKind.PENALTY,
        description="Divides the logit of each token that has occurred, or multiplies it if negative. 1 is off.",
        off=1.0,
        is_valid=lambda penalty: 0 < penalty < math.inf,
        rule="must be strictly positive",
    ),
)

NAMES = frozenset(parameter.name for parameter in PARAMETERS)
FILTERS = frozenset(parameter.name for parameter in PARAMETERS if parameter.kind is ParameterKind.FILTER)
