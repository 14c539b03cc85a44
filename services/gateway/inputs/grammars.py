"""Combines a request's structured output and tools into one grammar, in llguidance's Lark."""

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

_CONSTRAINTS = ("json_schema", "regex", "choice")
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
    """Returns the grammar that the answer must follow, or None if it is unconstrained."""
    constraints = [name for name in _CONSTRAINTS if getattr(request, name)]
    if len(constraints) > 1:
        raise InvalidRequestError(
            f"{constraints[0]}: cannot be given together with {constraints[1]}"
        )
    rules = {"start": "answer", **_answer_rules(request, constraints[0])} if constraints else {}
    if tools_on_offer(request):
        rules |= _tool_call_rules(request, bool(constraints), dialect, tokenizer)
        constraints.append("tools")
    if not rules:
        return None
    field = " or ".join(constraints)
    if request.ignore_eos:
        raise InvalidRequestError(f"ignore_eos: an answer that keeps to {field} has to end")
    lines = [_OPTIONS, *(f"{name}: {rule}" for name, rule in rules.items())]
    return pb.Grammar(lark="\n".join(lines), field=field)


def _answer_rules(request: GenerateRequest, constraint: str) -> Rules:
    value = getattr(request, constraint)
    chars = len(value) + sum(map(len, request.choice))
    limits.require_at_most(constraint, chars, limits.GRAMMAR_CHARS, "characters")
    if constraint == "json_schema":
        return {"answer": _schema_rule(limits.json_object(constraint, value), lenient=False)}
    if constraint == "regex":
        return {"answer": f"/{regex_to_lark(value, 'dws')}/"}
    # A terminal, since the parser takes no more than 2,000 alternatives in a rule.
    return {"answer": "CHOICE", "CHOICE": " | ".join(map(to_json, value))}


def _schema_rule(schema: Json, lenient: bool) -> str:
    """Returns a JSON schema's rule. A lenient one ignores keywords that cannot be enforced."""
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
            narrowed[key] = _moved_inward(value, _OUTWARD[key])
        elif key in _BY_NAME and isinstance(value, dict):
            narrowed[key] = {name: _narrowed(subschema) for name, subschema in value.items()}
        elif key not in _VALUES:
            narrowed[key] = _narrowed(value)
    return narrowed


def _moved_inward(bound: float, outward: int) -> float:
    if bound * outward > _LARGEST_BOUND:
        return _LARGEST_BOUND * outward
    if abs(bound) <= _LARGEST_BOUND and float(bound) * outward > bound * outward:
        return int(math.nextafter(bound, -outward * math.inf))
    return bound


def _tool_call_rules(
    request: GenerateRequest, is_constrained: bool, dialect: ToolDialect, tokenizer: Tokenizer
) -> Rules:
    """Returns the rules for tool calls, or none if the model may write whatever it likes."""
    required = request.tool_choice == "required" or bool(request.tool_name)
    allows_many = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    if allows_many and not (
        required or is_constrained or any(tool.strict for tool in request.tools)
    ):
        return {}
    allows_many = allows_many and bool(dialect.opening) and not request.tool_name
    calls = [
        _call_rule(index, tool, dialect)
        for index, tool in enumerate(request.tools)
        if request.tool_name in ("", tool.name)
    ]
    rules = {"object": " | ".join(calls), "call": "object", "TEXT": r"/(.|\n)*/"}
    free_text = r"call | /[^{](.|\n)*/"
    if dialect.opening:
        opening, closing = (_tag(text, tokenizer) for text in (dialect.opening, dialect.closing))
        rules["rest"] = rf'"\n" object "\n" {closing}'
        rules["call"] = f"{opening} rest"
        rules["lead" if opening.startswith("<") else "lead[lazy]"] = f"TEXT {opening}"
        free_text = "(lead rest)* TEXT" if allows_many else "TEXT | lead rest"
    # Models end the last call's line too, and that must not commit them to another call.
    only_calls = r'call ("\n" call)* "\n"?' if allows_many else "call"
    start = only_calls if required else f"{only_calls} | answer" if is_constrained else free_text
    return {"start": start, **rules}


def _call_rule(index: int, tool: Tool, dialect: ToolDialect) -> str:
    head = f'{{"name": {to_json(tool.name)}, "{dialect.arguments}": '
    schema = {"type": "object"} | parameters_of(index, tool)
    return f'{to_json(head)} {_schema_rule(schema, lenient=not tool.strict)} "}}"'


def _tag(text: str, tokenizer: Tokenizer) -> str:
    """Returns a tag's terminal: its token if the vocabulary has one, or else its text."""
    token = tokenizer.visible_token(text)
    return to_json(text) if token is None else f"<[{token}]>"
