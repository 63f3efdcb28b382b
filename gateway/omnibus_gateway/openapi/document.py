"""Completes Litestar's OpenAPI document with the request bodies, the examples and the key."""

import copy
from collections.abc import Iterator
from typing import Any

from litestar import Litestar
from litestar.handlers import HTTPRouteHandler
from litestar.routes import HTTPRoute
from pydantic import BaseModel

from omnibus_gateway.openapi.examples import USAGES, Usage

Schema = dict[str, Any]

_KEY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "One of the keys of `--api-key`. A gateway that has none needs none.",
}


def build_document(app: Litestar) -> Schema:
    """This blocks, so call it on a thread."""
    document: Schema = app.openapi_schema.to_schema()
    document["components"]["securitySchemes"] = {"key": _KEY_SCHEME}
    for method, path, handler in _list_handlers(app):
        operation = document["paths"][path][method.lower()]
        operation["security"] = [] if handler.opt.get("open") else [{"key": []}]
        if body := handler.parsed_fn_signature.parameters.get("data"):
            document["components"]["schemas"] |= _describe_body(body.annotation)
        for media in operation["responses"]["200"].get("content", {}).values():
            if media["schema"].get("additionalProperties") == {}:  # The page would make up keys for it.
                del media["schema"]["additionalProperties"]
        if usage := USAGES.get(f"{method} {path}"):
            _add_usage(operation, usage)
    # The page keeps the document's order.
    order = list(dict.fromkeys(route.partition(" ")[2] for route in USAGES))
    document["paths"] = {
        path: document["paths"][path] for path in order if path in document["paths"]
    } | document["paths"]
    return document


def _list_handlers(app: Litestar) -> Iterator[tuple[str, str, HTTPRouteHandler]]:
    for route in app.routes:
        for method, (handler, _) in route.route_handler_map.items() if isinstance(route, HTTPRoute) else ():
            if handler.resolve_include_in_schema():
                yield method, route.path_format, handler


def _describe_body(model: type[BaseModel]) -> dict[str, Schema]:
    """Take the schemas from pydantic. Litestar's lose limits and choices, and call some objects arrays."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    return {**schema.pop("$defs", {}), model.__name__: schema}


def _add_usage(operation: Schema, usage: Usage) -> None:
    operation["tags"] = [usage.section]
    if usage.note:
        operation["description"] = usage.note
    for parameter in operation.get("parameters", ()):
        parameter["schema"] = _without_null(parameter["schema"])
        if parameter["name"] in usage.values:
            parameter["example"] = usage.values[parameter["name"]]
    if usage.bodies:
        examples = {title: {"value": body} for title, body in usage.bodies.items()}
        operation["requestBody"]["content"]["application/json"]["examples"] = examples
    if usage.form:
        form = _describe_form(usage.form, usage)
        operation["requestBody"] = {"required": True, "content": {"multipart/form-data": form}}


def _describe_form(model: type[BaseModel], usage: Usage) -> Schema:
    schema = model.model_json_schema()
    fields = {
        name: _without_null(each)
        for name, each in schema["properties"].items()
        if name not in usage.hidden_fields
    }
    encoding: dict[str, Schema] = {}
    for name, each in fields.items():
        if each.get("format") == "binary":
            each["contentMediaType"] = "application/octet-stream"
        elif each["type"] == "array" and each["items"]["type"] == "string":
            encoding[name] = {"style": "form", "explode": True}  # Each item is a part of its own.
        else:
            if each["type"] == "array":
                fields[name] = each = {"type": "string", "description": "A list of numbers, as JSON."}
                encoding[name] = {"contentType": "application/json"}
            # Swagger UI would fill a field that has no example with the word "string".
            each["examples"] = [usage.values.get(name, each.get("default", ""))]
    return {
        "schema": {"type": "object", "properties": fields, "required": schema["required"]},
        "encoding": encoding,
    }


def _without_null(schema: Schema) -> Schema:
    """A form or a query has no null, and Swagger UI shows no picker for a field that may be one."""
    schema = copy.deepcopy(schema)
    for choice in (*schema.pop("anyOf", ()), *schema.pop("oneOf", ())):
        if choice.get("type") != "null":
            schema |= choice
    if isinstance(types := schema.get("type"), list):
        (schema["type"],) = set(types) - {"null"}
    if "enum" in schema:
        schema["enum"] = [value for value in schema["enum"] if value is not None]
    return {key: value for key, value in schema.items() if value is not None}
