"""Shares one step's tokens among the prompts that wait."""

from collections.abc import Sequence

CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}

TARGET_SHARE = 0.8
"""Of a stream's target, that a step is planned to take. At the whole, half would take longer."""

_SMALLEST_CHUNK_TOKENS = 16  # so that prompts advance, however tight a stream's target is


def paced_budget(chunk_tokens: int, target_s: float, streams_s: float, token_s: float) -> int:
    """As many prompt tokens as keep a step that also serves streams within their target."""
    fits = int((TARGET_SHARE * target_s - streams_s) / token_s)
    return min(max(fits, _SMALLEST_CHUNK_TOKENS), chunk_tokens)


def plan_chunks(remaining: Sequence[int], budget: int) -> list[int]:
    """How many tokens of each prompt to run, given those left of each, oldest first.

    The oldest prompt is sure of half the budget, so none starves. The rest goes to those
    nearest their end, so a short prompt does not wait for the whole of a long one.
    """
    counts = [0] * len(remaining)
    if remaining:
        counts[0] = min(remaining[0], (budget + 1) // 2)
        budget -= counts[0]
    for index in sorted(range(len(remaining)), key=lambda i: remaining[i] - counts[i]):
        more = min(remaining[index] - counts[index], budget)
        counts[index] += more
        budget -= more
    return counts
