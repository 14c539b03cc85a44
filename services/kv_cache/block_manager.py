"""Accounts for one level of a worker's cache: what is free, what is in use, and what is cached."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shoal.services.kv_cache.blocks import FreeBlocks
from shoal.services.kv_cache.keys import Key


@dataclass(frozen=True)
class Owner:
    """The tenant whose request cached a block, with its quota."""

    name: str = ""
    cap_bytes: int | None = None


@dataclass(eq=False)
class CachedBlock:
    """A block in the prefix cache. It cannot be evicted while it is pinned."""

    key: Key
    slots: Sequence[int]  # one block of a pool, or several pages of a tier
    owner: Owner
    pins: int = 1
    hits: int = 0
    filled: bytes = b""  # in a warm block, a flag for each of its rows of the prompt


class BlockManager:
    """Hands out equal slots of memory, and evicts unpinned blocks, least recently used first.

    `on_change` is called with +1 for each key that is cached, and with -1 for each that leaves.
    """

    def __init__(self, total: int, slot_bytes: int, on_change: Callable[[Key, int], None]) -> None:
        self.total = total
        self.entries: dict[Key, CachedBlock] = {}
        self.idle_slots = 0
        self._slot_bytes = slot_bytes
        self._on_change = on_change
        self._free = FreeBlocks(total)
        self._idle: OrderedDict[Key, None] = OrderedDict()
        self._idle_of: defaultdict[str, OrderedDict[Key, None]] = defaultdict(OrderedDict)
        self._slots_of: Counter[str] = Counter()

    @property
    def available(self) -> int:
        return self._free.count + self.idle_slots

    @property
    def cached_slots(self) -> int:
        return sum(list(self._slots_of.values()))  # a copy, since another thread may add an owner

    @property
    def cached_bytes(self) -> int:
        return self.cached_slots * self._slot_bytes

    def take(self, count: int) -> tuple[list[int], list[CachedBlock]]:
        """Returns slots for the caller's use, and the blocks that were evicted to free them."""
        if count > self.available:
            raise ValueError(f"{count} slots were asked for, and {self.available} are available")
        evicted = []
        while self._free.count < count:
            evicted.append(self._evict(next(iter(self._idle))))
        return self._free.take(count), evicted

    def give_back(self, slots: Sequence[int]) -> None:
        self._free.give_back(slots)

    def make_allowance(self, owner: Owner, slots: int) -> bool:
        """Evicts the owner's oldest blocks until so many more slots fit its quota, if they can."""
        if owner.cap_bytes is None:
            return True
        limit, idle = owner.cap_bytes // self._slot_bytes - slots, self._idle_of[owner.name]
        while self._slots_of[owner.name] > limit and idle:
            self._evict(next(iter(idle)))
        return self._slots_of[owner.name] <= limit

    def put(self, key: Key, slots: Sequence[int], owner: Owner, filled: bytes = b"") -> None:
        """Caches slots that were taken, as a block that the caller then has pinned."""
        if key in self.entries:
            raise ValueError("the key is cached already")
        self.entries[key] = CachedBlock(key, slots, owner, filled=filled)
        self._slots_of[owner.name] += len(slots)
        self._on_change(key, +1)

    def pin(self, key: Key) -> CachedBlock:
        entry = self.entries[key]
        if entry.pins == 0:
            self._leave_idle(entry)
        entry.pins += 1
        return entry

    def unpin(self, keys: Iterable[Key]) -> None:
        """Unpins blocks given in a prompt's order. Its end, useless alone, is evicted first."""
        for key in reversed(list(keys)):
            entry = self.entries[key]
            entry.pins -= 1
            if entry.pins == 0:
                self._idle[key] = self._idle_of[entry.owner.name][key] = None
                self.idle_slots += len(entry.slots)

    def discard(self, keys: Iterable[Key]) -> None:
        """Evicts these blocks, which nobody may have pinned."""
        for key in keys:
            self._evict(key)

    def withdraw(self, key: Key) -> CachedBlock:
        """Undoes `put` for a block that only the caller has pinned, which keeps its slots."""
        entry = self.entries.pop(key)
        self._slots_of[entry.owner.name] -= len(entry.slots)
        self._on_change(key, -1)
        return entry

    def _leave_idle(self, entry: CachedBlock) -> None:
        del self._idle[entry.key], self._idle_of[entry.owner.name][entry.key]
        self.idle_slots -= len(entry.slots)

    def _evict(self, key: Key) -> CachedBlock:
        entry = self.withdraw(key)
        self._leave_idle(entry)
        self._free.give_back(entry.slots)
        return entry
