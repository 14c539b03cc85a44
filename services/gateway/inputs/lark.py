"""Writes grammars in llguidance's Lark."""

import json
import math
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from shoal.services.gateway.tools.schemas import Json, to_json

# Where blank space is free, a model may write nothing else until its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forced text would be tokenised, and so become a control token wherever it spelt one.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, and needs it to fit int64
_OUTWARD = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_VALUES = ("const", "enum", "default", "examples")  # keywords that hold no schema
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


class Expression(str):
    """A piece of Lark, as opposed to text that is to be matched as it is."""

    __slots__ = ()


ANY_TEXT = Expression(r"/(.|\n)*/")  # which has no added token in it


class Lark:
    """A grammar that is being written."""

    def __init__(self, tag_tokens: Mapping[str, int], end_tokens: Collection[int]) -> None:
        self.tag_tokens = tag_tokens
        self._end_tokens = end_tokens
        self._names: dict[tuple[str, str], Expression] = {}  # by each rule's options and body

    def rule(self, body: str, options: str = "", is_terminal: bool = False) -> Expression:
        """Returns the name of a rule with this body, adding one if there is none yet."""
        name = f"{'TERMINAL' if is_terminal else 'rule'}_{len(self._names)}"
        return self._names.setdefault((options, body), Expression(name))

    def sequence(self, *parts: str) -> Expression:
        """Matches the parts in turn. A tag is its token if it has one, and a space is optional."""
        parts = tuple(self._as_matched(part) for part in parts if part)
        runs = groupby(parts, lambda part: isinstance(part, Expression))
        items = [" ".join(run) if is_lark else to_json("".join(run)) for is_lark, run in runs]
        return Expression(" ".join(items))

    def any_token(self, *but: str) -> Expression:
        """Matches one token that is none of these tags, and does not end the answer."""
        left_out = sorted({*self._end_tokens, *(self.tag_tokens[tag] for tag in but)})
        return self.rule(f"<[^{','.join(map(str, left_out))}]>" if left_out else "<[*]>")

    def through(self, tag: str) -> Expression:
        """Matches any text up to and including the first such tag."""
        if tag in self.tag_tokens:
            return self.sequence(ANY_TEXT, tag)
        return self.rule(f"{ANY_TEXT} {to_json(tag)}", "[lazy]")

    def text(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join([_OPTIONS, f"start: {start}", *rules])

    def _as_matched(self, part: str) -> str:
        if part in self.tag_tokens:
            return Expression(f"<[{self.tag_tokens[part]}]>")
        return Expression('" "?') if part == " " else part


def either(*options: str) -> Expression:
    return Expression(f"({' | '.join(options)})")


def optional(expression: str) -> Expression:
    return Expression(f"({expression})?")


def repeated(expression: str) -> Expression:
    return Expression(f"({expression})*")


def json_of(schema: Json, lenient: bool) -> Expression:
    """Matches JSON that keeps to a schema. A lenient one ignores what cannot be enforced."""
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return Expression(f"%json {json.dumps(_narrowed(schema) | {'x-guidance': options})}")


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
