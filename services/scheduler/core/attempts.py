"""Keeps the gateway's record of one request, across every attempt that it takes.

placed ─► token … token ─► end
  ▲    ├─ preempted: once at most for another's sake, and it then reserves all that it expects
  └────┴─ failed: until that has happened too often
"""

from collections.abc import Sequence
from dataclasses import replace

from shoal.services.infra.errors import UnavailableError
from shoal.services.scheduler.core.messages import PlacementRequest

GROWTH_TOKENS = 256
"""A decode worker reserves room for an answer this much at a time."""

OPEN_ENDED_TOKENS = 1024
"""An answer that may run to the context's end reserves its tenant's quota this much at a time."""

MAX_FAILURES_IN_A_ROW = 4  # with no new token between them
MAX_FAILURES = 12


class Attempts:
    """What earlier attempts made and met, which decides what the next one asks for."""

    def __init__(
        self,
        first: PlacementRequest,
        max_tokens: int,
        deterministic: bool,
        is_open_ended: bool = False,
    ) -> None:
        self.answer: list[int] = []
        self.retries = 0
        # How much of the prompt is at full depth, where that is not for the cache to decide.
        self.deep_tokens = 0 if deterministic else None
        self._first = first
        self._max_tokens = max_tokens
        self.is_open_ended = is_open_ended
        self._deterministic = deterministic
        self._recipes: Sequence[str] = first.recipes
        self.was_preempted = False
        self._failures = 0
        self._failures_in_a_row = 0
        self._avoid: frozenset[str] = frozenset()

    @property
    def answer_tokens(self) -> int:
        """The answer's length for which the decode worker reserves blocks at first."""
        wanted = self._expected_tokens if self.was_preempted else len(self.answer) + GROWTH_TOKENS
        return min(wanted, self._max_tokens)

    @property
    def _expected_tokens(self) -> int:
        """The length to provide for. A client that set no limit has not asked for the context."""
        likely = 2 * len(self.answer) + OPEN_ENDED_TOKENS
        return min(likely, self._max_tokens) if self.is_open_ended else self._max_tokens

    def placement_request(self, timeout_s: float) -> PlacementRequest:
        """Returns the request to the scheduler for the next attempt."""
        left = self._max_tokens - len(self.answer)
        same_recipe = self._deterministic or bool(self.answer)
        return replace(
            self._first,
            answer_tokens=self.answer_tokens,
            max_tokens=min(left, OPEN_ENDED_TOKENS) if self.is_open_ended else left,
            recipes=self._recipes,
            timeout_s=timeout_s,
            retry=self.retries > 0,
            insist=self._first.has_images or (same_recipe and list(self._recipes) != ["exact"]),
            suspect=self._failures_in_a_row > 0,
            avoid=self._avoid,
        )

    def recipe_replaced(self, recipe: str) -> None:
        """Records that the scheduler replaced the recipe, as it may at a first attempt."""
        self._recipes = [recipe]

    def heard(self, token: int, recipe: str, deep_tokens: int) -> None:
        """Records a token. Later attempts must rebuild the cache that the first one came from."""
        if not self.answer:
            self._recipes, self.deep_tokens = [recipe], deep_tokens
        self.answer.append(token)
        self._failures_in_a_row = 0

    def preempted(self) -> None:
        self.retries += 1
        self.was_preempted = True

    def failed(self, worker: str, reason: str) -> float:
        """Records a failure. Returns the seconds to pause, for the scheduler to notice a death."""
        self.retries += 1
        self._failures += 1
        self._failures_in_a_row += 1
        self._avoid |= {worker}
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW or self._failures >= MAX_FAILURES:
            raise UnavailableError(
                f"workers failed {self._failures} times while serving this request, "
                f"so it is not tried again; the last time, {reason}"
            )
        return 0.05 * 4.0 ** (self._failures_in_a_row - 1)
