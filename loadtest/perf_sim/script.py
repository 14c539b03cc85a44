"""Prepares a load for the simulator, which knows a prompt only by its blocks' digests."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.services.capacity.sizing import Visit
from shoal.services.kv_cache.keys import reusable_blocks

Arrival = tuple[float, PlannedCall, Sequence[bytes]]
"""A request's time of arrival, its lengths, and the digests of its prompt's blocks."""

_MOST_BLOCKS = 40_000  # in all; larger loads get larger blocks, or simulating them would be slow
_FEWEST_BLOCKS = 12  # in a request of mean length


class Script:
    """A load's arrivals, to be played once or in a loop at any rate."""

    def __init__(self, load: Load, block_size: int, coarsen: bool = True) -> None:
        self.load = load
        self.requests = requests = load.requests
        mean_tokens = fmean(request.prompt_tokens + request.output_tokens for request in requests)
        blocks = max(_MOST_BLOCKS / len(requests), _FEWEST_BLOCKS)
        coarse_size = 2 ** round(math.log2(max(mean_tokens / blocks, 1)))
        self.block_size = max(coarse_size, block_size) if coarsen else block_size
        first_pieces = Counter(request.pieces[0] for request in requests if request.pieces)
        has_shared_prefixes = max(first_pieces.values(), default=0) > 1
        self._digests = [
            self._block_digests(n, request) if has_shared_prefixes else []
            for n, request in enumerate(requests)
        ]

    def once(self) -> Iterator[Arrival]:
        return zip(
            (request.at_s for request in self.requests), self.requests, self._digests, strict=True
        )

    def repeated(self, rate: float, first_lap: int = 0) -> Iterator[Arrival]:
        """Loops for ever at this mean rate. Lap 0 starts at time 0, and laps share no prefix."""
        time_scale, lap = (self.load.rate or rate) / rate, first_lap
        while True:
            start_s, salt = lap * len(self.requests) / rate, lap.to_bytes(4, signed=True)
            for at_s, request, digests in self.once():
                yield start_s + at_s * time_scale, request, [digest + salt for digest in digests]
            lap += 1

    def visits(self, recipe: str, shortest_handoff: float) -> list[Visit]:
        """Returns the requests for the quick estimate, as if no cache ever evicted a block."""
        seen: set[bytes] = set()
        visits = []
        for at_s, request, digests in self.once():
            cached = self.block_size * sum(digest in seen for digest in digests)
            seen.update(digests)
            name = recipe if request.prompt_tokens >= shortest_handoff else None
            visits.append(Visit(at_s, name, request.prompt_tokens, cached, request.output_tokens))
        return visits

    def _block_digests(self, number: int, request: PlannedCall) -> list[bytes]:
        """Hashes the pieces that each block spans, which is far quicker than hashing tokens."""
        size, ends = self.block_size, request.piece_ends()
        digests, digest, piece = [], 0, 0
        for block in range(reusable_blocks(request.prompt_tokens, size)):
            first = piece
            while piece < len(ends) and ends[piece] < (block + 1) * size:
                piece += 1
            unique = () if piece < len(ends) else (number, -2)
            digest = hash((digest, block, *request.pieces[first : piece + 1], *unique))
            digests.append(digest.to_bytes(8, signed=True))
        return digests
