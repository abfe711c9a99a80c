"""The sampling fields of each dialect's body, and each dialect's rule for when to sample.

The fields come from the table in core/sampling.py, which also has each dialect's defaults and special values.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import Field, create_model

from shardline_common.generation_config import read_generation_config
from shardline_common.settings import RouterSettings
from shardline_router.core.sampling import FILTERS, NAMES, PARAMETERS, DialectSpelling, Parameter, Sampling
from shardline_router.http.body import Body, Integer, Number


class SamplingFields(Body):
    spellings: ClassVar[dict[str, DialectSpelling]]
    """This dialect's column of the table, by parameter name. `with_parameters` sets it."""

    def sampling_values(self) -> dict[str, Any]:
        """The table's parameters as keywords for `Sampling`, without those that a special value turns off."""
        values = {}
        for name, spelling in self.spellings.items():
            value = getattr(self, name)
            if value not in spelling.also_off:
                values[name] = value
        return values


FieldsT = TypeVar("FieldsT", bound=SamplingFields)


def with_parameters(column: Callable[[Parameter], DialectSpelling]) -> Callable[[type[FieldsT]], type[FieldsT]]:
    """A class decorator that adds one pydantic field for each row of the table, spelled as `column` says."""

    def add_fields(body: type[FieldsT]) -> type[FieldsT]:
        body.spellings = {parameter.name: column(parameter) for parameter in PARAMETERS}
        fields: dict[str, Any] = {parameter.name: _field(parameter, column(parameter)) for parameter in PARAMETERS}
        return create_model(body.__name__, __base__=body, __module__=body.__module__, **fields)

    return add_fields


def _field(parameter: Parameter, spelling: DialectSpelling) -> tuple[Any, Any]:
    """The annotation and the default of one field, as `create_model` takes them."""
    bounds: dict[str, Any] = dict(spelling.bounds)
    annotation: Any = Annotated[Number, Field(**bounds)]
    if parameter.value_type is int:
        annotation = Annotated[Integer, Field(**bounds)]
    default = parameter.off if spelling.default is None else spelling.default
    if default is None:
        annotation = annotation | None
    return annotation, Field(default, description=f"{parameter.description} {spelling.note}".strip())


@with_parameters(lambda parameter: parameter.openai)
class _OpenAiParameters(SamplingFields):
    """A class of its own, so that errors name these fields before `seed`."""


class OpenAiSampling(_OpenAiParameters):
    """For OpenAI's and Anthropic's routes. They sample by default, and the checkpoint's defaults replace these."""

    seed: Integer | None = None

    def to_sampling(self) -> Sampling:
        values = self.sampling_values()
        left_out = NAMES - self.model_fields_set
        if "top_p" not in values:  # It was 0, which keeps only the best token.
            values["temperature"] = 0.0
            left_out -= {"temperature"}
        return Sampling(**values, seed=self.seed, counts_skip_prompt=True, left_out=left_out)


@with_parameters(lambda parameter: parameter.ollama)
class OllamaSampling(OpenAiSampling):
    """The same rules with Ollama's defaults. The checkpoint's replace them, as a Modelfile's would."""


@with_parameters(lambda parameter: parameter.tgi)
class TgiSampling(SamplingFields):
    """For TGI's routes, which take no sampling defaults from the checkpoint."""

    seed: Integer | None = None
    """Repeats a sampled answer."""
    do_sample: bool = False
    """Sampling is also turned on by a `temperature` other than 1, or by a filter such as `top_k` or `top_p`."""
    input_penalty: bool = True
    """Whether the penalties count the prompt."""
    watermark: bool = False

    def to_sampling(self) -> Sampling:
        values = self.sampling_values()
        has_filter = not FILTERS.isdisjoint(Sampling(**values).enabled())
        if not self.do_sample and values["temperature"] == 1 and not has_filter:
            values["temperature"] = 0.0
        return Sampling(
            **values,
            seed=self.seed,
            relative_frequency=True,
            repetition_skips_prompt=not self.input_penalty,
            counts_skip_prompt=not self.input_penalty,
            watermark=self.watermark,
        )

    def asks_to_sample(self) -> bool:
        """TGI's test for `best_of`, in which a temperature or a filter counts even at its neutral value."""
        if self.sampling_values()["temperature"] == 0:
            return False
        return self.do_sample or not self.model_fields_set.isdisjoint({"temperature", *FILTERS})


class DoSampleFields(SamplingFields):
    """Sampling as in transformers: only `do_sample` turns it on, and the checkpoint has its default too."""

    do_sample: bool = False
    """False is greedy, whatever else is set. The model's `generation_config.json` has the sampling defaults."""
    seed: Integer | None = None
    """Repeats a sampled answer."""

    def with_checkpoint_defaults(self, settings: RouterSettings) -> Self:
        """Fill the fields that the client left out. Admission cannot, since `Sampling` has no `do_sample`."""
        if settings.ignore_generation_config:
            return self
        names = {name for name, spelling in self.spellings.items() if spelling.checkpoint_default}
        left_out = {"do_sample", *names} - self.model_fields_set
        defaults = _checkpoint_defaults(settings.model_path)
        return self.model_copy(update={name: defaults[name] for name in left_out if name in defaults})

    def sampling_values(self) -> dict[str, Any]:
        values = super().sampling_values()
        if not self.do_sample:  # Then the temperature and the filters are not even checked.
            for name in ("temperature", *FILTERS):
                values.pop(name, None)
        return values


@cache
def _checkpoint_defaults(model_path: str) -> dict[str, Any]:
    config, _ = read_generation_config(model_path)
    return config.model_dump(include={"do_sample", *NAMES}, exclude_none=True)


@with_parameters(lambda parameter: parameter.lightllm)
class LightSampling(DoSampleFields):
    input_penalty: bool = False
    """Whether the penalties count the prompt."""

    def to_sampling(self) -> Sampling:
        return Sampling(
            **self.sampling_values(),
            seed=self.seed,
            repetition_skips_prompt=not self.input_penalty,
            counts_skip_prompt=not self.input_penalty,
        )


@with_parameters(lambda parameter: parameter.bloom)
class BloomSampling(DoSampleFields):
    def to_sampling(self) -> Sampling:
        return Sampling(**self.sampling_values(), seed=self.seed)
