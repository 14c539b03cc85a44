"""One request's blocks on one worker: its own, and those it borrows from the cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from shoal.services.kv_cache.block_manager import BlockManager, CachedBlock, Owner
from shoal.services.kv_cache.keys import Key


@dataclass(frozen=True)
class AllocationRequest:
    blocks: int
    prefix: Sequence[Key] = ()  # as far as these are cached, they stand in for the first blocks
    # Cached blocks that a handoff may prove usable, by their place in the table. Until then
    # each needs a block of the request's own as well.
    hopes: Mapping[Key, int] = field(default_factory=dict)
    skipped: int = 0  # places that come before `blocks` in the table, and are out of sight

    def hits(self, manager: BlockManager) -> list[Key]:
        return list(takewhile(manager.entries.__contains__, self.prefix[self.skipped :]))

    def cost(self, manager: BlockManager) -> int:
        """Of the available blocks. A hit that others have pinned costs nothing."""
        return self.blocks - sum(manager.entries[key].pins > 0 for key in self.hits(manager))


class Allocation:
    """Its blocks return to the block manager when the last user lets go.

    The request is one user. A step, a copy or a transfer that touches the blocks is another,
    since it runs on after its request is cancelled. A borrowed block is never written to.
    """

    def __init__(
        self, manager: BlockManager, need: AllocationRequest, released: Callable[[], None]
    ) -> None:
        """The need's cost must be available."""
        self._manager = manager
        self._released = released
        self.users = 1
        self.before_release: Callable[[], None] | None = None  # called when the last user has gone
        hits = need.hits(manager)
        self.skipped = need.skipped  # leading places, whose entries in the table mean nothing
        self._borrowed = {key: index for index, key in enumerate(hits, need.skipped)}
        self.blocks = [0] * need.skipped + [manager.pin(key).slots[0] for key in hits]  # the table
        self.hits = len(self.blocks)  # the leading places that need no computing
        wanted = need.blocks - len(hits)
        for key, index in need.hopes.items():
            entry = manager.entries.get(key)
            if entry is not None and (entry.pins or manager.available > wanted):
                manager.pin(key)
                self._borrowed[key] = index
        self._own: dict[int, int] = {}  # by place in the table
        self.evicted: list[CachedBlock] = []  # still in our blocks, for whoever wants to save them
        self.grow(wanted)

    def grow(self, count: int) -> None:
        taken, evicted = self._manager.take(count)
        self._own.update(enumerate(taken, len(self.blocks)))
        self.blocks += taken
        self.evicted += evicted

    def shrink(self, places: int) -> None:
        """Returns the blocks after the table's first places, which nothing may use any more."""
        self._manager.give_back([self._own.pop(index) for index in range(places, len(self.blocks))])
        del self.blocks[places:]
        self._released()

    def borrow(self, index: int, key: Key) -> bool:
        """Puts the cached block in the table, if we have it pinned."""
        if key in self._borrowed:
            self.blocks[index] = self._manager.entries[key].slots[0]
        return key in self._borrowed

    def make_private(self, index: int) -> bool:
        """Puts our own block back in the table. True if a borrowed one was there."""
        was, self.blocks[index] = self.blocks[index], self._own[index]
        return was != self.blocks[index]

    def prefer_cached(self, index: int, key: Key) -> None:
        """Swaps our block for an equal one that is cached. No step may be using the table."""
        if key in self._manager.entries and key not in self._borrowed:
            self._borrowed[key] = index
            self.blocks[index] = self._manager.pin(key).slots[0]

    def settle(self) -> None:
        """Returns whatever did not end up in the table."""
        unused = [index for index, block in self._own.items() if self.blocks[index] != block]
        self._manager.give_back([self._own.pop(index) for index in unused])
        entries = self._manager.entries
        unwanted = [k for k, at in self._borrowed.items() if self.blocks[at] != entries[k].slots[0]]
        for key in unwanted:
            del self._borrowed[key]
        self._manager.unpin(unwanted)

    def publish(self, index: int, key: Key, owner: Owner, filled: bytes = b"") -> None:
        """Shares one of our blocks, which must never be written to again."""
        manager = self._manager
        if index in self._own and key not in manager.entries and manager.make_allowance(owner, 1):
            manager.put(key, [self._own.pop(index)], owner, filled)
            self._borrowed[key] = index

    def supersede(self, index: int, key: Key, owner: Owner, filled: bytes) -> None:
        """Publishes a block in place of the cached one of this key, unless that is in use."""
        older = self._manager.entries.get(key)
        if index in self._own and older is not None and not older.pins:
            self._manager.discard([key])
        self.publish(index, key, owner, filled)

    def borrowed(self) -> dict[int, Key]:
        """Returns the keys of the table's cached blocks by their places, once it has settled."""
        return {index: key for key, index in self._borrowed.items()}

    def shared_places(self) -> set[int]:
        """Returns the places in the table whose blocks must not be written to."""
        return set(self._borrowed.values()).difference(self._own)

    def take_over(self, key: Key) -> bool:
        """Takes a borrowed block out of the cache as our own, if nobody else has it pinned."""
        if self._manager.entries[key].pins > 1:
            return False
        self._own[self._borrowed.pop(key)] = self._manager.withdraw(key).slots[0]
        return True

    def replace(self, index: int) -> tuple[int, int]:
        """Puts a new block in a borrowed one's place, and returns both, for the caller to copy.

        The borrowed one stays pinned until `settle`.
        """
        (taken,), evicted = self._manager.take(1)
        borrowed, self.blocks[index], self._own[index] = self.blocks[index], taken, taken
        self.evicted += evicted
        return borrowed, taken

    def skip(self, places: int) -> None:
        """Returns the blocks of the table's first places, which no step may read any more."""
        if places <= self.skipped:
            return
        passed = range(self.skipped, places)
        self._manager.give_back([self._own.pop(index) for index in passed if index in self._own])
        keys = [key for key, index in self._borrowed.items() if index < places]
        self._manager.unpin(sorted(keys, key=self._borrowed.pop))
        self.skipped = places
        self._released()

    def pin(self) -> None:
        self.users += 1

    def unpin(self) -> None:
        self.users -= 1
        if self.users == 0:
            if self.before_release is not None:
                self.before_release()
                self.before_release = None
            self._manager.give_back(list(self._own.values()))
            self._manager.unpin(sorted(self._borrowed, key=self._borrowed.__getitem__))
            self._released()
