"""Skips the decode steps in which the core has nothing to decide about a stream.

A stream coasts from its first token until it is about to end or to fill its blocks. Planning each
of its tokens would make the simulator far too slow for a search over layouts.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.loadtest.perf_sim.attempt import ROWS_PER_REPAIR, TimedAttempt
from shoal.services.capacity.steps import StepCost, StepSize


@dataclass(slots=True)
class _Stretch:
    """The tokens that one stream coasts through. Each repair among them takes one more step."""

    attempt: TimedAttempt
    first_step: int
    first_length: int  # of the sequence
    tokens: int
    steps: int

    def catch_up(self, step: int) -> None:
        """Gives the sequence the tokens that it would have by this step."""
        sequence = self.attempt.sequence
        length = self.first_length + self.tokens * (step - self.first_step) // self.steps
        sequence.tokens += [0] * (length - len(sequence.tokens))
        sequence.computed = length - 1


class CoastingStreams:
    """One worker's coasting streams, kept as totals so that a step's cost takes constant time."""

    def __init__(self) -> None:
        self.step = 0  # the number that the worker has taken
        self._heap: list[tuple[int, int, _Stretch]] = []  # by last step, then by sequence id
        self._context_at_zero = 0  # the streams' tokens, less one each for every step so far
        self._repairs = 0.0  # in a mean step
        self._repair_pairs = 0.0

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def steps_until_due(self) -> int:
        """The number of steps until some stream needs the core again."""
        return self._heap[0][0] - self.step

    def add(self, attempt: TimedAttempt, tokens: int) -> None:
        sequence, steps = attempt.sequence, tokens + attempt.take_repairs(tokens)
        stretch = _Stretch(attempt, self.step, len(sequence.tokens), tokens, steps)
        heapq.heappush(self._heap, (self.step + steps, sequence.id, stretch))
        self._count(stretch, +1)

    def pop_due(self) -> Iterator[TimedAttempt]:
        """Removes and yields the streams that need the core for their next step."""
        while self._heap and self._heap[0][0] <= self.step:
            stretch = heapq.heappop(self._heap)[2]
            self._count(stretch, -1)
            stretch.catch_up(self.step)
            yield stretch.attempt

    def discard(self, attempt: TimedAttempt) -> None:
        for entry in [entry for entry in self._heap if entry[2].attempt is attempt]:
            self._heap.remove(entry)
            self._count(entry[2], -1)
        heapq.heapify(self._heap)

    def catch_up(self) -> list[TimedAttempt]:
        """Brings every sequence up to the last step, and returns their attempts."""
        for _, _, stretch in self._heap:
            stretch.catch_up(self.step)
        return [stretch.attempt for _, _, stretch in self._heap]

    def context(self, steps: int = 1) -> float:
        """Returns the streams' cached tokens in all, as a mean over the next steps."""
        return self._context_at_zero + len(self._heap) * (self.step + (steps - 1) / 2)

    def repair_s(self, cost: StepCost) -> float:
        """Returns the mean time of a step's repairs. Those of one step share one pass."""
        if self._repairs < 1e-9:
            return 0.0
        passes = 1 - (1 - self._repairs / len(self._heap)) ** len(self._heap)
        return cost.seconds(StepSize(self._repairs * ROWS_PER_REPAIR, self._repair_pairs), passes)

    def _count(self, stretch: _Stretch, sign: int) -> None:
        repairs = sign * (1 - stretch.tokens / stretch.steps)
        self._context_at_zero += sign * (stretch.first_length - stretch.first_step)
        self._repairs += repairs
        self._repair_pairs += (
            repairs * ROWS_PER_REPAIR * stretch.attempt.request.outcome.prompt_tokens / 2
        )
