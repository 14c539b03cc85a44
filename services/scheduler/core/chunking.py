"""Shares one step's tokens among the prompts that wait."""

from collections.abc import Sequence

CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}
MAX_BATCH = {"cpu": 64, "cuda": 256}  # on a GPU, a worker fits both of these to its memory

TARGET_SHARE = 0.8
"""A step is planned to take this share of a stream's target. At 1, half would overrun it."""

_SMALLEST_CHUNK_TOKENS = 16  # so that prompts advance, however tight a stream's target is


def paced_budget(chunk_tokens: int, target_s: float, streams_s: float, token_s: float) -> int:
    """Returns how many prompt tokens a step can take and still keep its streams on target."""
    fits = int((TARGET_SHARE * target_s - streams_s) / token_s)
    return min(max(fits, _SMALLEST_CHUNK_TOKENS), chunk_tokens)


def plan_chunks(remaining: Sequence[int], budget: int) -> list[int]:
    """Returns how many tokens of each prompt to run, given those left of each, oldest first.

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
