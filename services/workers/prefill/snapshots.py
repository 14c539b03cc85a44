"""Snapshots of recurrent state in a prefill worker's prefix cache.

Cached blocks are of use only up to a position where the state was saved. One snapshot is as large
as thousands of tokens' blocks, so there are few: at a fixed interval, and near the prompt's end,
where the next turn or another question would take over. They hold only the layers below the split.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.upload import sent
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.state import Memories, packed_state, unpacked_state
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.prefix_cache import PrefixCache, load_all
from shoal.services.recipes.recipe import SPARSE_GRID
from shoal.services.workers.prefill.job import PrefillJob

_INTERVAL_TOKENS = 2048
_BEFORE_THE_END = 128  # tokens; a sparse recipe shares no later block


def snapshot_positions(prompt_tokens: int, block_size: int) -> list[int]:
    """Returns the positions in a prompt at which its recurrent state is saved."""
    unit = max(SPARSE_GRID, block_size)
    last = (prompt_tokens - _BEFORE_THE_END) // unit * unit
    return [*range(_INTERVAL_TOKENS, last, _INTERVAL_TOKENS), last] if last > 0 else []


@dataclass(frozen=True)
class Snapshots:
    """Stores and restores recurrent state, on the step thread."""

    spec: ModelSpec
    cache: PagedCache
    prefix_cache: PrefixCache

    def keep(self, job: PrefillJob, needed: Sequence[Key]) -> None:
        """Stores the snapshots that the prompt has passed, evicting none of the `needed` blocks."""
        prompt, size = job.prompt, self.cache.block_size
        for position in snapshot_positions(len(prompt.tokens), size):
            # One that a cache hit has skipped is empty.
            if position <= prompt.done and (state := prompt.state.marks.pop(position, None)):
                self._keep(job, position // size, state, needed)

    def restore(self, job: PrefillJob, blocks: int) -> None:
        """Gives the prompt the state that was saved after so many blocks."""

        def write(_: Sequence[int], pages: Tensor) -> None:
            layers, pages = range(self._depth(job)), sent(pages, self.cache.layers.device)
            job.prompt.state.memories = unpacked_state(self.spec, layers, pages)

        load_all(self.prefix_cache, [self._key(job, blocks)], write)

    def _keep(self, job: PrefillJob, blocks: int, state: Memories, needed: Sequence[Key]) -> None:
        pages = -(-self.spec.state_bytes(self._depth(job)) // self.cache.page_bytes)
        keys, packed = [self._key(job, blocks)], packed_state(state, pages, self.cache.page_bytes)
        self.prefix_cache.store(keys, pages, job.owner, lambda _: packed[None], needed).result()

    def _key(self, job: PrefillJob, blocks: int) -> Key:
        return job.prompt.recipe.state_form, job.digests[blocks - 1]

    def _depth(self, job: PrefillJob) -> int:
        return job.prompt.recipe.split or self.spec.layers
