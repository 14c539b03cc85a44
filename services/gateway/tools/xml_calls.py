"""Reads a tool call as Qwen3.5 writes one: a tag for the function, and one for each argument.

It only looks like XML, since nothing is escaped. A value's type is known from its schema alone.
"""

import json
from collections.abc import Mapping
from typing import Any

from shoal.services.gateway.tools.dialects import Json

OPENING = "<function="
_AS_IN_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def read_call(text: str, schemas: Mapping[str, str]) -> tuple[str, Json]:
    """Returns the tool's name and arguments. Raises ValueError, or KeyError for an unknown tool."""
    name, inside = _split_tag(text, OPENING)
    *parameters, ending = inside.split("</parameter>")
    if ending.strip() != "</function>":
        raise ValueError("the call is not closed")
    properties, arguments = json.loads(schemas[name] or "{}").get("properties"), {}
    for key, value in (_split_tag(text, "<parameter=") for text in parameters):
        schema = properties.get(key) if isinstance(properties, dict) else None
        arguments[key] = _parse_value(value.removeprefix("\n").removesuffix("\n"), schema)
    return name, arguments


def _split_tag(text: str, opening: str) -> tuple[str, str]:
    """Returns the name in the first tag, and all that follows the tag."""
    tag, rest = text.lstrip().split(">", 1)
    if not tag.startswith(opening):
        raise ValueError(f"{opening} is missing")
    return tag.removeprefix(opening), rest


def _parse_value(text: str, schema: Any) -> Any:
    written = _AS_IN_PYTHON.get(text.strip(), text.strip())
    if _allows(schema, "string") and not (written == "null" and _allows(schema, "null")):
        return text
    try:
        return json.loads(written)
    except ValueError:
        return text


def _allows(schema: Any, kind: str) -> bool:
    """Says whether a schema, or any alternative in it, has this type."""
    if isinstance(schema, list):
        return any(_allows(option, kind) for option in schema)
    if isinstance(schema, dict):
        return _allows([schema.get(key) for key in ("type", "anyOf", "oneOf")], kind)
    return bool(schema == kind)
