"""Estimates how long a prefill takes, and whether a prompt is worth a handoff."""

from bisect import bisect_left
from dataclasses import dataclass

from shoal.services.recipes.recipe import Recipe

NEVER_WORTH_IT = "too slow to be worth a handoff, so the decode worker prefills"

_FILL_SHARE = 0.15  # of the cost of a layer's matmuls, to predict and store its cache
_PROBE_ROWS = 64  # the probe's 32, which attend twice
_LINK_MARGIN = 2  # the last chunk's blocks and the repaired ones move after prefill has ended


@dataclass(frozen=True)
class PrefillSpeed:
    """The time that one layer takes, as a worker measures it."""

    row_s: float  # for one token's matmuls
    pair_s: float  # for one token to attend to another

    def span_s(self, start: int, end: int) -> float:
        """Returns the time for the tokens from `start` up to `end`."""
        return (end - start) * (self.row_s + self.pair_s * (start + end) / 2)

    def scaled(self, factor: float) -> "PrefillSpeed":
        return PrefillSpeed(self.row_s * factor, self.pair_s * factor)

    def toward(self, other: "PrefillSpeed", share: float) -> "PrefillSpeed":
        """Returns a moving average that gives `other` this share."""
        return PrefillSpeed(
            self.row_s + share * (other.row_s - self.row_s),
            self.pair_s + share * (other.pair_s - self.pair_s),
        )


def filling_beats_reading(speed: PrefillSpeed, reading_s: float) -> bool:
    """Says whether a decode worker should fill a token's layer, which takes `reading_s` to read.

    Filling takes time from its streams, and reading does not, so it must win by a margin.
    """
    return _LINK_MARGIN * _FILL_SHARE * speed.row_s < reading_s


def finish_rows(recipe: Recipe, shallow_tokens: int) -> int:
    """Returns how many rows run the upper layers at a prompt's end: probe, repair and tail."""
    return min(recipe.repair_rows(shallow_tokens) + recipe.tail + _PROBE_ROWS, shallow_tokens)


def held_tokens(recipe: Recipe, layers: int, tokens: int) -> int:
    """Returns a prompt's size in a decode worker's cache, counted in tokens at full depth."""
    if recipe.split is None or not recipe.drops:
        return tokens
    return (recipe.split * tokens + (layers - recipe.split) * finish_rows(recipe, tokens)) // layers


def prefill_s(
    speed: PrefillSpeed, recipe: Recipe, layers: int, tokens: int, cached: int = 0, deep: int = 0
) -> float:
    """Returns a prefill's time, with `cached` tokens in the cache, `deep` of them at full depth."""
    if recipe.split is None:
        return layers * speed.span_s(cached, tokens)
    if not recipe.skips_layers(tokens):
        upper_s = speed.span_s(deep, tokens)
        return recipe.split * speed.span_s(cached, tokens) + (layers - recipe.split) * upper_s
    shallow = tokens - deep
    rows = finish_rows(recipe, shallow)
    upper_s = speed.span_s(tokens - rows, tokens) + _FILL_SHARE * shallow * speed.row_s
    return recipe.split * speed.span_s(cached, tokens) + (layers - recipe.split) * upper_s


@dataclass(frozen=True)
class Link:
    """The measured connection from one prefill worker to one decode worker."""

    bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class HandoffRule:
    """Decides which prompts are worth handing off over a link."""

    cache_bytes_per_token: int
    layers: int
    short_prompt_tokens: int
    context: int
    always: bool = False
    state_bytes: int = 0  # that move however short the prompt is

    def shortest(self, link: Link, local: PrefillSpeed) -> int | None:
        """Returns the shortest prompt that should cross the link, or None if none should.

        Blocks move while later chunks compute, so a handoff pays if moving them takes well
        under what the decode worker would take to compute them. Computing grows faster with
        length than moving does, so every longer prompt should cross too.
        """

        def pays(tokens: int) -> bool:
            moved_bytes = self.state_bytes + tokens * self.cache_bytes_per_token
            moving_s = link.latency_s + moved_bytes / link.bytes_per_s
            return self.always or _LINK_MARGIN * moving_s < self.layers * local.span_s(0, tokens)

        lengths = range(self.short_prompt_tokens + 1, self.context)
        first = bisect_left(lengths, True, key=pays)
        return lengths[first] if first < len(lengths) else None

    def verdict(self, shortest: int | None) -> str:
        """Returns the status's note on a link, which is empty if all long prompts cross it."""
        if self.short_prompt_tokens + 1 >= self.context:
            return "every prompt that fits the context is short, so the decode worker prefills"
        if shortest is None:
            return NEVER_WORTH_IT
        if shortest > self.short_prompt_tokens + 1:
            return f"too slow to be worth a handoff for prompts under {shortest} tokens"
        return ""
