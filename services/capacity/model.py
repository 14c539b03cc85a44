"""The cost model that the tuner and the autoscaler share: what a request asks of a worker."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal.services.capacity.steps import (
    DECODE,
    MIXED,
    StepCost,
    StepSize,
    finish_size,
    kind_of,
    size_of,
)
from shoal.services.recipes.recipe import EXACT, Recipe

_UNSEEN = StepCost()


@dataclass(frozen=True)
class LatencyTargets:
    ttft_s: float
    tbt_s: float  # for a request's mean time between tokens

    def met_by(self, ttft_s: float, tbt_s: float | None) -> bool:
        return ttft_s <= self.ttft_s and (tbt_s or 0) <= self.tbt_s


@dataclass(frozen=True)
class CostModel:
    steps: Mapping[str, StepCost]  # by kind
    recipes: Mapping[str, Recipe]
    chunk_tokens: int
    max_batch: int
    decode_tokens: int  # that one decode worker can hold

    def cost(self, kind: str) -> StepCost:
        """A kind of step that no worker has taken yet counts as free."""
        return self.steps.get(kind, _UNSEEN)

    def prefill_s(self, name: str | None, tokens: int, cached: int = 0) -> float:
        """On a prefill worker under this recipe, or with None on a decode worker."""
        recipe = EXACT if name is None else self.recipes[name]
        chunks = math.ceil((tokens - cached) / self.chunk_tokens)
        kind = MIXED if name is None else kind_of("chunk", recipe)
        seconds = self.cost(kind).seconds(size_of([range(cached, tokens)]), chunks)
        if name is None:
            return seconds
        if cached:
            seconds += self.cost(kind_of("restore", recipe)).seconds(StepSize(cached))
        return seconds + self.cost(kind_of("finish", recipe)).seconds(finish_size(recipe, tokens))

    def step_s(self, streams: float, tokens_each: float) -> float:
        return self.cost(DECODE).seconds(StepSize(0, 0, streams, streams * tokens_each))


def percentile(ordered: Sequence[float], share: float) -> float:
    """Of values in ascending order, between the two nearest."""
    place = share * (len(ordered) - 1)
    below = int(place)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (place - below) * (ordered[above] - ordered[below])
