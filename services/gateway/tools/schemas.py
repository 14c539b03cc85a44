"""Reads a tool's schema, and says what it makes of a value that is written without quotes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal.proto.inference_pb2 import GenerateRequest, TokenizeRequest, Tool
from shoal.services.gateway.inputs.limits import json_object
from shoal.services.gateway.tools.partial_json import as_argument

Json = dict[str, Any]
Request = GenerateRequest | TokenizeRequest

_MOST_ALTERNATIVES = 64  # that are followed, since references can multiply them without end
_ANYTHING: Json = {}
_OF_A_STRING = ("pattern", "format", "minLength", "maxLength")
_AS_IN_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def tools_on_offer(request: Request) -> Sequence[Tool]:
    """Returns the tools that the model is told of, which are none under `tool_choice` none."""
    is_declined = isinstance(request, GenerateRequest) and request.tool_choice == "none"
    return () if is_declined else request.tools


def parameters_of(index: int, tool: Tool) -> Json:
    """Returns the schema of a tool's parameters. A tool that gives none takes no arguments."""
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return json_object(f"tools.{index}.parameters", tool.parameters)


@dataclass(frozen=True)
class ValueType:
    """What one parameter's schema allows, over all its alternatives."""

    is_any_text: bool = False
    is_some_text: bool = False  # a string of a certain pattern, format or length
    listed_texts: tuple[str, ...] = ()
    is_nullable: bool = False
    is_other: bool = False  # some value that is neither a string nor null
    is_unknown: bool = False  # the schema names no type

    @classmethod
    def of(cls, key: str, parameters: Json, most_listed: int | None = None) -> "ValueType":
        """Reads one parameter's schema. With `most_listed`, the time that takes is bounded."""
        properties = parameters.get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        listed: list[Any] = []
        kinds: list[Any] = []
        for option in _alternatives(schema, parameters):
            values = [option["const"]] if "const" in option else option.get("enum")
            if isinstance(values, list):
                listed += values[:most_listed]
                continue
            named = option.get("type")
            is_narrowed = any(keyword in option for keyword in _OF_A_STRING)
            for kind in named[:_MOST_ALTERNATIVES] if isinstance(named, list) else [named]:
                kinds.append("some text" if kind == "string" and is_narrowed else kind)
        return cls(
            is_any_text="string" in kinds,
            is_some_text="some text" in kinds,
            listed_texts=tuple(value for value in listed if isinstance(value, str)),
            is_nullable="null" in kinds or None in listed,
            is_other=any(kind not in ("string", "some text", "null") for kind in kinds)
            or any(not isinstance(value, str | None) for value in listed),
            is_unknown=None in kinds,
        )

    def as_json(self, text: str) -> str:
        """Returns the JSON that a value stands for. What is not clearly otherwise is a string."""
        written = _AS_IN_PYTHON.get(text.strip(), text.strip())
        if text in self.listed_texts:
            return to_json(text)
        if written == "null" and self.is_nullable:
            return written
        is_quoted = self.is_some_text and written.startswith('"')  # as a grammar has it written
        if not self.is_any_text and (self.is_other or is_quoted):
            return as_argument(written) or to_json(text)
        return to_json(text)


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """Flattens a schema's references and unions. Anything unclear becomes the empty schema."""
    found, waiting, seen = list[Json](), [schema], set[int]()
    for _ in range(_MOST_ALTERNATIVES):
        if not waiting:
            return found or [_ANYTHING]
        option = waiting.pop()
        option = option if isinstance(option, dict) else _ANYTHING
        union = option.get("anyOf") or option.get("oneOf")
        if id(option) in seen:
            continue
        seen.add(id(option))
        if isinstance(option.get("$ref"), str):
            waiting.append(_referred_to(option["$ref"], root))
        elif isinstance(union, list) and "type" not in option:
            waiting += union[:_MOST_ALTERNATIVES]
        else:
            found.append(option)
    return [*found, _ANYTHING] if waiting else found


def _referred_to(pointer: str, root: Json) -> Any:
    target: Any = root
    for key in pointer.split("/", _MOST_ALTERNATIVES)[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
