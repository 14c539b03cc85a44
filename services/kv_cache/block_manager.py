"""One tier of one worker's memory: what is free, what is lent, and what is cached."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shoal.services.kv_cache.blocks import FreeBlocks
from shoal.services.kv_cache.keys import Key


@dataclass(frozen=True)
class Owner:
    """The tenant whose request cached a block."""

    name: str = ""
    cap_bytes: int | None = None


@dataclass(eq=False)
class CachedBlock:
    key: Key
    slots: Sequence[int]
    owner: Owner
    pins: int = 1
    hits: int = 0
    filled: bytes = b""  # in a warm block, a flag for each of its rows of the prompt


class BlockManager:
    """Memory comes in equal slots. An entry that nobody pins is evicted, least recent first.

    `notice` hears of each key that arrives, with +1, and of each that goes, with -1.
    """

    def __init__(self, total: int, slot_bytes: int, notice: Callable[[Key, int], None]) -> None:
        self.total = total
        self.entries: dict[Key, CachedBlock] = {}
        self.idle_slots = 0
        self._slot_bytes = slot_bytes
        self._notice = notice
        self._free = FreeBlocks(total)
        self._idle: OrderedDict[Key, None] = OrderedDict()
        self._idle_of: defaultdict[str, OrderedDict[Key, None]] = defaultdict(OrderedDict)
        self._slots_of: Counter[str] = Counter()

    @property
    def available(self) -> int:
        return self._free.count + self.idle_slots

    @property
    def cached_slots(self) -> int:
        return sum(list(self._slots_of.values()))

    def take(self, count: int) -> tuple[list[int], list[CachedBlock]]:
        """Slots for the caller's own use, and the entries that were evicted to free them."""
        if count > self.available:
            raise ValueError(f"{count} slots were asked for, and {self.available} are available")
        evicted = []
        while self._free.count < count:
            evicted.append(self._evict(next(iter(self._idle))))
        return self._free.take(count), evicted

    def give_back(self, slots: Sequence[int]) -> None:
        self._free.give_back(slots)

    def make_allowance(self, owner: Owner, slots: int) -> bool:
        """Whether the owner may cache so much more, after dropping its own oldest entries."""
        if owner.cap_bytes is None:
            return True
        most, idle = owner.cap_bytes // self._slot_bytes - slots, self._idle_of[owner.name]
        while self._slots_of[owner.name] > most and idle:
            self._evict(next(iter(idle)))
        return self._slots_of[owner.name] <= most

    def put(self, key: Key, slots: Sequence[int], owner: Owner, filled: bytes = b"") -> None:
        """Turns slots that were taken into an entry, which the caller then has pinned."""
        if key in self.entries:
            raise ValueError("the key is cached already")
        self.entries[key] = CachedBlock(key, slots, owner, filled=filled)
        self._slots_of[owner.name] += len(slots)
        self._notice(key, +1)

    def pin(self, key: Key) -> CachedBlock:
        entry = self.entries[key]
        if entry.pins == 0:
            self._leave_idle(entry)
        entry.pins += 1
        return entry

    def unpin(self, keys: Iterable[Key]) -> None:
        """Give them in a prompt's order. Its end is then evicted first, being useless alone."""
        for key in reversed(list(keys)):
            entry = self.entries[key]
            entry.pins -= 1
            if entry.pins == 0:
                self._idle[key] = self._idle_of[entry.owner.name][key] = None
                self.idle_slots += len(entry.slots)

    def discard(self, keys: Iterable[Key]) -> None:
        """Nobody may have them pinned."""
        for key in keys:
            self._evict(key)

    def withdraw(self, key: Key) -> CachedBlock:
        """The reverse of `put`, for an entry that the caller alone has pinned."""
        entry = self.entries.pop(key)
        self._slots_of[entry.owner.name] -= len(entry.slots)
        self._notice(key, -1)
        return entry

    def _leave_idle(self, entry: CachedBlock) -> None:
        del self._idle[entry.key], self._idle_of[entry.owner.name][entry.key]
        self.idle_slots -= len(entry.slots)

    def _evict(self, key: Key) -> CachedBlock:
        entry = self.withdraw(key)
        self._leave_idle(entry)
        self._free.give_back(entry.slots)
        return entry
