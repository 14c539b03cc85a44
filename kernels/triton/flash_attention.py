"""Uses FlashAttention 3 for dense prefill where it is installed, correct and faster than ours.

A trial decides that when a shape is first met, which is while a worker warms up.
"""

import importlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from shoal.kernels.interface import PlanAttention, SequenceSlice
from shoal.kernels.reference.pages import Int8Pages
from shoal.kernels.triton.attention import TritonAttention
from shoal.kernels.upload import upload

Library = Callable[..., Tensor]
"""The signature of `flash_attn_with_kvcache`."""

_TRIAL_POSITIONS = range(6000, 8001)  # they end within a block, whose other slots hold NaN
_TRIAL_ROUNDS = 5
_TOLERANCE = 3e-2

logger = logging.getLogger(__name__)


def plan_attention(capability: int) -> PlanAttention:
    """Returns the attention planner for this GPU, which tries FlashAttention if it can."""
    try:
        library = importlib.import_module("flash_attn_interface").flash_attn_with_kvcache
    except (ImportError, OSError, AttributeError):
        return partial(TritonAttention, capability=capability)
    return partial(
        FlashOrTritonAttention,
        capability=capability,
        trials=FlashAttentionTrials(library, capability),
    )


class FlashOrTritonAttention(TritonAttention):
    """Runs dense, gapless prefill through FlashAttention if that won its trial."""

    def __init__(
        self,
        batch: Sequence[SequenceSlice],
        block_size: int,
        frequencies: Tensor,
        *,
        capability: int,
        trials: "FlashAttentionTrials",
    ) -> None:
        super().__init__(batch, block_size, frequencies, capability=capability)
        self._trials = trials
        self._suits_library = bool(self._prefill_spans) and all(
            rows.positions[-1] - rows.positions[0] < len(rows.positions) for rows in batch
        )

    def attend(
        self,
        queries: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        is_dense = self._suits_library and window is None and kept is None and sinks is None
        if is_dense and isinstance(pages, Tensor) and self._trials.library_wins(queries, pages):
            return self.attend_by_library(queries, pages)
        return super().attend(queries, pages, window, kept, sinks=sinks)

    def attend_by_library(self, queries: Tensor, pages: Tensor) -> Tensor:
        keys, values = pages.unbind(2)
        return self._trials.library(self.rotate(queries), keys, values, **self._library_arguments)

    @cached_property
    def _library_arguments(self) -> dict[str, object]:
        counts = [len(rows.positions) for rows in self._batch]
        lengths = [rows.positions[-1] + 1 for rows in self._batch]
        width = -(-max(lengths) // self._block_size)
        tables = [[*rows.blocks[:width], *[0] * (width - len(rows.blocks))] for rows in self._batch]
        return {
            "cache_seqlens": upload(lengths, self._device, torch.int32),
            "page_table": upload(tables, self._device, torch.int32),
            "cu_seqlens_q": upload(list(accumulate(counts, initial=0)), self._device, torch.int32),
            "max_seqlen_q": max(counts),
            "causal": True,
        }


class FlashAttentionTrials:
    """Checks and times FlashAttention against our kernel, once for each shape."""

    def __init__(self, library: Library, capability: int) -> None:
        self.library = library
        self._capability = capability
        self._verdicts: dict[object, bool] = {}

    def library_wins(self, queries: Tensor, pages: Tensor) -> bool:
        shape = queries.shape[1], pages.shape[1:], pages.dtype
        if shape not in self._verdicts:
            try:
                self._verdicts[shape] = self._run_trial(queries, pages)
            except Exception as error:  # another release, another GPU, or a shape that it lacks
                logger.warning("FlashAttention is not used: %s", error)
                self._verdicts[shape] = False
        return self._verdicts[shape]

    def _run_trial(self, like_queries: Tensor, like_pages: Tensor) -> bool:
        _, block_size, *_, head_dim = like_pages.shape
        length = _TRIAL_POSITIONS.stop
        pages = like_pages.new_empty((length // block_size + 1, *like_pages.shape[1:])).normal_()
        pages.flatten(0, 1)[length:] = torch.nan
        queries = like_queries.new_empty((len(_TRIAL_POSITIONS), *like_queries.shape[1:]))
        queries.normal_(std=3)  # so sharp that a wrong key would show
        rows = SequenceSlice(_TRIAL_POSITIONS, range(len(pages))[::-1])
        frequencies = torch.ones(head_dim // 2, device=pages.device)
        attention = FlashOrTritonAttention(
            [rows], block_size, frequencies, capability=self._capability, trials=self
        )
        pages = pages.flip(0)
        ours = partial(TritonAttention.attend, attention, queries, pages)
        theirs = partial(attention.attend_by_library, queries, pages)
        if not torch.allclose(theirs(), ours(), rtol=_TOLERANCE, atol=_TOLERANCE):
            raise ValueError("its results differ from ours")
        ours_s, theirs_s = _best_s(ours), _best_s(theirs)
        logger.info("FlashAttention takes %.2f of our kernel's time", theirs_s / ours_s)
        return theirs_s < ours_s


def _best_s(attend: Callable[[], Tensor]) -> float:
    times_s = []
    for _ in range(_TRIAL_ROUNDS):
        started_s = time.perf_counter()
        attend()[0, 0, 0].item()  # which waits for the GPU
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)
