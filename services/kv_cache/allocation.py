"""One request's block table on one worker: its private blocks, and those it borrows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from shoal.services.kv_cache.block_manager import BlockManager, CachedBlock, Owner
from shoal.services.kv_cache.keys import Key


@dataclass(frozen=True)
class AllocationRequest:
    """The blocks that a request needs, and the cached ones that could serve it."""

    blocks: int
    prefix: Sequence[Key] = ()  # as far as these are cached, they stand in for the first blocks
    # Cached blocks that a handoff may prove usable, with their indexes in the table. Until then
    # each needs a private block as well.
    hopes: Mapping[Key, int] = field(default_factory=dict)
    skipped: int = 0  # table entries before `blocks`, which a sliding window has passed

    def hits(self, manager: BlockManager) -> list[Key]:
        """Returns the keys of the prefix's leading blocks, as far as they are cached."""
        return list(takewhile(manager.entries.__contains__, self.prefix[self.skipped :]))

    def cost(self, manager: BlockManager) -> int:
        """Returns the available blocks that this would use. A hit that others pin uses none."""
        return self.blocks - sum(manager.entries[key].pins > 0 for key in self.hits(manager))


class Allocation:
    """A block table, whose blocks return to the block manager when its last user unpins it.

    The request is one user. A step, a copy or a transfer that touches the blocks is another, since
    it runs on after its request is cancelled. A borrowed block is never written to.
    """

    def __init__(
        self, manager: BlockManager, request: AllocationRequest, on_release: Callable[[], None]
    ) -> None:
        """Takes the request's blocks, whose cost must be available.

        `on_release` is called whenever blocks have gone back to the manager.
        """
        self._manager = manager
        self._on_release = on_release
        self.users = 1
        self.before_release: Callable[[], None] | None = None  # called when the last user has gone
        hits = request.hits(manager)
        self.skipped = request.skipped  # leading entries of the table, which mean nothing
        self._borrowed = {key: index for index, key in enumerate(hits, request.skipped)}
        self.blocks = [0] * request.skipped + [
            manager.pin(key).slots[0] for key in hits
        ]  # the table
        self.hits = len(self.blocks)  # leading blocks that need no computing
        wanted = request.blocks - len(hits)
        for key, index in request.hopes.items():
            entry = manager.entries.get(key)
            if entry is not None and (entry.pins or manager.available > wanted):
                manager.pin(key)
                self._borrowed[key] = index
        self._private: dict[int, int] = {}  # by index in the table
        self.evicted: list[CachedBlock] = []  # still in our blocks, for whoever wants to save them
        self.grow(wanted)

    def grow(self, count: int) -> None:
        """Appends so many private blocks to the table."""
        taken, evicted = self._manager.take(count)
        self._private.update(enumerate(taken, len(self.blocks)))
        self.blocks += taken
        self.evicted += evicted

    def shrink(self, length: int) -> None:
        """Cuts the table to this length, and frees the rest, which nothing may be using."""
        surplus = range(length, len(self.blocks))
        self._manager.give_back([self._private.pop(index) for index in surplus])
        del self.blocks[length:]
        self._on_release()

    def borrow(self, index: int, key: Key) -> bool:
        """Puts the cached block in the table, if it is pinned here. Returns whether it is."""
        if key in self._borrowed:
            self.blocks[index] = self._manager.entries[key].slots[0]
        return key in self._borrowed

    def make_private(self, index: int) -> bool:
        """Puts the private block back in the table. Returns whether a borrowed one was there."""
        previous, self.blocks[index] = self.blocks[index], self._private[index]
        return previous != self.blocks[index]

    def prefer_cached(self, index: int, key: Key) -> None:
        """Swaps a private block for an equal cached one. No step may be using the table."""
        if key in self._manager.entries and key not in self._borrowed:
            self._borrowed[key] = index
            self.blocks[index] = self._manager.pin(key).slots[0]

    def settle(self) -> None:
        """Releases the private and the borrowed blocks that did not end up in the table."""
        unused = [index for index, block in self._private.items() if self.blocks[index] != block]
        self._manager.give_back([self._private.pop(index) for index in unused])
        entries = self._manager.entries
        unwanted = [k for k, i in self._borrowed.items() if self.blocks[i] != entries[k].slots[0]]
        for key in unwanted:
            del self._borrowed[key]
        self._manager.unpin(unwanted)

    def publish(self, index: int, key: Key, owner: Owner, filled: bytes = b"") -> None:
        """Caches a private block under this key. It must never be written to again."""
        manager = self._manager
        if (
            index in self._private
            and key not in manager.entries
            and manager.make_allowance(owner, 1)
        ):
            manager.put(key, [self._private.pop(index)], owner, filled)
            self._borrowed[key] = index

    def supersede(self, index: int, key: Key, owner: Owner, filled: bytes) -> None:
        """Publishes a block in place of the cached one of this key, unless that is in use."""
        older = self._manager.entries.get(key)
        if index in self._private and older is not None and not older.pins:
            self._manager.discard([key])
        self.publish(index, key, owner, filled)

    def borrowed(self) -> dict[int, Key]:
        """Returns the keys of the table's cached blocks by index, once it has settled."""
        return {index: key for key, index in self._borrowed.items()}

    def shared_places(self) -> set[int]:
        """Returns the indexes in the table whose blocks must not be written to."""
        return set(self._borrowed.values()).difference(self._private)

    def take_over(self, key: Key) -> bool:
        """Makes a borrowed block private and uncached, unless someone else has it pinned."""
        if self._manager.entries[key].pins > 1:
            return False
        self._private[self._borrowed.pop(key)] = self._manager.withdraw(key).slots[0]
        return True

    def replace(self, index: int) -> tuple[int, int]:
        """Puts a new block in a borrowed one's place, and returns both, for the caller to copy.

        The borrowed one stays pinned until `settle`.
        """
        (taken,), evicted = self._manager.take(1)
        borrowed, self.blocks[index], self._private[index] = self.blocks[index], taken, taken
        self.evicted += evicted
        return borrowed, taken

    def skip(self, length: int) -> None:
        """Releases the table's first `length` blocks, which no step may read any more."""
        if length <= self.skipped:
            return
        passed = range(self.skipped, length)
        self._manager.give_back([self._private.pop(i) for i in passed if i in self._private])
        keys = [key for key, index in self._borrowed.items() if index < length]
        self._manager.unpin(sorted(keys, key=self._borrowed.pop))
        self.skipped = length
        self._on_release()

    def pin(self) -> None:
        self.users += 1

    def unpin(self) -> None:
        self.users -= 1
        if self.users == 0:
            if self.before_release is not None:
                self.before_release()
                self.before_release = None
            self._manager.give_back(list(self._private.values()))
            self._manager.unpin(sorted(self._borrowed, key=self._borrowed.__getitem__))
            self._on_release()
