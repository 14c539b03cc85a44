"""Requests that are yet to be sent, as lengths, times and what they share."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class PlannedCall:
    """The prompt starts with its `pieces`, and the rest of it is its own."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str = ""
    pieces: tuple[int, ...] = ()  # equal numbers stand for equal text
    piece_tokens: float = 0

    def piece_ends(self) -> list[int]:
        ends = (round(self.piece_tokens * (index + 1)) for index in range(len(self.pieces)))
        return [min(end, self.prompt_tokens) for end in ends]


@dataclass(frozen=True)
class Load:
    name: str
    requests: Sequence[PlannedCall]  # in order, from time 0
    notes: Sequence[str] = ()  # what was left out or changed

    def __post_init__(self) -> None:
        """A file's name need not be Unicode, and JSON must be."""
        object.__setattr__(self, "name", self.name.encode(errors="replace").decode())

    @property
    def rate(self) -> float | None:
        """None where every request has the same time."""
        span_s = self.requests[-1].at_s
        return (len(self.requests) - 1) / span_s if span_s > 0 else None

    def long_request(self) -> PlannedCall:
        """That whose prompt is at the 90th percentile."""
        ordered = sorted(self.requests, key=lambda one: one.prompt_tokens)
        return ordered[round(0.9 * (len(ordered) - 1))]

    def with_requests(self, requests: Sequence[PlannedCall], note: str = "") -> "Load":
        start_s = requests[0].at_s
        if start_s:
            requests = [replace(one, at_s=round(one.at_s - start_s, 6)) for one in requests]
        return Load(self.name, requests, [*self.notes, note] if note else self.notes)


def piece_of(*parts: object) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=7).digest())
