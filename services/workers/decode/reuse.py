"""What one attempt takes from a decode worker's prefix cache, and what it leaves there."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.blocks import out_of_sight
from shoal.services.kv_cache.handoff_state import hopes_for, need_for
from shoal.services.kv_cache.keys import Key, chain, reusable_blocks, reusable_chain, under
from shoal.services.kv_cache.warm import filled_flags_of, find_warm, keep_warm
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.setup import WorkerSetup, owner_of
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.handoff_layout import HandoffLayout
from shoal.services.workers.decode.sequence import DecodeSequence


class PrefixReuse:
    """Exact blocks are shared as soon as they are computed. Others are kept warm at the end."""

    def __init__(
        self,
        setup: WorkerSetup,
        cached: DecodeCache,
        request: pb.DecodeRequest,
        layout: HandoffLayout,
    ) -> None:
        self._setup, self._cached, self._request, self._layout = setup, cached, request, layout
        self._recipe = recipe = layout.recipe
        self._size = setup.block_size
        self._hands_off = request.placement.HasField("prefill")
        self.owner = owner_of(request.scope, setup.ranks("decode"))
        self.is_exact = recipe.form == EXACT.form
        is_plain = not (setup.spec.window or setup.spec.recurrence or request.tiles)
        self._stays_warm = recipe.stays_warm and is_plain and not request.deterministic
        self._digests = self._reusable()
        of_the_prompt = self._digests[: reusable_blocks(len(request.tokens), self._size)]
        # These name the blocks that a handoff may share.
        self.of_handoff = under(recipe, of_the_prompt, len(request.tokens), self._size)
        self.filled = bytearray(len(request.tokens))  # a flag for each row that is filled now
        self.warm_tokens = 0
        self._published = 0  # blocks
        self._last_digest = request.scope.root

    @asynccontextmanager
    async def allocate(self, blocks: int) -> AsyncIterator[Allocation]:
        """Holds a table of so many blocks, which starts with those that are cached."""
        manager, warm = self._cached.manager, []
        # A resumed answer must be replayed on a cache that does not depend on this worker's past.
        if self._stays_warm and not self._request.answer:
            length = len(self._request.tokens)
            warm = find_warm(manager, self._recipe, self._digests, length, self._size)
        async with self._cached.allocate(self._need(blocks, warm), self.owner) as allocation:
            # While we waited for room, some may have been evicted or replaced.
            used = warm[: allocation.hits]
            flags = b"".join(
                filled_flags_of(manager, key, self._recipe, self._size) for key in used
            )
            self.filled[: len(flags)] = flags
            if not self._hands_off and all(form == EXACT.form for form, _ in used):
                self.is_exact = True
            else:
                self.warm_tokens = len(flags)
            yield allocation

    @contextmanager
    def sharing(self, sequence: DecodeSequence, allocation: Allocation) -> Iterator[None]:
        """Covers the sequence's steps, once its prompt has been handed off."""
        coming = []
        if self.is_exact:
            coming = [(EXACT.form, one) for one in self._digests[sequence.computed // self._size :]]
        elif self._stays_warm:
            allocation.before_release = partial(self._keep_warm, sequence, allocation)
        with self._cached.computing(allocation, coming):
            try:
                yield
            finally:
                self.publish(sequence, allocation)

    def publish(self, sequence: DecodeSequence, allocation: Allocation) -> None:
        """Shares an exact sequence's final blocks, which not even a running step writes to."""
        start, end = self._published, self._shareable(sequence) // self._size
        if self.is_exact and end > start:
            tokens = sequence.tokens[start * self._size : end * self._size]
            digests = chain(self._last_digest, tokens, self._size)
            keys = [(EXACT.form, digest) for digest in digests]
            self._cached.publish(allocation, keys, start, self.owner)
            self._published, self._last_digest = end, digests[-1]

    def leave_behind(self, sequence: DecodeSequence, allocation: Allocation, position: int) -> None:
        """Gives up the blocks that a sliding window has passed by this position."""
        if (passed := self._out_of_sight(position)) > allocation.skipped:
            self.publish(sequence, allocation)
            allocation.skip(passed)

    def _reusable(self) -> list[bytes]:
        """Returns the digests of the blocks that may come from the cache."""
        request, recipe = self._request, self._recipe
        # A cached block holds no log-probabilities.
        if request.HasField("prompt_logprobs") or recipe.drops:
            return []
        # Repairing a shared block takes a new one, and a request is preempted only once.
        if request.preempted and recipe.decode_repair:
            return []
        # An exact request's answer is as good as its prompt, unless a narrow model wrote it.
        answer = request.answer if self.is_exact and not self._setup.decode_model else ()
        return reusable_chain(request.scope.root, [*request.tokens, *answer], self._size)

    def _need(self, blocks: int, warm: list[Key]) -> AllocationRequest:
        recipe, length = self._recipe, len(self._request.tokens)
        if state_blocks := self._setup.state_blocks:
            if not self._hands_off:
                return AllocationRequest(blocks)
            # With no state to go on from, a cached block can only spare us reading it.
            arriving = self._layout.blocks(length) + state_blocks
            return AllocationRequest(max(blocks, arriving), (), hopes_for(recipe, self.of_handoff))
        if not self._hands_off:
            exact = [(EXACT.form, digest) for digest in self._digests[len(warm) :]]
            return AllocationRequest(blocks, [*warm, *exact])
        digests = self._digests if self.is_exact else self.of_handoff
        need = need_for(blocks, recipe, digests, self._out_of_sight(recipe.decode_start(length)))
        hopes = {key: index for key, index in need.hopes.items() if index >= len(warm)}
        return replace(need, prefix=[*warm, *need.prefix[len(warm) :]], hopes=hopes)

    def _keep_warm(self, sequence: DecodeSequence, allocation: Allocation) -> None:
        if sequence.copies or sequence.opening:  # it ended before these blocks were written
            return
        for row in sequence.repair:
            self.filled[row] = 1
        known = min(len(self._digests), self._shareable(sequence) // self._size)
        rest = sequence.tokens[known * self._size : self._shareable(sequence)]
        last = self._digests[known - 1] if known else self._request.scope.root
        digests = [*self._digests[:known], *chain(last, rest, self._size)]
        keep_warm(allocation, self._recipe, digests, bytes(self.filled), self._size, self.owner)

    def _shareable(self, sequence: DecodeSequence) -> int:
        """Returns the tokens whose cache is final and was written by the full model."""
        is_narrow = self._setup.decode_model is not None
        return min(sequence.computed, sequence.narrow_from) if is_narrow else sequence.computed

    def _out_of_sight(self, position: int) -> int:
        """In blocks."""
        return out_of_sight(position, self._setup.spec.window) // self._size
