"""Takes tool calls out of an answer's text as it comes. A malformed one stays in it, as text."""

import json
import uuid
from collections.abc import Mapping

from shoal.proto.inference_pb2 import ToolCall
from shoal.services.gateway.outputs.detokenizer import partial_match_start
from shoal.services.gateway.tools import xml_calls
from shoal.services.gateway.tools.dialects import ToolDialect


class ToolCallParser:
    """A streaming parser, which holds text back while it may be a call or the space around one."""

    def __init__(self, dialect: ToolDialect, schemas: Mapping[str, str]) -> None:
        """`schemas` maps each tool's name to the schema of its parameters, as JSON text."""
        self.count = 0
        self._dialect = dialect
        self._schemas = schemas
        self._held = ""
        self._follows_call = False
        self._is_plain_text = False

    @property
    def held_chars(self) -> int:
        return len(self._held)

    def push(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Takes more of the answer. Returns the text that is no call, and the completed calls."""
        self._held += piece
        text, calls = (
            self._parse_tagged(last) if self._dialect.opening else self._parse_untagged(last)
        )
        self.count += len(calls)
        return text, calls

    def _parse_untagged(self, last: bool) -> tuple[str, list[ToolCall]]:
        if not self._is_plain_text and self._held.lstrip()[:1] in ("", "{"):
            if not last:
                return "", []
            if call := self._parse_call(self._held):
                return "", [call]
        self._is_plain_text = True
        return self._take(len(self._held)), []

    def _parse_tagged(self, last: bool) -> tuple[str, list[ToolCall]]:
        opening, closing = self._dialect.opening, self._dialect.closing
        text, calls = "", list[ToolCall]()
        while True:
            if self._follows_call:
                self._held = self._held.lstrip()
                self._follows_call = not self._held
            at = self._held.find(opening)
            if at < 0 and last:
                return text + self._take(len(self._held)), calls
            before = self._held[: at if at >= 0 else partial_match_start(self._held, [opening])]
            text += self._take(len(before.rstrip()))
            if at < 0:
                return text, calls
            start = self._held.index(opening) + len(opening)
            end = self._end_of_call(start)
            if end < 0 and not last:
                return text, calls
            if call := self._parse_call(self._held[start : end if end >= 0 else None]):
                self._take(end + len(closing) if end >= 0 else len(self._held))
                calls.append(call)
                self._follows_call = True
            else:
                text += self._take(start)

    def _end_of_call(self, start: int) -> int:
        """Returns where the first closing tag outside a JSON string begins, or -1."""
        if _is_xml(self._held[start:]):
            return self._held.find(self._dialect.closing, start)
        end = start
        while (end := self._held.find(self._dialect.closing, end)) >= 0:
            unescaped = self._held[start:end].replace("\\\\", "").replace('\\"', "")
            if unescaped.count('"') % 2 == 0:
                break
            end += 1
        return end

    def _parse_call(self, text: str) -> ToolCall | None:
        try:
            if _is_xml(text):
                name, arguments = xml_calls.read_call(text, self._schemas)
            else:
                call = json.loads(text)
                name, arguments = call["name"], call.get(self._dialect.arguments, {})
            if name not in self._schemas or not isinstance(arguments, dict):
                return None
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=name, arguments=written)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken


def _is_xml(call: str) -> bool:
    return call.lstrip().startswith(xml_calls.OPENING)
