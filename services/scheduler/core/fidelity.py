"""Adds up the live audit of each recipe, and decides when a default must give way to a safer one.

A recipe breaks its budget when the lower confidence bound on its share of flipped answers passes
it. That lasts until the service restarts, since a recipe that is not served is not audited.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, field

BUDGETS = {"balanced": 0.01, "fast": 0.1}
"""The share of answers that may have a flip, with the safest recipe first."""

# The bound is looked at after every audit, so each look has to be strict.
_FALSE_ALARM_CHANCE = 0.001
_RECENT_ANSWERS = 2000  # that are judged, so that good months cannot hide a bad day
_REMEMBERED_WORKERS = 4096
_HALVINGS = 30


@dataclass(frozen=True)
class AuditCounts:
    """Counts of audited answers and tokens, and of those that flipped."""

    answers: int = 0
    flipped_answers: int = 0
    sure_tokens: int = 0
    flipped_tokens: int = 0

    def __add__(self, other: "AuditCounts") -> "AuditCounts":
        return AuditCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "AuditCounts") -> "AuditCounts":
        return AuditCounts(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass
class RecipeRecord:
    """One recipe's audit counts, and whether they have broken its budget."""

    budget: float | None
    total: AuditCounts = AuditCounts()
    recent: AuditCounts = AuditCounts()
    lower_bound: float = 0.0  # on the share of flipped answers, among the recent ones
    breach: AuditCounts | None = None  # the recent counts, when they first broke the budget
    _reports: deque[AuditCounts] = field(default_factory=deque)  # which add up to `recent`

    def add(self, counts: AuditCounts) -> None:
        self.total += counts
        self.recent += counts
        self._reports.append(counts)
        while self.recent.answers - self._reports[0].answers >= _RECENT_ANSWERS:
            self.recent -= self._reports.popleft()
        self.lower_bound = lower_bound(self.recent.flipped_answers, self.recent.answers)
        if self.breach is None and self.budget is not None and self.lower_bound > self.budget:
            self.breach = self.recent


class AuditLedger:
    """The audit's record of every recipe, over all the decode workers."""

    def __init__(self, recipes: Collection[str]) -> None:
        self.records = {recipe: RecipeRecord(BUDGETS.get(recipe)) for recipe in recipes}
        self._totals_of: dict[str, Mapping[str, AuditCounts]] = {}  # by worker, latest last

    def hear(self, worker: str, totals: Mapping[str, AuditCounts]) -> None:
        """Takes a worker's totals since it started, from which a new scheduler misses nothing."""
        before = self._totals_of.pop(worker, {})
        self._totals_of[worker] = totals
        if len(self._totals_of) > _REMEMBERED_WORKERS:
            del self._totals_of[next(iter(self._totals_of))]
        for recipe, counts in totals.items():
            new = counts - before.get(recipe, AuditCounts())
            if new.answers and recipe in self.records:
                self.records[recipe].add(new)

    def replacement(self, recipe: str, allowed: Collection[str]) -> str | None:
        """Returns the recipe to serve in place of a default, if that has broken its budget."""
        if recipe not in self.records or self.records[recipe].breach is None:
            return None
        safer = (name for name in reversed(BUDGETS) if BUDGETS[name] < BUDGETS[recipe])
        sound = (name for name in safer if name in allowed and not self.records[name].breach)
        return next(sound, "exact")

    def explain(self, recipe: str, replacement: str) -> str:
        """Returns the note that tells a client why its recipe was replaced."""
        breach = self.records[recipe].breach
        assert breach is not None
        return (
            f"the audit found that {recipe} changed {breach.flipped_answers} of {breach.answers} "
            f"answers, over its budget of {BUDGETS[recipe]:.0%}, so {replacement} serves instead"
        )


def lower_bound(flipped: int, answers: int) -> float:
    """Returns the one-sided Clopper-Pearson bound, which holds for however few answers."""
    low, high = 0.0, flipped / max(answers, 1)
    for _ in range(_HALVINGS if flipped else 0):
        middle = (low + high) / 2
        if _chance_of_at_least(flipped, answers, middle) < _FALSE_ALARM_CHANCE:
            low = middle
        else:
            high = middle
    return low


def _chance_of_at_least(flipped: int, answers: int, share: float) -> float:
    """Sums the binomial's upper tail. `share` is below the one seen, so the terms only shrink."""
    kept = answers - flipped
    ways = math.lgamma(answers + 1) - math.lgamma(flipped + 1) - math.lgamma(kept + 1)
    total = term = math.exp(ways + flipped * math.log(share) + kept * math.log1p(-share))
    for count in range(flipped, answers):
        term *= (answers - count) / (count + 1) * share / (1 - share)
        total += term
        if term <= total * 1e-9:
            break
    return total
