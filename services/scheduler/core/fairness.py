"""Queues work so that each tenant gets it done in proportion to its weight."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class _TenantQueue(Generic[Item]):
    weight: float
    served: float  # on the queue's clock, which counts seconds of work for each unit of weight
    work_s: float = 0.0
    items: OrderedDict[Item, float] = field(default_factory=OrderedDict)

    @property
    def next_done(self) -> float:
        return self.served + next(iter(self.items.values())) / self.weight


class FairQueue(Generic[Item]):
    """A self-clocked fair queue. No call's cost depends on how many items wait."""

    def __init__(self) -> None:
        self._queues: dict[str, _TenantQueue[Item]] = {}
        self._clock = 0.0
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, item: Item, tenant: str, weight: float, work_s: float) -> None:
        queue = self._queues.setdefault(tenant, _TenantQueue(weight, self._clock))
        queue.items[item] = work_s
        queue.work_s += work_s
        self._count += 1

    def head(self) -> Item:
        """Returns the item to serve next, and leaves it in the queue."""
        return next(iter(min(self._queues.values(), key=lambda queue: queue.next_done).items))

    def remove(self, item: Item, tenant: str, served: bool) -> None:
        """Removes an item. Its work counts against its tenant only if it was `served`."""
        queue = self._queues[tenant]
        work_s = queue.items.pop(item)
        queue.work_s -= work_s
        self._count -= 1
        if served:
            queue.served += work_s / queue.weight
            self._clock = max(self._clock, queue.served)
        if not queue.items:
            del self._queues[tenant]

    def work_ahead_s(self, tenant: str, weight: float, work_s: float) -> float:
        """Returns how much of the waiting work would be done before a new item of this tenant."""
        waiting = self._queues.get(tenant)
        finish = (work_s + (waiting.work_s if waiting else 0)) / weight
        return sum(min(queue.work_s, finish * queue.weight) for queue in self._queues.values())
