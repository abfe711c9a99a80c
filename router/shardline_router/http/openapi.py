"""The OpenAPI document, generated from the routes and their pydantic models."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue

from shardline_router.http.routes import Route
from shardline_router.http.sse import SSE

PATH_VARIABLE = re.compile(r"\{(\w+)(?::[^}]*)?\}")
DESCRIPTION = (
    "In every request `null` means absent. A field that is not listed is ignored, "
    "and named in the reply's `x-ignored-parameters` header. "
    "A stream whose request sends `Last-Event-ID: 0` has an id on each event, and can be resumed with the last one."
)

Schemas = dict[tuple[str, JsonSchemaMode], JsonSchemaValue]


class _PlainSchemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        # `additionalProperties: true` is the default anyway, and makes Swagger UI invent a field in its examples.
        return {key: value for key, value in super().model_schema(schema).items() if key != "additionalProperties"}


def build_document(sections: Mapping[str, Sequence[Route]], needs_key: bool) -> dict[str, Any]:
    """`sections` holds the routes by heading."""
    routes = [route for section in sections.values() for route in section]
    types = {repr(kind): kind for r in routes for kind in (r.body, r.reply, r.event, r.errors.model) if kind}
    schemas, definitions = TypeAdapter.json_schemas(
        [(name, "validation", TypeAdapter(kind)) for name, kind in types.items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_PlainSchemas,
    )
    paths: dict[str, dict[str, Any]] = {}
    for heading, section in sections.items():
        for route in section:
            operation = {"tags": [heading], **_operation(route, schemas, definitions["$defs"])}
            if needs_key and not route.open:
                operation["security"] = [{"apiKey": []}]
            paths.setdefault(PATH_VARIABLE.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    components = {"schemas": definitions["$defs"]}
    if needs_key:
        components["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "shardline", "version": version("shardline"), "description": DESCRIPTION},
        "tags": [{"name": heading} for heading in sections],
        "paths": paths,
        "components": components,
    }


def _operation(route: Route, schemas: Schemas, definitions: JsonSchemaValue) -> dict[str, Any]:
    def schema(kind: object) -> JsonSchemaValue:
        return schemas[repr(kind), "validation"]

    content: dict[str, Any] = {}
    if route.reply:
        content["application/json"] = {"schema": schema(route.reply)}
    if route.event and route.framing is SSE:
        content[SSE.content_type] = {"schema": _event_schema(schema(route.event), schema(route.errors.model))}
    elif route.event:
        content[route.framing.content_type] = {"schema": {"anyOf": [schema(route.event), schema(route.errors.model)]}}
    if route.media_type:
        content[route.media_type] = {"schema": {"type": "string"}}
    failure = {"description": "An error", "content": {"application/json": {"schema": schema(route.errors.model)}}}
    operation: dict[str, Any] = {
        "summary": route.summary,
        "responses": {"200": {"description": "Success", "content": content}, "4XX": failure, "5XX": failure},
    }
    if route.body:
        body_type = "multipart/form-data" if route.is_form else "application/json"
        body = {"schema": schema(route.body), "example": _example(schema(route.body), definitions)}
        operation["requestBody"] = {"required": True, "content": {body_type: body}}
    if names := PATH_VARIABLE.findall(route.path):
        text = {"type": "string", "minLength": 1}
        operation["parameters"] = [{"name": name, "in": "path", "required": True, "schema": text} for name in names]
    return operation


def _example(body: JsonSchemaValue, definitions: JsonSchemaValue) -> dict[str, Any]:
    """The fields that have examples. Swagger UI would fill in all the others too, with values that are refused."""
    while "properties" not in body:
        members = body.get("oneOf") or body.get("anyOf")
        body = members[0] if members else definitions[body["$ref"].rpartition("/")[2]]
    return {name: field["examples"][0] for name, field in body["properties"].items() if "examples" in field}


def _event_schema(payload: JsonSchemaValue, error: JsonSchemaValue) -> JsonSchemaValue:
    """Describe one server-sent event, whose `data` is JSON text, or the `[DONE]` that ends an OpenAI stream."""
    json_text = {"type": "string", "contentMediaType": "application/json", "contentSchema": {"anyOf": [payload, error]}}
    return {"type": "object", "properties": {"data": {"anyOf": [{"const": "[DONE]"}, json_text]}}}
