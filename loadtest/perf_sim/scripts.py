"""A load made ready for the simulator: each prompt as the digests of its blocks."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.services.capacity.sizing import Visit
from shoal.services.kv_cache.keys import reusable_blocks

Arrival = tuple[float, PlannedCall, Sequence[bytes]]
"""When, what, and its digests."""

_MOST_BLOCKS = 40_000  # in all; larger loads get larger blocks, or simulating them would be slow
_FEWEST_BLOCKS = 12  # in a usual request


class Script:
    def __init__(self, load: Load, block_size: int, coarsen: bool = True) -> None:
        self.load = load
        self.requests = requests = load.requests
        usual = fmean(one.prompt_tokens + one.output_tokens for one in requests)
        blocks = max(_MOST_BLOCKS / len(requests), _FEWEST_BLOCKS)
        coarse = 2 ** round(math.log2(max(usual / blocks, 1)))
        self.block_size = max(coarse, block_size) if coarsen else block_size
        openings = Counter(one.pieces[0] for one in requests if one.pieces)
        shares = max(openings.values(), default=0) > 1
        self._digests = [self._chain(n, one) if shares else [] for n, one in enumerate(requests)]

    def once(self) -> Iterator[Arrival]:
        return zip((one.at_s for one in self.requests), self.requests, self._digests, strict=True)

    def repeated(self, rate: float, first_lap: int = 0) -> Iterator[Arrival]:
        """For ever, at this mean rate. Lap 0 starts at time 0, and no two laps share a prefix."""
        stretch, lap = (self.load.rate or rate) / rate, first_lap
        while True:
            start_s, salt = lap * len(self.requests) / rate, lap.to_bytes(4, signed=True)
            for at_s, request, digests in self.once():
                yield start_s + at_s * stretch, request, [digest + salt for digest in digests]
            lap += 1

    def visits(self, recipe: str, shortest_handoff: float) -> list[Visit]:
        """As if the caches had room for everything."""
        seen: set[bytes] = set()
        visits = []
        for at_s, one, digests in self.once():
            cached = self.block_size * sum(digest in seen for digest in digests)
            seen.update(digests)
            name = recipe if one.prompt_tokens >= shortest_handoff else None
            visits.append(Visit(at_s, name, one.prompt_tokens, cached, one.output_tokens))
        return visits

    def _chain(self, number: int, request: PlannedCall) -> list[bytes]:
        """Hashing the pieces that a block spans is far quicker than hashing made-up tokens."""
        size, ends = self.block_size, request.piece_ends()
        digests, before, piece = [], 0, 0
        for block in range(reusable_blocks(request.prompt_tokens, size)):
            first = piece
            while piece < len(ends) and ends[piece] < (block + 1) * size:
                piece += 1
            own = () if piece < len(ends) else (number, -2)
            before = hash((before, block, *request.pieces[first : piece + 1], *own))
            digests.append(before.to_bytes(8, signed=True))
        return digests
