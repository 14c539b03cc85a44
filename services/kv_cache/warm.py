"""Keeps a conversation on its decode worker, with the repairs and the answer of each turn.

When a request lets go of its blocks they are cached in its recipe's warm form, each with the flags
of the rows in it that are still filled. The next turn starts from those.
"""

from collections.abc import Sequence

from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.recipe import EXACT, Recipe


def can_stay_warm(
    recipe: Recipe, window: int | None, is_recurrent: bool, must_be_cold: bool
) -> bool:
    """Whether a request may use warm blocks. Placement and the decode worker both ask this.

    A worker keeps neither what a sliding window has passed nor recurrent state. A request
    `must_be_cold` if it has images, or if its answer must not depend on the cache.
    """
    return recipe.stays_warm and not (window or is_recurrent or must_be_cold)


def find_warm(
    manager: BlockManager,
    recipe: Recipe,
    digests: Sequence[bytes],
    handoff_digests: Sequence[bytes],
    tokens: int,
    block_size: int,
) -> list[Key]:
    """Returns the keys of the most exact blocks that the worker holds for a prompt's start.

    The prompt's tail must be at full depth, so a block that would put a filled row there is left
    to be computed again.
    """
    forms = EXACT.form, recipe.deep_form, recipe.warm_form, recipe.form  # the most exact first
    keys: list[Key] = []
    for index, digest in enumerate(digests):
        # A handoff has no digest for a sparse prompt's last blocks.
        sent = handoff_digests[index] if index < len(handoff_digests) else b""
        wanted = zip(forms, (digest, sent, digest, sent), strict=True)
        if (key := next(filter(manager.entries.__contains__, wanted), None)) is None:
            break
        before_tail = max(tokens - recipe.tail - index * block_size, 0)
        if 1 in filled_flags_of(manager, key, recipe, block_size)[before_tail:]:
            break
        keys.append(key)
    # A block as the prefill worker filled it serves only on the way to better ones. At the end, a
    # handoff would bring the repairs that this prompt's question calls for.
    while keys and _is_all_fill(keys[-1], recipe):
        keys.pop()
    return keys


def filled_flags_of(manager: BlockManager, key: Key, recipe: Recipe, block_size: int) -> bytes:
    """Returns a byte for each row of a cached block, which is 1 if the row is filled."""
    if _is_all_fill(key, recipe):
        return b"\1" * block_size
    flags = manager.entries[key].filled if key[0] == recipe.warm_form else b""
    return flags.ljust(block_size, b"\0")


def _is_all_fill(key: Key, recipe: Recipe) -> bool:
    return recipe.split is not None and key[0] == recipe.form


def keep_warm(
    allocation: Allocation,
    recipe: Recipe,
    digests: Sequence[bytes],
    filled: bytes,
    block_size: int,
    owner: Owner,
) -> None:
    """Caches the table's first blocks, which no step may be using, in place of older versions."""
    allocation.settle()
    for index, key in allocation.borrowed().items():
        if index < len(digests) and key[0] not in (EXACT.form, recipe.warm_form):
            allocation.take_over(key)
    for index, digest in enumerate(digests):
        flags = filled[index * block_size : (index + 1) * block_size]
        allocation.supersede(index, (recipe.warm_form, digest), owner, flags)
