"""Copies JSON as a model writes it, so that what has been copied can always be completed."""

import json
import re

from shoal.services.gateway.inputs.limits import SCHEMA_NESTING
from shoal.services.gateway.outputs.scanner import Emit, MalformedError, Reading, Scanner

_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(
    r"true|false|null|-?(0|[1-9]\d{0,199})(\.\d+)?([eE](-\d{1,3}|\+?\d{1,2}))?", re.ASCII
)  # any such number is finite as a double
_FIRST_OF_A_PAIR = re.compile(r"\\ud[89ab]", re.IGNORECASE)


def copy_value(scanner: Scanner, emit: Emit, depth: int = 0) -> Reading[None]:
    """Copies one value, on one line. It raises MalformedError before it copies anything wrong."""
    yield from scanner.skip_space()
    opening = yield from scanner.peek('"', "{", "[")
    if opening == '"':
        yield from _copy_string(scanner, emit)
    elif opening:
        yield from _copy_container(scanner, emit, depth + 1)
    elif _SCALAR.fullmatch(word := (yield from scanner.read_run(_WORD))):
        emit(word)
    else:
        raise MalformedError


def read_string(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_string(scanner, pieces.append)
    return str(json.loads("".join(pieces)))


def as_argument(text: str) -> str | None:
    """Returns the text as `copy_value` writes it, or None unless it is just one sound value."""
    scanner, pieces = Scanner(()), list[str]()
    scanner.feed(text.strip(), last=True)
    try:
        next(copy_value(scanner, pieces.append, depth=1), None)
    except MalformedError:
        return None
    return None if scanner.held_chars else "".join(pieces)


def escaped(text: str) -> str:
    """Returns text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _copy_container(scanner: Scanner, emit: Emit, depth: int) -> Reading[None]:
    if depth > SCHEMA_NESTING:
        raise MalformedError
    emit(opening := (yield from scanner.take(1)))
    closing = "}" if opening == "{" else "]"
    yield from scanner.skip_space()
    is_closed = bool((yield from scanner.accept(closing)))
    while not is_closed:
        if opening == "{":
            yield from _copy_string(scanner, emit)
            yield from scanner.expect(":")
            emit(": ")
        yield from copy_value(scanner, emit, depth)
        if not (is_closed := (yield from scanner.expect(",", closing)) == closing):
            emit(", ")
    emit(closing)


def _copy_string(scanner: Scanner, emit: Emit) -> Reading[None]:
    emit((yield from scanner.expect('"')))
    while True:
        yield from scanner.copy_run(_PLAIN, emit)
        char = yield from scanner.take(1)
        if char == '"':
            return emit(char)
        # Models often leave a line break or a tab unescaped, and what they mean is plain.
        emit((yield from _read_escape(scanner)) if char == "\\" else escaped(char))


def _read_escape(scanner: Scanner) -> Reading[str]:
    escape = "\\" + (yield from scanner.take(1))
    if escape == "\\u":
        escape += yield from scanner.take(4)
        if _FIRST_OF_A_PAIR.match(escape):
            escape += yield from scanner.take(6)
    try:
        json.loads(f'"{escape}"').encode()  # which half of a surrogate pair fails
    except ValueError as error:
        raise MalformedError from error
    return escape
