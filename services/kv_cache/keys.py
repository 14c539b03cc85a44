"""The keys of cached blocks, which are the same in every process.

A digest stands for a block's tokens, all those before them, and who may share them. A form says
how the block was computed. One look-up by digest thus finds a prefix under every recipe.
"""

import hashlib
import struct
from collections.abc import Collection, Mapping, Sequence, Set

from shoal.services.recipes.recipe import SPARSE_GRID, Recipe

Key = tuple[str, bytes]
"""A key is a form and a digest."""

Holder = tuple[str, str]
"""A holder is a worker's name and the form in which it has a block."""

Overlap = Mapping[str, Mapping[str, int]]
"""An overlap counts a prompt's cached tokens, by form and then by worker."""

# Placement ignores a lesser hit, or a common opening would draw every prompt to one cache.
_LEAST_HIT_SHARE = 0.2


def disk_form(form: str) -> str:
    """Returns the form under which the index knows the blocks that a worker has on disk."""
    return f"{form}/disk"


def _header(tag: str, value_bytes: int) -> bytes:
    return struct.pack("<Q", len(name := tag.encode())) + name + struct.pack("<Q", value_bytes)


def _field(tag: str, value: bytes) -> bytes:
    return _header(tag, len(value)) + value


def root_digest(fields: Mapping[str, str]) -> bytes:
    """Returns the start of a hash chain. Prompts share blocks only if these fields are equal."""
    parts = (_field(tag, value.encode(errors="surrogatepass")) for tag, value in fields.items())
    return hashlib.sha256(b"".join(parts)).digest()


def chain(root: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Returns a digest for each whole block, which covers the root and all tokens up to its end."""
    data, size = struct.pack(f"<{len(tokens)}I", *tokens), 4 * block_size
    digests, before, tokens_header = [], _field("before", root), _header("tokens", size)
    digest_header = _header("before", hashlib.sha256().digest_size)
    for end in range(size, len(data) + 1, size):
        digests.append(hashlib.sha256(before + tokens_header + data[end - size : end]).digest())
        before = digest_header + digests[-1]
    return digests


def reusable_blocks(prompt_tokens: int, block_size: int) -> int:
    """Counts the blocks that could be hits. Decode runs the last token, so its block never is."""
    return (prompt_tokens - 1) // block_size


def reusable_chain(root: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Returns the digests of the blocks that could be hits."""
    return chain(root, tokens, block_size)[: reusable_blocks(len(tokens), block_size)]


def blocks_per_sparse_block(recipe: Recipe, block_size: int) -> int:
    """Counts the cache blocks in one sparse block, which are of use only together."""
    return 1 if recipe.sparsity == "none" else max(SPARSE_GRID // block_size, 1)


def under(recipe: Recipe, digests: list[bytes], prompt_tokens: int, block_size: int) -> list[bytes]:
    """Returns the digests of the blocks that this recipe may share.

    Sparse attention chooses keys for a whole sparse block of queries, so each cache block depends
    on all of its sparse block. The dense end of the prompt would be sparse in a longer one, and is
    not shared.
    """
    if recipe.sparsity == "none":
        return digests
    group, shareable = blocks_per_sparse_block(recipe, block_size), []
    for last in digests[group - 1 : recipe.sparse_tokens(prompt_tokens) // block_size : group]:
        fields = (_field("stretch", last) + _field("block", bytes([n])) for n in range(group - 1))
        shareable += [*(hashlib.sha256(data).digest() for data in fields), last]
    return shareable


def landmarks(digests: Sequence[bytes], block_size: int) -> dict[int, bytes]:
    """Returns the few digests that placement looks up, by the tokens they cover, longest first.

    There are four for each doubling in length, at the same positions in every prompt. More lie near
    the end, where they decide whether what is left is short.
    """
    count, doublings = len(digests), range(len(digests).bit_length())
    grid = {1, 2, 3} | {step << shift for step in range(4, 8) for shift in doublings}
    ending = {count - back for back in (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)}
    least = max(_LEAST_HIT_SHARE * count, 1)
    chosen = sorted((blocks for blocks in grid | ending if least <= blocks <= count), reverse=True)
    return {blocks * block_size: digests[blocks - 1] for blocks in chosen}


def overlaps(lengths: Collection[int], holders: Sequence[Set[Holder]]) -> Overlap:
    """Finds each holder's longest hit, given the holders of each landmark, longest first."""
    found: dict[str, dict[str, int]] = {}
    seen: set[Holder] = set()
    for tokens, of_landmark in zip(lengths, holders, strict=True):
        new = of_landmark - seen
        seen |= new
        for worker, form in new:
            found.setdefault(form, {})[worker] = tokens
    return found
