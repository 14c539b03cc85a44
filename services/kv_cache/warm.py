"""Keeps a conversation on its decode worker, with the repairs and the answer of each turn.

When a request lets go of its blocks they are cached in its recipe's warm form, each with the flags
of the rows in it that are still filled. The next turn starts from those.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.keys import Key, under
from shoal.services.recipes.recipe import EXACT, Recipe


@dataclass(frozen=True)
class WarmPrefix:
    keys: Sequence[Key] = ()  # of the prompt's first blocks
    filled: bytes = b""  # a flag for each of their rows

    def is_exact(self, blocks: int) -> bool:
        """Whether so many of the first blocks are those that `exact` computes."""
        return all(form == EXACT.form for form, _ in self.keys[:blocks])


def find_warm(
    manager: BlockManager, recipe: Recipe, digests: list[bytes], tokens: int, block_size: int
) -> WarmPrefix:
    """Returns the most exact blocks that the worker holds for a prompt of so many tokens.

    The prompt's tail must be at full depth, so a block that would put a filled row there is left
    to be computed again.
    """
    of_handoffs = under(recipe, digests, tokens, block_size)
    keys: list[Key] = []
    filled, usable = bytearray(), 0
    for index, digest in enumerate(digests):
        wanted = [(EXACT.form, digest), (recipe.warm_form, digest)]
        wanted += [(form, own) for own in of_handoffs[index : index + 1] for form in _forms(recipe)]
        if (key := next(filter(manager.entries.__contains__, wanted), None)) is None:
            break
        # A block as the prefill worker filled it serves only on the way to better ones: at the
        # end, a handoff would bring the repairs that this prompt's question calls for.
        is_raw = recipe.split is not None and key[0] == recipe.form
        flags = b"\1" * block_size if is_raw else manager.entries[key].filled or bytes(block_size)
        if 1 in flags[max(tokens - recipe.tail - len(filled), 0) :]:
            break
        keys.append(key)
        filled += flags
        usable = usable if is_raw else len(keys)
    return WarmPrefix(keys[:usable], bytes(filled[: usable * block_size]))


def _forms(recipe: Recipe) -> tuple[str, str]:
    return recipe.deep_form, recipe.form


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
        flags = flags.ljust(block_size, b"\0") if 1 in flags else b""
        allocation.supersede(index, (recipe.warm_form, digest), owner, flags)
