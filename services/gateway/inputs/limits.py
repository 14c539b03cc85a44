"""Sets how large a request may be. docs/api.md states each of these limits."""

import codecs
from typing import Any

import numpy as np
from pydantic_core import from_json

from shoal.services.infra.errors import InvalidRequestError

BODY_BYTES = 16 * 2**20
BODY_NESTING = 64
JSON_VALUES = 2**20
JSON_NAMES = 2**16  # objects take far longer to read than numbers do
SCHEMA_NESTING = 32
GRAMMAR_CHARS = 2**18  # of a schema, a regular expression, a grammar, all choices, or all tools
MESSAGES = 8192
TILES = 72  # of a prompt's images and videos; these must fit in a message between workers
TILES_IN_ALL = 288  # over a request's answers
TOOLS = 128
KEEPS = 64
STOPS = 16
STOP_CHARS = 256
STOP_TOKENS = 256
SALT_CHARS = 1024
BIASES = 4096
ALLOWED_TOKENS = 16_384
BAD_WORDS = 128
BAD_WORD_CHARS = 256
SAMPLES = 16  # n
ANSWERS = 128  # n times the prompts
TOP_LOGPROBS = 20
LOGPROBS = 2**20  # in all of a request's answers


def require_at_most(field: str, count: int, most: int, what: str) -> None:
    if count > most:
        raise InvalidRequestError(f"{field}: {count} {what}; the limit is {most}")


def check_json(field: str, data: bytes, most_nesting: int) -> None:
    """Refuses JSON that is too large or deep, before a parser holds up every thread on it."""
    chars = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    chars = chars[~np.logical_xor.accumulate(chars == ord('"'))]  # those outside strings
    opens, closes = ((chars == a) | (chars == b) for a, b in (b"[{", b"]}"))
    values = np.count_nonzero(opens | (chars == ord(",")))
    require_at_most(field, int(values), JSON_VALUES, "JSON values")
    require_at_most(field, int(np.count_nonzero(chars == ord(":"))), JSON_NAMES, "JSON names")
    brackets = opens[opens | closes][: 2 * JSON_VALUES]
    nesting = np.where(brackets, 1, -1).cumsum().max(initial=0)
    require_at_most(field, int(nesting), most_nesting, "levels of nesting")


def json_object(field: str, text: str) -> dict[str, Any]:
    """Parses a schema or a tool call's arguments, which must be a JSON object within the limits."""
    data = text.encode().removeprefix(codecs.BOM_UTF8)
    check_json(field, data, SCHEMA_NESTING)
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(f"{field}: invalid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field}: must be a JSON object")
    return value
