"""Reads tool calls as the model writes them, and passes their arguments on as JSON."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cache

from shoal.proto.inference_pb2 import ToolCall, ToolCallDelta
from shoal.services.gateway.outputs.scanner import MalformedError, Reading, Scanner
from shoal.services.gateway.tools.dialects import CALL_ID, ParameterTags, Part, Slot, ToolDialect
from shoal.services.gateway.tools.partial_json import copy_value, escaped, read_string
from shoal.services.gateway.tools.schemas import ValueType, to_json

_NAME = re.compile(r"[\w.:/-]*")
_ARGUMENTS_KEYS = ("arguments", "parameters")  # models mix them up
_OTHER_KEYS = ("id", "type")
_MOST_LISTED = 256  # values of an enum that tell its type, since this runs on the event loop
_LONGEST_NULL = 8  # characters, with blank space around it


class CallReader:
    """Reads one answer's calls. Its owner takes `deltas` and `completed` after each token.

    A call begins once its name is known to be a tool's and its arguments have opened. If it then
    proves malformed, it is never completed.
    """

    def __init__(self, dialect: ToolDialect, schemas: Mapping[str, str], scanner: Scanner) -> None:
        """`schemas` maps each tool's name to the schema of its parameters, as JSON text."""
        self.deltas: list[ToolCallDelta] = []
        self.completed: list[ToolCall] = []
        self.count = 0  # of all that were completed
        self._dialect = dialect
        self._schemas = schemas
        self._scanner = scanner
        self._parameters_of = cache(lambda name: json.loads(schemas[name].lstrip("\ufeff") or "{}"))
        self._begun = 0
        self._call = ToolCall()
        self._arguments: list[str] = []

    def read_calls(self) -> Reading[None]:
        """Reads a run of calls. On MalformedError, the scanner has recorded all that is none."""
        dialect, scanner = self._dialect, self._scanner
        first = dialect.call[0] if isinstance(dialect.call[0], str) else "{"
        yield from self._expect(dialect.before)
        while True:
            yield from self._read_call()
            yield from self._skip(dialect.between)
            scanner.record()
            if not (yield from scanner.peek(first)):
                return (yield from self._skip(dialect.after))

    def read_json_arguments(self, name: str) -> Reading[None]:
        """Reads the arguments of a call to this tool, and completes it."""
        yield from self._scanner.skip_space()
        if not (yield from self._scanner.peek("{")):
            raise MalformedError
        self._begin(name)
        yield from copy_value(self._scanner, self._emit)
        self._complete()

    def _read_call(self) -> Reading[None]:
        parts, name = self._dialect.call, ""
        for at, part in enumerate(parts):
            if isinstance(part, str):
                yield from self._expect([part])
            elif part is Slot.NAME:
                yield from self._scanner.skip_space()
                if (name := (yield from self._scanner.read_run(_NAME))) not in self._schemas:
                    raise MalformedError
            elif part is Slot.ID:
                if (yield from self._scanner.accept(CALL_ID)):
                    yield from self._scanner.read_run(_NAME)
            else:
                if part is Slot.OBJECT:
                    yield from self._read_object()
                elif part is Slot.JSON:
                    yield from self.read_json_arguments(name)
                else:
                    yield from self._read_parameters(name, closing=str(parts[at + 1]))
                return (yield from self._skip(parts[at + 1 :]))

    def _read_object(self) -> Reading[None]:
        """Reads `{"name": ..., "arguments": ...}`, in either order."""
        scanner, name, early_arguments, count = self._scanner, None, list[str](), self.count
        yield from scanner.expect("{")
        while True:
            key = yield from read_string(scanner)
            yield from scanner.expect(":")
            if self.count > count or key in _OTHER_KEYS:
                yield from copy_value(scanner, lambda piece: None)
            elif key == "name":
                name = yield from read_string(scanner)
            elif key not in _ARGUMENTS_KEYS or early_arguments:
                raise MalformedError
            elif name is None:
                yield from copy_value(scanner, early_arguments.append)
            else:
                yield from self.read_json_arguments(name)
            yield from scanner.skip_space()
            if not (yield from scanner.accept(",")):
                break
        is_closed = yield from scanner.accept("}")
        if self.count == count:
            # With no tag before it, an object that has only a name is just an answer in JSON.
            allowed = [["{"], []] if self._dialect.opening else [["{"]]
            if not is_closed or early_arguments[:1] not in allowed:
                raise MalformedError
            self._begin(name or "")
            self._emit("".join(early_arguments) or "{}")
            self._complete()

    def _read_parameters(self, name: str, closing: str) -> Reading[None]:
        scanner, tags = self._scanner, self._dialect.parameter_tags
        assert tags is not None
        tag, separator = (yield from scanner.expect(tags.before_key, closing)), ""
        self._begin(name)
        self._emit("{")
        while tag != closing:
            key = (yield from scanner.read_until(tags.after_key[:1])).strip()
            yield from self._expect(tags.after_key)
            self._emit(f"{separator}{to_json(key)}: ")
            kind = ValueType.of(key, self._parameters_of(name), _MOST_LISTED)
            yield from self._read_value(kind, tags)
            tag, separator = (yield from scanner.expect(tags.before_key, closing)), ", "
        self._emit("}")
        self._complete()

    def _read_value(self, kind: ValueType, tags: ParameterTags) -> Reading[None]:
        """Passes a text on as it comes. Any other value has to be whole before it is understood."""
        held: list[str] = []
        is_streaming = False

        def add(piece: str) -> None:
            nonlocal is_streaming
            if is_streaming:
                return self._emit(escaped(piece))
            held.append(piece)
            if kind.is_any_text and len(text := "".join(held)) > _LONGEST_NULL * kind.is_nullable:
                is_streaming = True
                self._emit('"' + escaped(text))

        yield from self._scanner.accept(tags.padding)
        endings = tags.padding + tags.after_value, tags.after_value
        yield from self._scanner.copy_until(endings, add)
        yield from self._scanner.expect(tags.after_value)
        self._emit('"' if is_streaming else kind.as_json("".join(held)))

    def _expect(self, parts: Sequence[str]) -> Reading[None]:
        for part in filter(str.strip, parts):
            yield from self._scanner.expect(part)

    def _skip(self, parts: Sequence[Part]) -> Reading[None]:
        """Reads whichever of these texts come, since a call that is complete needs none of them."""
        for part in parts:
            yield from self._scanner.skip_space()
            yield from self._scanner.accept(str(part).strip())
        yield from self._scanner.skip_space()

    def _begin(self, name: str) -> None:
        if name not in self._schemas:
            raise MalformedError
        self._call, self._arguments = ToolCall(id=f"call_{secrets.token_hex(12)}", name=name), []
        self.deltas.append(ToolCallDelta(index=self._begun, id=self._call.id, name=name))
        self._begun += 1

    def _emit(self, piece: str) -> None:
        self._arguments.append(piece)
        if not self.deltas:
            self.deltas.append(ToolCallDelta(index=self._begun - 1))
        self.deltas[-1].arguments += piece

    def _complete(self) -> None:
        self._call.arguments = "".join(self._arguments)
        self.completed.append(self._call)
        self.count += 1
        self._scanner.record()
