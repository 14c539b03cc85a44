"""Writes the grammar that keeps a model's calls to its dialect, and to their tools' schemas."""

import json
from collections.abc import Sequence

from shoal.proto.inference_pb2 import Tool
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.lark import (
    ANY_TEXT,
    Expression,
    Lark,
    either,
    json_of,
    optional,
    repeated,
)
from shoal.services.gateway.tools.dialects import CALL_ID, HARMONY, Part, Slot, ToolDialect
from shoal.services.gateway.tools.schemas import Json, ValueType, parameters_of, to_json
from shoal.services.infra.errors import InvalidRequestError, quoted

_NOT_AN_OBJECT = Expression(r"/\s*[^{\s](.|\n)*/")
_ANY_KEY = Expression(r"/[^<>\n]{1,128}/")
# What a list of parameters between tags cannot be made to keep.
_OF_THE_WHOLE_OBJECT = (
    "$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties",
    "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas",
)  # fmt: skip
_MOST_SCHEMA_CHARS = 8 * limits.GRAMMAR_CHARS  # once each parameter has its copy of definitions


class CallRules:
    """The expressions for calls to some tools, each given with its index in the request."""

    def __init__(
        self, lark: Lark, dialect: ToolDialect, tools: Sequence[tuple[int, Tool]], allows_many: bool
    ) -> None:
        self._lark = lark
        self._dialect = dialect
        self._allows_many = allows_many
        self._schema_chars = 0
        # A first tag is kept apart from the rest, since free text has to end at it.
        is_tagged = dialect != HARMONY and isinstance(dialect.call[0], str)
        first = [str(tag) for tag in dialect.call[:1] if is_tagged]
        forms = [form for form in (dialect.call[len(first) :], dialect.other_call) if form]
        calls = [self._call(form, index, tool) for index, tool in tools for form in forms]
        self._one = [*first, lark.rule(" | ".join(calls))]

    def only_calls(self) -> Expression:
        """Matches one call or, if that is allowed, several."""
        # Models end the last call's line too, and that must not commit them to another call.
        has_lines = self._allows_many and self._dialect.between == ("\n",)
        ending = [optional('"\\n"')] if has_lines and not self._dialect.after else []
        return self._lark.sequence(*self._run(self._allows_many), *ending)

    def text_or_calls(self) -> Expression:
        """Matches free text, in which whatever opens a call must go on as one."""
        dialect, lark = self._dialect, self._lark
        if not dialect.opening:
            return either(self.only_calls(), _NOT_AN_OBJECT)
        opening, *rest = self._run(self._allows_many and bool(dialect.before))
        calls = lark.sequence(lark.through(opening), *rest)
        if self._allows_many:
            return lark.sequence(repeated(calls), ANY_TEXT)
        return either(ANY_TEXT, calls)

    def _run(self, has_several: bool) -> list[str]:
        dialect = self._dialect
        more = [repeated(self._lark.sequence(*dialect.between, *self._one))] if has_several else []
        return [*dialect.before, *self._one, *more, *dialect.after]

    def _call(self, form: Sequence[Part], index: int, tool: Tool) -> Expression:
        schema, parts = {"type": "object"} | parameters_of(index, tool), list[str]()
        for part in form:
            if isinstance(part, str):
                parts.append(part)
            elif part is Slot.NAME:
                parts.append(tool.name)
            elif part is Slot.JSON:
                parts.append(json_of(schema, lenient=not tool.strict))
            elif part is Slot.OBJECT:
                head = f'{{"name": {to_json(tool.name)}, "{self._dialect.arguments_key}": '
                parts += [head, json_of(schema, lenient=not tool.strict), "}"]
            elif part is Slot.PARAMETERS:
                parts += self._parameters(f"tools.{index}.parameters", schema, tool.strict)
            elif CALL_ID in self._lark.tag_tokens:
                parts.append(optional(self._lark.sequence(CALL_ID, Expression("/[a-zA-Z0-9]{9}/"))))
        return self._lark.sequence(*parts)

    def _parameters(self, field: str, schema: Json, is_strict: bool) -> list[Expression]:
        """Returns an expression for each parameter, in the schema's order."""
        for keyword in _OF_THE_WHOLE_OBJECT if is_strict else ():
            if keyword in schema:
                raise InvalidRequestError(
                    f"{field}: {quoted(keyword)} cannot be enforced on a call in the dialect of "
                    f"{self._dialect.name}; put it within a property, or leave out strict"
                )
        properties, listed = schema.get("properties"), schema.get("required")
        required = dict.fromkeys(map(str, listed if isinstance(listed, list) else ()))
        keys = dict.fromkeys(properties if isinstance(properties, dict) else ()) | required
        if not keys and not is_strict and schema.get("additionalProperties") is not False:
            return [repeated(self._parameter(_ANY_KEY, None))]
        rules = {key: self._parameter(key, self._value(key, schema, is_strict)) for key in keys}
        return [rule if key in required else optional(rule) for key, rule in rules.items()]

    def _parameter(self, key: str, value: Expression | None) -> Expression:
        """Matches a key and its value, which with None is any text."""
        lark, tags = self._lark, self._dialect.parameter_tags
        assert tags is not None
        rest = (
            [value, tags.padding, tags.after_value] if value else [lark.through(tags.after_value)]
        )
        return lark.sequence(tags.before_key, key, *tags.after_key, tags.padding, *rest, "\n")

    def _value(self, key: str, root: Json, is_strict: bool) -> Expression | None:
        """Returns the expression for a parameter's value, or None if any text will do."""
        properties = root.get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        schema = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(schema):
            schema = self._with_definitions(schema, root)
        kind = ValueType.of(key, root)
        if kind.is_any_text or (not is_strict and (kind.is_some_text or kind.is_unknown)):
            return None
        if not (kind.is_other or kind.is_some_text) and (kind.listed_texts or kind.is_nullable):
            texts = [*kind.listed_texts, *(["null"] if kind.is_nullable else [])]
            return self._lark.rule(" | ".join(map(to_json, texts)), is_terminal=True)
        return json_of(schema, lenient=not is_strict)

    def _with_definitions(self, schema: Json, root: Json) -> Json:
        """Returns a parameter's schema with a copy of all that its references may lead to."""
        both = json.dumps(schema | {"$defs": {"root": root}})
        self._schema_chars += len(both)
        what = "characters, with a copy of its tool's schema for each parameter that has a $ref"
        limits.require_at_most("tools", self._schema_chars, _MOST_SCHEMA_CHARS, what)
        return dict(json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/root')))
