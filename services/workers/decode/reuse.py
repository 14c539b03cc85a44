"""What one attempt takes from a decode worker's prefix cache, and what it leaves there."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from shoal.proto import worker_pb2 as pb
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.blocks import out_of_sight
from shoal.services.kv_cache.handoff_state import hopes_for, need_for
from shoal.services.kv_cache.keys import Key, chain, reusable_blocks, under
from shoal.services.kv_cache.warm import can_stay_warm, filled_flags_of, find_warm, keep_warm
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.handoff_layout import HandoffLayout
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.wire import owner_of
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.sequence import DecodeSequence


@dataclass(frozen=True)
class PrefixKeys:
    """An attempt's block hashes, with what it may look up and share under them."""

    layout: HandoffLayout
    owner: Owner
    root: bytes
    digests: list[bytes]  # of every whole block of the known tokens
    reusable: list[bytes]  # the leading ones, whose blocks may come from the cache
    handoff_digests: list[bytes]  # under which a handoff's blocks are shared
    request: AllocationRequest  # as it is if no block is warm
    hands_off: bool
    starts_warm: bool
    stays_warm: bool


def prefix_keys(
    setup: WorkerSetup,
    request: pb.DecodeRequest,
    tokens: Sequence[int],
    layout: HandoffLayout,
    blocks: int,
) -> PrefixKeys:
    """Hashes the known tokens, and plans an allocation of so many blocks. It reads no cache."""
    recipe, size, length, spec = layout.recipe, setup.block_size, len(layout.tokens), setup.spec
    is_exact, hands_off = recipe.form == EXACT.form, request.placement.HasField("prefill")
    digests = chain(request.scope.root, tokens, size) if layout.has_one_table else []
    # Only an exact answer has the same cache as a prompt of the same tokens.
    reusable = digests[: layout.shareable_tokens((len(tokens) if is_exact else length) - 1) // size]
    # A cached block holds no log-probabilities. Repairing a shared one takes a new block, which a
    # request that has been preempted must never lack.
    if request.HasField("prompt_logprobs") or (request.preempted and recipe.decode_repair):
        reusable = []
    handoff_digests = under(recipe, reusable[: reusable_blocks(length, size)], length, size)

    if not hands_off:
        hits = () if spec.recurrence else [(EXACT.form, digest) for digest in reusable]
        wanted = AllocationRequest(blocks, hits)
    elif spec.recurrence:  # with no state to resume from, a cached block only spares a read
        with_state = layout.blocks_needed(length) + setup.state_blocks
        wanted = AllocationRequest(max(blocks, with_state), (), hopes_for(recipe, handoff_digests))
    else:
        skipped = out_of_sight(layout.decode_start, spec.window) // size
        wanted = need_for(blocks, recipe, reusable if is_exact else handoff_digests, skipped)

    must_be_cold = request.deterministic or bool(request.tiles)
    stays_warm = can_stay_warm(recipe, spec.window, spec.recurrence is not None, must_be_cold)
    return PrefixKeys(
        layout,
        owner_of(request.scope, setup.ranks("decode")),
        request.scope.root,
        digests,
        reusable,
        handoff_digests,
        wanted,
        hands_off,
        # A resumed answer must be replayed on a cache that does not depend on this worker's past.
        starts_warm=stays_warm and not request.answer,
        stays_warm=stays_warm,
    )


class PrefixReuse:
    """An attempt's blocks. Exact ones are shared once computed, and others kept warm at the end."""

    def __init__(
        self, cache: DecodeCache, keys: PrefixKeys, allocation: Allocation, warm: Sequence[Key]
    ) -> None:
        """The allocation starts with the `warm` blocks."""
        recipe, self._block_size = keys.layout.recipe, keys.layout.model.cache.block_size
        self._cache = cache
        self._keys = keys
        self._digests = list(keys.digests)  # which grow with the answer
        self._published = 0  # blocks
        self.allocation = allocation
        flags = b"".join(filled_flags_of(cache.manager, k, recipe, self._block_size) for k in warm)
        # This has a flag for each row of the prompt, which is set while the row is filled.
        self.filled = bytearray(flags.ljust(len(keys.layout.tokens), b"\0"))
        runs_exactly = not keys.hands_off and all(form == EXACT.form for form, _ in warm)
        self.is_exact = runs_exactly or recipe.form == EXACT.form
        self.warm_tokens = 0 if runs_exactly else len(flags)

    @classmethod
    @asynccontextmanager
    async def allocate(cls, cache: DecodeCache, keys: PrefixKeys) -> AsyncIterator[Self]:
        """Holds the attempt's block table, which starts with the blocks that are cached."""
        layout, request, warm = keys.layout, keys.request, []
        if keys.starts_warm:
            shape = len(layout.tokens), layout.model.cache.block_size
            digests = keys.reusable, keys.handoff_digests
            warm = find_warm(cache.manager, layout.recipe, *digests, *shape)
        if warm:
            hopes = {key: index for key, index in request.hopes.items() if index >= len(warm)}
            request = replace(request, prefix=[*warm, *request.prefix[len(warm) :]], hopes=hopes)
        async with cache.allocate(request, keys.owner) as allocation:
            # While we waited for room, some may have been evicted or replaced.
            yield cls(cache, keys, allocation, warm[: allocation.hits])

    @contextmanager
    def sharing(self, sequence: DecodeSequence) -> Iterator[None]:
        """Shares the sequence's blocks while it is stepped and after it has ended."""
        coming = []
        if self.is_exact:
            uncomputed = self._keys.reusable[sequence.computed // self._block_size :]
            coming = [(EXACT.form, digest) for digest in uncomputed]
        elif self._keys.stays_warm:
            self.allocation.before_release = partial(self._keep_warm, sequence)
        with self._cache.computing(self.allocation, coming):
            try:
                yield
            finally:
                self.publish(sequence)

    def publish(self, sequence: DecodeSequence) -> None:
        """Shares an exact sequence's final blocks, which not even a running step writes to."""
        if self.is_exact and (digests := self._final_digests(sequence, self._published)):
            keys = [(EXACT.form, digest) for digest in digests]
            self._cache.publish(self.allocation, keys, self._published, self._keys.owner)
            self._published += len(keys)

    def exact_keys(self) -> list[Key]:
        """Returns the keys of the exact blocks that have been shared so far."""
        return [(EXACT.form, digest) for digest in self._digests[: self._published]]

    def slide_window(self, sequence: DecodeSequence, position: int) -> None:
        """Frees the blocks that a sliding window has passed by this position."""
        passed = out_of_sight(position, self._keys.layout.model.spec.window) // self._block_size
        if passed > self.allocation.skipped:
            self.publish(sequence)
            self.allocation.skip(passed)

    def _keep_warm(self, sequence: DecodeSequence) -> None:
        if sequence.copies or sequence.opening:  # it ended before these blocks were written
            return
        for row in sequence.repair:
            self.filled[row] = 1
        recipe, owner, size = self._keys.layout.recipe, self._keys.owner, self._block_size
        digests = self._final_digests(sequence, 0)
        keep_warm(self.allocation, recipe, digests, bytes(self.filled), size, owner)

    def _final_digests(self, sequence: DecodeSequence, start: int) -> list[bytes]:
        """Returns the digests of the shareable blocks from `start` on. It hashes only new ones."""
        digests, size = self._digests, self._block_size
        end = self._keys.layout.shareable_tokens(sequence.computed) // size
        unhashed = sequence.tokens[len(digests) * size : end * size]
        digests += chain(digests[-1] if digests else self._keys.root, unhashed, size)
        return digests[start:end]
