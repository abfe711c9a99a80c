"""Which of a server's models a call is for."""

from shardline_common.tenants import Tenant
from shardline_router.core.errors import InvalidRequest
from shardline_router.http.errors import ApiError
from shardline_router.service.models import Models
from shardline_router.service.served import ServedModel, Task, untagged

MOST_NAMES_LISTED = 50
LONGEST_QUOTED_NAME = 200
HOW_TO_CHOOSE = 'choose with `"model": "NAME"` in the body, or with `?model=NAME` after the path'


async def model_named(models: Models, name: str, tenant: Tenant) -> ServedModel:
    """The model that has this name, or an adapter of this name that the tenant may use."""
    if found := models.find(name):
        return found
    having = [model for model in models if await model.has_adapter(untagged(name), tenant)]
    if len(having) > 1:
        names = _listed([model.name for model in having])
        message = f"several models have the adapter {name[:LONGEST_QUOTED_NAME]!r}: {names}"
        raise InvalidRequest(f"{message}; choose with `?model=NAME` after the path", "model")
    if having:
        return having[0]
    usable = [each for model in models for each in model.settings.model_names]
    for model in models:
        usable += await model.adapter_names(tenant)
    message = f"There is no model {name[:LONGEST_QUOTED_NAME]!r} here; you may use {_listed(usable)}"
    raise ApiError(404, "not_found", message, "model")


def adapter_not_applied(name: str, model: ServedModel) -> InvalidRequest:
    problem = f"{name[:LONGEST_QUOTED_NAME]!r} is an adapter of {model.name}, and only a model can be named here"
    return InvalidRequest(f"{problem}; name the adapter in the route's own field, `model` or `adapter_id`", "model")


def model_for(models: Models, task: Task) -> ServedModel:
    """The only model that can do this task, for a call that names none."""
    able = [model for model in models if task in model.tasks]
    if len(able) == 1:
        return able[0]
    if able:
        problem = f"several models can {task}: {_listed([model.name for model in able])}"
    else:
        problem = f"no model here is meant to {task}; the models are {_listed([model.name for model in models])}"
    raise InvalidRequest(f"{problem}; {HOW_TO_CHOOSE}", "model")


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    text = ", ".join(names[:MOST_NAMES_LISTED])
    if len(names) > MOST_NAMES_LISTED:
        text += " and others that /v1/models lists"
    return text
