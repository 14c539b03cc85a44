"""Writes what an answer must keep to as one grammar, in llguidance's form of Lark."""

import json
import math
from typing import Any

from llguidance import regex_to_lark

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateRequest, Tool
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.tools.dialects import (
    Json,
    ToolDialect,
    parameters_of,
    to_json,
    tools_on_offer,
)
from shoal.services.infra.errors import InvalidRequestError

_FORMS = ("json_schema", "regex", "choice")
# Where blank space is free, a model may write nothing else until its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forced text would be tokenised, and so become a control token wherever it spelt one.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, and needs it to fit int64
_OUTWARD = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_VALUES = ("const", "enum", "default", "examples")  # keywords that hold no schema
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")

Rules = dict[str, str]


def grammar_of(
    request: GenerateRequest, dialect: ToolDialect, tokenizer: Tokenizer
) -> pb.Grammar | None:
    forms = [name for name in _FORMS if getattr(request, name)]
    if len(forms) > 1:
        raise InvalidRequestError(f"{forms[0]}: cannot be given together with {forms[1]}")
    rules = {"start": "answer", **_answer(request, forms[0])} if forms else {}
    if tools_on_offer(request):
        rules |= _with_calls(request, bool(forms), dialect, tokenizer)
        forms.append("tools")
    if not rules:
        return None
    field = " or ".join(forms)
    if request.ignore_eos:
        raise InvalidRequestError(f"ignore_eos: an answer that keeps to {field} has to end")
    lines = [_OPTIONS, *(f"{name}: {rule}" for name, rule in rules.items())]
    return pb.Grammar(lark="\n".join(lines), field=field)


def _answer(request: GenerateRequest, form: str) -> Rules:
    given = getattr(request, form)
    chars = len(given) + sum(map(len, request.choice))
    limits.require_at_most(form, chars, limits.GRAMMAR_CHARS, "characters")
    if form == "json_schema":
        return {"answer": _schema(limits.json_object(form, given), lenient=False)}
    if form == "regex":
        return {"answer": f"/{regex_to_lark(given, 'dws')}/"}
    # A terminal, since the parser takes no more than 2,000 alternatives in a rule.
    return {"answer": "CHOICE", "CHOICE": " | ".join(map(to_json, given))}


def _schema(schema: Json, lenient: bool) -> str:
    """A lenient one overlooks the keywords that cannot be enforced."""
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps(_narrowed(schema) | {'x-guidance': options})}"


def _narrowed(schema: Any) -> Any:
    """Moves inward any bound that llguidance would refuse or round, such as those of int64."""
    if isinstance(schema, list):
        return [*map(_narrowed, schema)]
    if not isinstance(schema, dict):
        return schema
    narrowed = dict(schema)
    for key, value in schema.items():
        if key in _OUTWARD and type(value) in (int, float):
            narrowed[key] = _within(value, _OUTWARD[key])
        elif key in _BY_NAME and isinstance(value, dict):
            narrowed[key] = {name: _narrowed(one) for name, one in value.items()}
        elif key not in _VALUES:
            narrowed[key] = _narrowed(value)
    return narrowed


def _within(bound: float, outward: int) -> float:
    if bound * outward > _LARGEST_BOUND:
        return _LARGEST_BOUND * outward
    if abs(bound) <= _LARGEST_BOUND and float(bound) * outward > bound * outward:
        return int(math.nextafter(bound, -outward * math.inf))
    return bound


def _with_calls(
    request: GenerateRequest, has_form: bool, dialect: ToolDialect, tokenizer: Tokenizer
) -> Rules:
    """There are none where the model may write whatever it likes."""
    required = request.tool_choice == "required" or bool(request.tool_name)
    several = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    if several and not (required or has_form or any(tool.strict for tool in request.tools)):
        return {}
    several = several and bool(dialect.opening) and not request.tool_name
    calls = [
        _call(index, tool, dialect)
        for index, tool in enumerate(request.tools)
        if request.tool_name in ("", tool.name)
    ]
    rules = {"object": " | ".join(calls), "call": "object", "TEXT": r"/(.|\n)*/"}
    free = r"call | /[^{](.|\n)*/"
    if dialect.opening:
        opening, closing = (_tag(text, tokenizer) for text in (dialect.opening, dialect.closing))
        rules["rest"] = rf'"\n" object "\n" {closing}'
        rules["call"] = f"{opening} rest"
        rules["lead" if opening.startswith("<") else "lead[lazy]"] = f"TEXT {opening}"
        free = "(lead rest)* TEXT" if several else "TEXT | lead rest"
    # Models end the last call's line too, and that must not commit them to another call.
    only_calls = r'call ("\n" call)* "\n"?' if several else "call"
    start = only_calls if required else f"{only_calls} | answer" if has_form else free
    return {"start": start, **rules}


def _call(index: int, tool: Tool, dialect: ToolDialect) -> str:
    head = f'{{"name": {to_json(tool.name)}, "{dialect.arguments}": '
    schema = {"type": "object"} | parameters_of(index, tool)
    return f'{to_json(head)} {_schema(schema, lenient=not tool.strict)} "}}"'


def _tag(text: str, tokenizer: Tokenizer) -> str:
    token = tokenizer.visible_token(text)
    return to_json(text) if token is None else f"<[{token}]>"
