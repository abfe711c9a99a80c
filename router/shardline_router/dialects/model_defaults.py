"""The sampling defaults of a checkpoint, which TGI ignores but LightLLM and transformers-bloom-inference honour."""

from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from shardline_common.model_files import read_optional_json
from shardline_router.http.body import Body

SAMPLING_FIELDS = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

BodyT = TypeVar("BodyT", bound=Body)


def with_model_defaults(body: BodyT, model_path: str) -> BodyT:
    """Fill the sampling fields that the client left out from `generation_config.json`."""
    unset = type(body).model_fields.keys() - body.model_fields_set
    return body.model_copy(update={name: value for name, value in _read(model_path).items() if name in unset})


@cache
def _read(model_path: str) -> dict[str, Any]:
    config = read_optional_json(Path(model_path, "generation_config.json"))
    return {name: config[name] for name in SAMPLING_FIELDS if isinstance(config.get(name), int | float)}
