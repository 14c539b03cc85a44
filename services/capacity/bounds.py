"""The sizes of a service's pools, and the bounds on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from shoal.services.scheduler.core.messages import ROLES, Role

Counts = Mapping[Role, int]
"""The number of workers in each pool."""


@dataclass(frozen=True)
class PoolBounds:
    """The fewest and the most workers that each pool may have, and the most in all."""

    least: Counts
    most: Counts
    total: int

    def allow(self, counts: Counts) -> bool:
        within = all(self.least[role] <= counts[role] <= self.most[role] for role in ROLES)
        return within and sum(counts.values()) <= self.total

    def __str__(self) -> str:
        ranges = (f"{self.least[role]} to {self.most[role]} {role}" for role in ROLES)
        return f"the bounds are {' and '.join(ranges)} workers, and {self.total} in all"
