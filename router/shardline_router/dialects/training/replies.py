"""What the control routes answer."""

from typing import Any

from shardline_router.core.errors import InvalidRequest
from shardline_router.http.encoding import JsonObject
from shardline_router.http.errors import NATIVE_ERRORS, ApiError, ErrorFormat, ErrorKind, ErrorReply, with_statuses


class Outcome(JsonObject):
    success: bool
    message: str


class UpdateOutcome(Outcome):
    weight_version: str


class Status(JsonObject):
    status: str


class IsPaused(JsonObject):
    is_paused: bool


class IsSleeping(JsonObject):
    is_sleeping: bool


class WorldSize(JsonObject):
    world_size: int


class WeightInfo(JsonObject):
    weight_version: str
    fingerprint: str


class ServerInfo(JsonObject):
    vllm_config: dict[str, Any]


class ControlError(ErrorReply):
    success: bool


def done(message: str) -> Outcome:
    return {"success": True, "message": message}


def updated(weight_version: str) -> UpdateOutcome:
    return {**done(f"The weights have the version {weight_version}."), "weight_version": weight_version}


def _error_body(error: ApiError) -> dict[str, Any]:
    """SGLang's clients read `success` and `message`, and vLLM's read `error`."""
    return {**NATIVE_ERRORS.body(error), "success": False}


ERRORS = ErrorFormat(
    ControlError, _error_body, with_statuses({424: 500}) | {InvalidRequest: ErrorKind(400, "validation")}
)
