"""One request's blocks on one worker: its own, and those it borrows from the cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from shoal.services.scheduler.keys import Key
from shoal.services.scheduler.shelf import Entry, Owner, Shelf


@dataclass(frozen=True)
class Need:
    blocks: int
    prefix: Sequence[Key] = ()  # as far as these are cached, they stand in for the first blocks
    # Cached blocks that a handoff may prove usable, by their place in the table. Until then
    # each needs a block of the request's own as well.
    hopes: Mapping[Key, int] = field(default_factory=dict)
    skipped: int = 0  # places that come before `blocks` in the table, and are out of sight

    def hits(self, shelf: Shelf) -> list[Key]:
        return list(takewhile(shelf.entries.__contains__, self.prefix[self.skipped :]))

    def cost(self, shelf: Shelf) -> int:
        """Of the available blocks. A hit that others have pinned costs nothing."""
        return self.blocks - sum(shelf.entries[key].pins > 0 for key in self.hits(shelf))


class Hold:
    """Its blocks return to the shelf when the last user lets go.

    The request is one user. A step, a copy or a transfer that touches the blocks is another,
    since it runs on after its request is cancelled. A borrowed block is never written to.
    """

    def __init__(self, shelf: Shelf, need: Need, released: Callable[[], None]) -> None:
        """The need's cost must be available."""
        self._shelf = shelf
        self._released = released
        self.users = 1
        hits = need.hits(shelf)
        self.skipped = need.skipped  # leading places, whose entries in the table mean nothing
        self._borrowed = {key: index for index, key in enumerate(hits, need.skipped)}
        self.blocks = [0] * need.skipped + [shelf.pin(key).slots[0] for key in hits]  # the table
        self.hits = len(self.blocks)  # the leading places that need no computing
        wanted = need.blocks - len(hits)
        for key, index in need.hopes.items():
            entry = shelf.entries.get(key)
            if entry is not None and (entry.pins or shelf.available > wanted):
                shelf.pin(key)
                self._borrowed[key] = index
        self._own: dict[int, int] = {}  # by place in the table
        self.evicted: list[Entry] = []  # still in our blocks, for whoever wants to save them
        self.grow(wanted)

    def grow(self, count: int) -> None:
        taken, evicted = self._shelf.take(count)
        self._own.update(enumerate(taken, len(self.blocks)))
        self.blocks += taken
        self.evicted += evicted

    def shrink(self, places: int) -> None:
        """Returns the blocks after the table's first places, which nothing may use any more."""
        self._shelf.give_back([self._own.pop(index) for index in range(places, len(self.blocks))])
        del self.blocks[places:]
        self._released()

    def borrow(self, index: int, key: Key) -> bool:
        """Puts the cached block in the table, if we have it pinned."""
        if key in self._borrowed:
            self.blocks[index] = self._shelf.entries[key].slots[0]
        return key in self._borrowed

    def make_private(self, index: int) -> bool:
        """Puts our own block back in the table. True if a borrowed one was there."""
        was, self.blocks[index] = self.blocks[index], self._own[index]
        return was != self.blocks[index]

    def prefer_cached(self, index: int, key: Key) -> None:
        """Swaps our block for an equal one that is cached. No step may be using the table."""
        if key in self._shelf.entries and key not in self._borrowed:
            self._borrowed[key] = index
            self.blocks[index] = self._shelf.pin(key).slots[0]

    def settle(self) -> None:
        """Returns whatever did not end up in the table."""
        unused = [index for index, block in self._own.items() if self.blocks[index] != block]
        self._shelf.give_back([self._own.pop(index) for index in unused])
        entries = self._shelf.entries
        unwanted = [k for k, at in self._borrowed.items() if self.blocks[at] != entries[k].slots[0]]
        for key in unwanted:
            del self._borrowed[key]
        self._shelf.unpin(unwanted)

    def publish(self, index: int, key: Key, owner: Owner) -> None:
        """Shares one of our blocks, which must never be written to again."""
        shelf = self._shelf
        if index in self._own and key not in shelf.entries and shelf.make_allowance(owner, 1):
            shelf.put(key, [self._own.pop(index)], owner)
            self._borrowed[key] = index

    def skip(self, places: int) -> None:
        """Returns the blocks of the table's first places, which no step may read any more."""
        if places <= self.skipped:
            return
        passed = range(self.skipped, places)
        self._shelf.give_back([self._own.pop(index) for index in passed if index in self._own])
        keys = [key for key, index in self._borrowed.items() if index < places]
        self._shelf.unpin(sorted(keys, key=self._borrowed.pop))
        self.skipped = places
        self._released()

    def pin(self) -> None:
        self.users += 1

    def unpin(self) -> None:
        self.users -= 1
        if self.users == 0:
            self._shelf.give_back(list(self._own.values()))
            self._shelf.unpin(sorted(self._borrowed, key=self._borrowed.__getitem__))
            self._released()
