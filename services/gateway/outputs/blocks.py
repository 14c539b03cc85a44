"""Arranges an answer as a row of blocks, as the Responses and Messages APIs both have it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shoal.proto.inference_pb2 import GenerateReply

Json = dict[str, Any]
Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    """A thought, a text or a call, as far as it has been written."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)  # of the text, or of the arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter:
    """Turns one answer's replies into events. Each API says what its events look like."""

    def __init__(self, shows_thoughts: bool = True) -> None:
        self._shows_thoughts = shows_thoughts
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._completed_calls: set[str] = set()
        self._has_begun = False

    def events(self, reply: GenerateReply) -> list[Json]:
        """Returns the events for the next reply, short of those that end the answer."""
        events = [] if self._has_begun else self._answer_began()
        self._has_begun = True
        deltas = reply.tool_call_deltas
        if deltas:
            self._completed_calls.update(call.id for call in reply.tool_calls)
            if not deltas[0].id:
                events += self._add("call", deltas[0].arguments)
        if reply.reasoning and self._shows_thoughts:
            events += self._add("thought", reply.reasoning)
        if reply.text:
            events += self._add("text", reply.text)
        for delta in deltas:
            if delta.id:
                events += self._begin("call", delta.id, delta.name)
                events += self._add("call", delta.arguments)
        if reply.finish_reason or (self._open and self._open.call_id in self._completed_calls):
            events += self._close()
        return events

    @property
    def blocks(self) -> list[Block]:
        """The answer's blocks, without any call that proved malformed and so came as text."""
        return [block for block in self._blocks if self._is_sound(block)]

    def _is_sound(self, block: Block) -> bool:
        return block.kind != "call" or block.call_id in self._completed_calls

    def _answer_began(self) -> list[Json]:
        raise NotImplementedError

    def _block_began(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _block_grew(self, block: Block, piece: str) -> Json:
        raise NotImplementedError

    def _block_ended(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _add(self, kind: Kind, piece: str) -> list[Json]:
        events = [] if self._open and self._open.kind == kind else self._begin(kind)
        self._blocks[-1].pieces.append(piece)
        return [*events, self._block_grew(self._blocks[-1], piece)]

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> list[Json]:
        events = self._close()
        self._open = Block(kind, len(self._blocks), call_id, name)
        self._blocks.append(self._open)
        return events + self._block_began(self._open)

    def _close(self) -> list[Json]:
        block, self._open = self._open, None
        return self._block_ended(block) if block else []
