"""Recurrent state in a prefill worker's store.

Cached blocks are of use only up to a position where the state was saved. One snapshot is as large
as thousands of tokens' blocks, so there are few: at a fixed interval, and near the prompt's end,
where the next turn or another question would take over. They hold only the layers below the split.
"""

from dataclasses import dataclass

from shoal.kernels.upload import sent
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.state import Memories, packed_state, unpacked_state
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.store import PageStore
from shoal.services.recipes.recipe import SPARSE_GRID
from shoal.services.workers.prefill.job import PrefillJob

_INTERVAL_TOKENS = 2048
_BEFORE_THE_END = 128  # tokens; a sparse recipe shares no later block


def snapshot_positions(prompt_tokens: int, block_size: int) -> list[int]:
    unit = max(SPARSE_GRID, block_size)
    last = (prompt_tokens - _BEFORE_THE_END) // unit * unit
    return [*range(_INTERVAL_TOKENS, last, _INTERVAL_TOKENS), last] if last > 0 else []


@dataclass(frozen=True)
class Snapshots:
    """Used from the step thread only."""

    spec: ModelSpec
    cache: PagedCache
    store: PageStore

    def keep(self, job: PrefillJob) -> None:
        """Stores those that the prompt's state has marks for, and has passed."""
        prompt, size = job.prompt, self.cache.block_size
        for position in snapshot_positions(len(prompt.tokens), size):
            # One that a hit has leapt over is empty.
            if position <= prompt.done and (memories := prompt.state.marks.pop(position, None)):
                self._keep(job, position // size, memories)

    def restore(self, job: PrefillJob, blocks: int) -> None:
        """Takes up the state that was saved after so many blocks."""
        with self.store.using([key := self._key(job, blocks)]):
            [(_, pages)] = self.store.load([key])
        layers, pages = range(self._depth(job)), sent(pages, self.cache.layers.device)
        job.prompt.state.memories = unpacked_state(self.spec, layers, pages)

    def _keep(self, job: PrefillJob, blocks: int, memories: Memories) -> None:
        pages = -(-self.spec.state_bytes(self._depth(job)) // self.cache.page_bytes)
        packed = packed_state(memories, pages, self.cache.page_bytes)
        self.store.keep([self._key(job, blocks)], pages, job.owner, lambda _: packed[None])

    def _key(self, job: PrefillJob, blocks: int) -> Key:
        return job.prompt.recipe.state_form, job.digests[blocks - 1]

    def _depth(self, job: PrefillJob) -> int:
        return job.prompt.recipe.split or self.spec.layers
