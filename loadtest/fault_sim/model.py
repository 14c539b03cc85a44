"""A stand-in for the model, whose cache holds labels in place of keys and values.

A row's label is a hash of its token, of every token before it, and of who may share them. The
row's lower layers hold that label. Its upper layers hold the label too if they were computed, and
the label's complement if they were filled. A stale, foreign or wrongly kept row therefore shows.

Now and then a row attends sharply to an earlier one, and if that is filled its token flips. So
checked decoding gives the exact answer only if it makes every repair that it should.
"""

import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

from shoal.services.kv_cache import keys
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.recipes.checking import filled_flags
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.tenants import Tenant, Tier

BLOCK_SIZE = 64
CHUNK_TOKENS = 256
CONTEXT = 1664
LAYERS = 4
VOCABULARY = 2000
END_TOKEN = VOCABULARY - 1
SPEED = PrefillSpeed(row_s=5e-4, pair_s=1e-7)
RECIPES = {"exact": EXACT, "fast": Recipe(split=1, tail=16, repair_min=16, decode_repair=256)}
TENANTS = {
    "gold": Tenant(
        "gold", Tier(("exact", "fast"), "auto", priority=2, ttft_target_s=2, tbt_target_s=0.3)
    ),
    "strict": Tenant("strict", Tier(("exact",), "exact", cache_bytes=6)),
    "free": Tenant("free", Tier(("exact", "fast"), "fast", prompt_tokens_per_minute=4000)),
}

_CYCLE = 8  # answers mostly count round so many tokens, which n-gram drafts can guess
# One row in so many does each of these.
_BREAKS_CYCLE, _ATTENDS_SHARPLY, _ENDS_ANSWER = 23, 13, 1499


def labels_after(label: int, tokens: Iterable[int]) -> list[int]:
    """Returns the labels of the rows that follow a row with this label."""
    return [*accumulate(tokens, lambda before, token: hash((before, token)), initial=label)][1:]


def next_token(label: int, token: int) -> int:
    """Returns the token that the exact model draws after this row."""
    if label % _ENDS_ANSWER == 0:
        return END_TOKEN
    return (token + 1 if label % _BREAKS_CYCLE else label) % _CYCLE


def attended_position(label: int, position: int) -> int | None:
    """Returns the earlier row that this one attends to sharply, if there is one."""
    return None if label % _ATTENDS_SHARPLY else label // _ATTENDS_SHARPLY % position


class LabelPages:
    """The lower or the upper layers of one worker's paged cache."""

    def __init__(self, blocks: int) -> None:
        self.blocks = [[0] * BLOCK_SIZE for _ in range(blocks)]

    def at(self, table: Sequence[int], position: int) -> int:
        return self.blocks[table[position // BLOCK_SIZE]][position % BLOCK_SIZE]

    def read(self, table: Sequence[int], rows: range) -> list[int]:
        blocks = [self.blocks[block] for block in table[: blocks_for(rows.stop, BLOCK_SIZE)]]
        return [*chain.from_iterable(blocks)][rows.start : rows.stop]

    def write(self, table: Sequence[int], start: int, labels: Iterable[int]) -> None:
        for position, label in enumerate(labels, start):
            self.blocks[table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = label


class LabelledRequest:
    """A request, with the answer and the labels that it should get.

    Those are worked out one token at a time, and owe nothing to the cores or the cache's keys.
    """

    def __init__(
        self,
        number: int,
        prompt: Sequence[int],
        tenant: Tenant,
        salt: str,
        max_tokens: int,
        is_poison: bool,
    ) -> None:
        self.number = number
        self.prompt = prompt
        self.tenant = tenant
        self.max_tokens = max_tokens
        self.is_poison = is_poison  # it kills any worker that prefills it
        self.owner = Owner(tenant.name, tenant.tier.cache_bytes)
        self.root_digest = keys.root_digest({"tenant": tenant.name, "salt": salt})
        self.root_label = zlib.crc32(f"{tenant.name} {salt}".encode())
        self.labels = labels_after(self.root_label, prompt)
        self.answer: list[int] = []
        token = prompt[-1]
        while len(self.answer) < max_tokens and self.answer[-1:] != [END_TOKEN]:
            self.answer.append(token := next_token(self.labels[-1], token))
            self.labels.append(hash((self.labels[-1], token)))

    def full_depth_rows(self, deep_tokens: int) -> list[range]:
        """Returns the rows that `fast` runs through the upper layers last: repair and tail."""
        recipe, length = RECIPES["fast"], len(self.prompt)
        tail = range(length - recipe.tail, length)
        starts = range(deep_tokens + self.number % 3 * BLOCK_SIZE, tail.start, 3 * BLOCK_SIZE)
        return [*(range(start, start + recipe.repair_min) for start in starts), tail]

    def filled_flags(self, deep_tokens: int) -> bytearray:
        """Returns a flag for each row of the prompt that `fast` should leave filled."""
        flags = filled_flags(len(self.prompt), [range(deep_tokens, len(self.prompt))])
        for rows in self.full_depth_rows(deep_tokens):
            flags[rows.start : rows.stop] = bytes(len(rows))
        return flags
