"""The common ground of every HTTP API's request bodies: what is ignored, and what is refused."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from shoal.services.config.problems import describe_problem
from shoal.services.gateway.inputs import limits
from shoal.services.infra.errors import InvalidRequestError, nearest, quoted, shortened

T = TypeVar("T")
FailFastList = Annotated[list[T], Field(fail_fast=True)]
"""A list that is refused at its first fault, and not after a million."""

ANY_OBJECT = '{"type": "object"}'

# These only hint, label, or tune what another provider does, so no answer depends on them.
_HINTS = {
    "user", "metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention",
    "prompt_cache_options", "safety_identifier", "request_id", "guided_decoding_backend",
    "verbosity", "prediction", "cache_control", "client_metadata", "storage_routing",
    "inference_geo", "speed", "diagnostics",
}  # fmt: skip
# Clients put these in the objects, or send them back in them, and they change no answer.
_HINTS_WITHIN = {
    "name", "description", "strict", "type", "index", "cache_control", "annotations", "refusal",
    "parsed", "parsed_arguments", "provider_specific_fields", "include_obfuscation",
    "thinking_blocks", "prompt_cache_breakpoint", "disable_fallback", "disable_any_whitespace",
}  # fmt: skip


def _as_integer(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


Integer = Annotated[int, BeforeValidator(_as_integer)]


def as_text(value: Any) -> str | None:
    """Writes as JSON a schema, or a call's arguments, unless the client already has."""
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def template_variables(given: dict[str, Any] | None) -> str | None:
    """Returns `chat_template_kwargs` as JSON text. One that is null is left out."""
    return as_text(
        {name: value for name, value in (given or {}).items() if value is not None} or None
    )


def text_as_one_part(content: Any) -> Any:
    """Lets a string stand for a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def only_tools_of_type(*kinds: str) -> Callable[[Any], Any]:
    """Returns a validator that refuses by name a tool which the provider itself would run."""

    def check(tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (*kinds, None):
            raise ValueError(
                f"a tool of the type {quoted(str(tool['type']))} is not supported; Shoal hosts no "
                "tools, and takes only functions with a JSON schema"
            )
        return tool

    return check


class BodyObject(BaseModel):
    """An object that refuses unknown fields, unless they are empty or known to be harmless."""

    model_config = ConfigDict(strict=True, extra="allow")
    hints: ClassVar[tuple[str, ...]] = ()  # besides those of every object

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HINTS_WITHIN and name not in self.hints:
                hint = nearest(name[:80], type(self).model_fields)
                raise ValueError(f"the field {quoted(name)} is not supported{hint}")
        return self


class Body(BaseModel):
    """A JSON body. A field that is not supported is refused, unless it would change nothing."""

    model_config = ConfigDict(strict=True, extra="allow")
    # Unsupported fields, with the values at which they would change nothing.
    neutral: ClassVar[Mapping[str, list[Any]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        limits.check_json("body", data, limits.BODY_NESTING)
        try:
            body = cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            where = "" if error.errors()[0]["loc"] else "body: "
            raise InvalidRequestError(shortened(where + describe_problem(error), 400)) from error
        for name, value in (body.model_extra or {}).items():
            if value is not None and name not in _HINTS and not body.is_neutral(name, value):
                hint = "" if name in cls.neutral else nearest(name[:80], cls.model_fields)
                raise InvalidRequestError(
                    f"{quoted(name)[1:-1]}: this field is not supported{hint}"
                )
        return body

    def is_neutral(self, name: str, value: Any) -> bool:
        """Says whether an unsupported field has a value at which it changes nothing."""
        return value in self.neutral.get(name, [])

    def field_names(self) -> dict[str, str]:
        """Maps the gRPC request's fields to this body's names for them, where those differ."""
        return {}

    @contextmanager
    def renaming_errors(self) -> Iterator[None]:
        """Rewrites errors about the gRPC request, so that they name this body's fields."""
        try:
            yield
        except InvalidRequestError as error:
            message = re.sub(r"^batch(\.\d+)?(\.prompt|\.token_ids)?", r"prompt\1", str(error))
            field = re.split(r"\W", message)[0]
            raise type(error)(
                self.field_names().get(field, field) + message[len(field) :]
            ) from error


class OneAnswerBody(Body):
    """What the Responses and Messages APIs share, and the extra fields of ours that both take."""

    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    seed: Integer | None = None
    priority: Integer | None = None
    recipe: str | None = None
    cache_salt: str | None = None
    deterministic: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def common_fields(self) -> dict[str, Any]:
        """Returns these as gRPC fields. Agents ask for long answers after any prompt."""
        fields = {
            name: getattr(self, name) for name in OneAnswerBody.model_fields if name != "stream"
        }
        variables = template_variables(self.chat_template_kwargs)
        return fields | {"chat_template_kwargs": variables, "fit_max_tokens": True}
