"""Divides an answer, as it comes, into its thought, its text and its tool calls."""

import re
from collections.abc import Mapping
from contextlib import suppress

from shoal.proto.inference_pb2 import GenerateReply
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import ThoughtState, ThoughtTags
from shoal.services.gateway.outputs.scanner import MalformedError, Reading, Scanner
from shoal.services.gateway.tools.call_reader import CallReader
from shoal.services.gateway.tools.dialects import HARMONY

_LINE_BREAKS = re.compile(r"\n*")
_CHANNEL, _MESSAGE, _END, _START = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")


class _Output:
    """Text on its way out. Blank space at its end waits, since a tag may show it to be padding."""

    def __init__(self) -> None:
        self.ready = ""
        self.held_chars = 0
        self._space: list[str] = []
        self._has_text = False
        self._separator = ""

    def add(self, piece: str) -> None:
        if visible := piece.rstrip():
            self.add_now(visible)
        if len(visible) < len(piece):
            self._space.append(piece[len(visible) :])
            self.held_chars += len(piece) - len(visible)

    def add_now(self, piece: str) -> None:
        """Adds text, and lets it go with any blank space before it or in it."""
        if self._space:
            piece = "".join(self._space) + piece
            self.drop_space()
        if piece:
            self.ready += self._separator + piece
            self._has_text, self._separator = True, ""

    def end_passage(self) -> None:
        """Has any more text begin on a new line, as it does after a call."""
        self.drop_space()
        self._separator = "\n" * self._has_text

    def drop_space(self) -> None:
        self._space, self.held_chars = [], 0


class AnswerParser:
    """A streaming parser. What it finds does not depend on where the answer is cut into pieces."""

    def __init__(self, chat: ChatFormat, state: ThoughtState, schemas: Mapping[str, str]) -> None:
        """`schemas` maps each tool's name to the schema of its parameters, as JSON text."""
        self.is_thinking = state is ThoughtState.OPEN
        self.scanner = Scanner(chat.tag_tokens)
        self._dialect = chat.dialect
        self._has_tools = bool(schemas)
        self._calls = CallReader(chat.dialect, schemas, self.scanner)
        self._text, self._thought = _Output(), _Output()
        self._reading = (
            self._read_channels(state)
            if chat.dialect == HARMONY
            else self._read_answer(chat.thought, state)
        )

    @property
    def has_calls(self) -> bool:
        return self._calls.count > 0

    @property
    def held_chars(self) -> int:
        """Counts the last characters, which may yet turn out to be text."""
        return self.scanner.held_chars + self._text.held_chars

    def push(self, piece: str, last: bool, reply: GenerateReply) -> None:
        """Takes more of the answer, and puts in the reply whatever that has made clear."""
        self.scanner.feed(piece, last)
        next(self._reading, None)
        text, thought, calls = self._text, self._thought, self._calls
        if text.ready:
            reply.text, text.ready = text.ready, ""
        if thought.ready:
            reply.reasoning, thought.ready = thought.ready, ""
        if calls.deltas:
            reply.tool_call_deltas.extend(calls.deltas)
            reply.tool_calls.extend(calls.completed)
            calls.deltas, calls.completed = [], []

    def _read_answer(self, tags: ThoughtTags | None, state: ThoughtState) -> Reading[None]:
        scanner, opening = self.scanner, self._dialect.opening
        if tags and state is not ThoughtState.NONE:
            yield from self._read_thought(tags, state)
        if self._has_tools and opening:
            while (yield from scanner.copy_until((opening,), self._text.add)):
                yield from self._read_calls()
        elif self._has_tools:
            yield from self._read_calls()
        yield from scanner.copy_until((), self._text.add_now)
        self._text.add_now("")

    def _read_thought(self, tags: ThoughtTags, state: ThoughtState) -> Reading[None]:
        scanner = self.scanner
        if state is ThoughtState.OPTIONAL:
            yield from scanner.copy_run(_LINE_BREAKS, self._text.add)
            if not (yield from scanner.accept(tags.opening[0])):
                return
            self._text.drop_space()
            self.is_thinking = True
        if self.is_thinking:
            yield from scanner.read_run(_LINE_BREAKS)
            yield from scanner.copy_until(tags.closing, self._thought.add)
            self.is_thinking = not (yield from scanner.accept(tags.closing[0]))
        yield from scanner.read_run(_LINE_BREAKS)

    def _read_calls(self) -> Reading[None]:
        """Reads a run of calls, without the blank space around it. What is malformed stays text."""
        count = self._calls.count
        self.scanner.record()
        with suppress(MalformedError):
            yield from self._calls.read_calls()
            self.scanner.record()
        if self._calls.count > count:
            self._text.end_passage()
        self._text.add(self.scanner.stop_recording())

    def _read_channels(self, state: ThoughtState) -> Reading[None]:
        """Reads the messages in which gpt-oss answers."""
        scanner = self.scanner
        if state is ThoughtState.NONE:
            yield from scanner.copy_until((_END,), self._text.add_now)
        while True:
            for part in HARMONY.between:
                yield from scanner.accept(part)
            if (yield from scanner.peek(_CHANNEL, " to=")):
                yield from self._read_message()
            elif not (yield from scanner.copy_until((_CHANNEL, _END, _START), self._text.add_now)):
                return

    def _read_message(self) -> Reading[None]:
        scanner = self.scanner
        scanner.record()
        try:
            header = yield from scanner.read_until((_MESSAGE,))
        except MalformedError:
            cut_short = scanner.stop_recording()
            return self._text.add_now(cut_short if _RECIPIENT.search(cut_short) else "")
        yield from scanner.accept(_MESSAGE)
        if recipient := _RECIPIENT.search(header):
            with suppress(MalformedError):
                yield from self._calls.read_json_arguments(recipient[1])
                yield from scanner.skip_space()
                scanner.record()
            self._text.add_now(scanner.stop_recording())
        else:
            scanner.stop_recording()
            self.is_thinking = f"{_CHANNEL}analysis" in header
        output = self._thought if self.is_thinking else self._text
        if (yield from scanner.copy_until((_END, _START), output.add_now)):
            self.is_thinking = False
            output.end_passage()
