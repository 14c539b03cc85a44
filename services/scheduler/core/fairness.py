"""A queue in which tenants take turns, each getting work done in proportion to its weight."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class _Line(Generic[Item]):
    weight: float
    served: float  # on the queue's clock, which counts seconds of work for each unit of weight
    work_s: float = 0.0
    items: OrderedDict[Item, float] = field(default_factory=OrderedDict)

    @property
    def next_done(self) -> float:
        return self.served + next(iter(self.items.values())) / self.weight


class FairQueue(Generic[Item]):
    """Self-clocked fair queueing. No call's cost depends on how many items wait."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line[Item]] = {}
        self._clock = 0.0
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, item: Item, tenant: str, weight: float, work_s: float) -> None:
        line = self._lines.setdefault(tenant, _Line(weight, self._clock))
        line.items[item] = work_s
        line.work_s += work_s
        self._count += 1

    def head(self) -> Item:
        return next(iter(min(self._lines.values(), key=lambda line: line.next_done).items))

    def remove(self, item: Item, tenant: str, served: bool) -> None:
        line = self._lines[tenant]
        work_s = line.items.pop(item)
        line.work_s -= work_s
        self._count -= 1
        if served:
            line.served += work_s / line.weight
            self._clock = max(self._clock, line.served)
        if not line.items:
            del self._lines[tenant]

    def work_ahead_s(self, tenant: str, weight: float, work_s: float) -> float:
        """Of what waits now, how much would be done before a new item of this tenant."""
        own = self._lines.get(tenant)
        turn = (work_s + (own.work_s if own else 0)) / weight
        return sum(min(line.work_s, turn * line.weight) for line in self._lines.values())
