"""Names for cached blocks, which are the same in every process.

A digest stands for a block's tokens, all those before them, and who may share them. A form says
how the block was computed. One look-up by digest thus finds a prefix under every recipe.
"""

import hashlib
import struct
from collections.abc import Collection, Mapping, Sequence, Set

from shoal.services.recipes.recipe import SPARSE_GRID, Recipe

Key = tuple[str, bytes]
"""A form and a digest."""

Holder = tuple[str, str]
"""A worker's name and a form."""

Overlap = Mapping[str, Mapping[str, int]]
"""How many of a prompt's tokens are cached, by form and then by worker."""

# Placement ignores a lesser hit, or a common opening would draw every prompt to one cache.
_LEAST_HIT_SHARE = 0.2


def _field(tag: str, value: bytes) -> bytes:
    return b"".join(struct.pack("<Q", len(part)) + part for part in (tag.encode(), value))


def root_digest(fields: Mapping[str, str]) -> bytes:
    """What a chain starts from. Prompts share blocks only if all these fields are equal."""
    parts = (_field(tag, value.encode(errors="surrogatepass")) for tag, value in fields.items())
    return hashlib.sha256(b"".join(parts)).digest()


def chain(root: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """A digest for each whole block."""
    data, size = struct.pack(f"<{len(tokens)}I", *tokens), 4 * block_size
    digests, digest = [], root
    for end in range(size, len(data) + 1, size):
        fields = _field("before", digest) + _field("tokens", data[end - size : end])
        digest = hashlib.sha256(fields).digest()
        digests.append(digest)
    return digests


def reusable_blocks(prompt_tokens: int, block_size: int) -> int:
    """The decode worker runs the last token itself, so that one's block is never a hit."""
    return (prompt_tokens - 1) // block_size


def reusable_chain(root: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """The digests of the blocks that could be hits."""
    return chain(root, tokens, block_size)[: reusable_blocks(len(tokens), block_size)]


def stretch_blocks(recipe: Recipe, block_size: int) -> int:
    """Those that are of use only together."""
    return 1 if recipe.sparsity == "none" else max(SPARSE_GRID // block_size, 1)


def under(recipe: Recipe, digests: list[bytes], prompt_tokens: int, block_size: int) -> list[bytes]:
    """The digests of the blocks that this recipe may share.

    Sparse attention chooses keys for a whole stretch of queries, so a block depends on all of its
    stretch. The dense end of the prompt would be sparse in a longer one, and is not shared.
    """
    if recipe.sparsity == "none":
        return digests
    group, own = stretch_blocks(recipe, block_size), []
    for last in digests[group - 1 : recipe.sparse_tokens(prompt_tokens) // block_size : group]:
        fields = (_field("stretch", last) + _field("block", bytes([n])) for n in range(group - 1))
        own += [*(hashlib.sha256(data).digest() for data in fields), last]
    return own


def landmarks(digests: Sequence[bytes], block_size: int) -> dict[int, bytes]:
    """The few digests that placement looks up, by the tokens that they cover, longest first.

    There are four for each doubling in length, at the same places in every prompt. More lie
    near the end, where they decide whether what is left is short.
    """
    count, doublings = len(digests), range(len(digests).bit_length())
    grid = {1, 2, 3} | {step << shift for step in range(4, 8) for shift in doublings}
    ending = {count - back for back in (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)}
    least = max(_LEAST_HIT_SHARE * count, 1)
    chosen = sorted((blocks for blocks in grid | ending if least <= blocks <= count), reverse=True)
    return {blocks * block_size: digests[blocks - 1] for blocks in chosen}


def overlaps(lengths: Collection[int], holders: Sequence[Set[Holder]]) -> Overlap:
    """From who holds each landmark, longest first."""
    found: dict[str, dict[str, int]] = {}
    seen: set[Holder] = set()
    for tokens, own in zip(lengths, holders, strict=True):
        new = own - seen
        seen |= new
        for worker, form in new:
            found.setdefault(form, {})[worker] = tokens
    return found
