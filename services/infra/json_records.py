"""Reads JSON records from text: JSON Lines, values that span several lines, or one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joining files leaves their byte-order marks inside
_DECODER = json.JSONDecoder()


class RecordError(ValueError):
    """The text is not JSON. The message gives the cause, and `line` counts from 1."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def json_records(text: str, decoder: json.JSONDecoder = _DECODER) -> Iterator[tuple[int, Any]]:
    """Yields each record with the number of its first line. Raises RecordError."""

    def skip_space(at: int) -> int:
        found = _NOT_SPACE.search(text, at)
        return found.start() if found else len(text)

    line, counted = 1, 0  # the line on which the character at `counted` lies
    at = skip_space(0)
    is_array = text.startswith("[", at)
    at = skip_space(at + is_array)
    while at < len(text) and not (is_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # An unclosed record is only noticed where the next one starts.
            is_one_line = not is_array and text[at + 1 : at + 2] != "\n"
            cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
            raise RecordError(
                line if is_one_line else error.lineno, f"not JSON: {cause}"
            ) from error
        except (ValueError, RecursionError) as error:
            raise RecordError(line, "this JSON is too deep or large") from error
        yield line, record
        at = skip_space(at)
        at = skip_space(at + text.startswith(",", at))
    if is_array and text[at:].strip() != "]":
        line += text.count("\n", counted, at)
        raise RecordError(line, "not JSON: the file must end with its array's ]")
