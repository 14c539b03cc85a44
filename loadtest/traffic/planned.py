"""Describes requests that are yet to be sent, by their lengths, times and shared prefixes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Turn:
    """Places a request in a conversation, whose prompts hold the server's own earlier answers."""

    conversation: int
    number: int  # from 1
    pause_s: float  # the least time from the last answer's end, as while a tool runs
    system_pieces: int  # so many of the request's pieces are the system prompt


@dataclass(frozen=True, slots=True)
class PlannedCall:
    """Represents one request of a load.

    Its prompt starts with its `pieces`, which others may share, and the rest is unique.
    """

    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str = ""
    pieces: tuple[int, ...] = ()  # equal numbers stand for equal text
    piece_tokens: float = 0
    turn: Turn | None = None

    def piece_ends(self) -> list[int]:
        """Returns the token position at which each piece ends."""
        ends = (round(self.piece_tokens * (index + 1)) for index in range(len(self.pieces)))
        return [min(end, self.prompt_tokens) for end in ends]


@dataclass(frozen=True)
class Load:
    """Represents the traffic of one load test or simulation."""

    name: str
    requests: Sequence[PlannedCall]  # in order, from time 0
    notes: Sequence[str] = ()  # what was left out or changed

    def __post_init__(self) -> None:
        """Makes the name valid Unicode, which JSON needs and a file's name may not be."""
        object.__setattr__(self, "name", self.name.encode(errors="replace").decode())

    @property
    def rate(self) -> float | None:
        """Returns the mean requests a second, or None if all have the same time."""
        span_s = self.requests[-1].at_s
        return (len(self.requests) - 1) / span_s if span_s > 0 else None

    def long_request(self) -> PlannedCall:
        """Returns the request whose prompt length is at the 90th percentile."""
        ordered = sorted(self.requests, key=lambda request: request.prompt_tokens)
        return ordered[round(0.9 * (len(ordered) - 1))]

    def with_requests(self, requests: Sequence[PlannedCall], note: str = "") -> "Load":
        """Returns this load with other requests, shifted to start at time 0."""
        start_s = requests[0].at_s
        if start_s:
            requests = [
                replace(request, at_s=round(request.at_s - start_s, 6)) for request in requests
            ]
        return Load(self.name, requests, [*self.notes, note] if note else self.notes)


def piece_of(*parts: object) -> int:
    """Returns a piece's number, which unlike `hash` is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=7).digest())
