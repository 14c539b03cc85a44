"""Times tiles and libraries on the GPU at hand, and chooses the fastest that is correct.

A trial runs when a shape is first met, which is while a worker warms up.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice, query_blocks_of
from shoal.kernels.triton.attention import AttentionChoice, TritonAttention
from shoal.kernels.triton.libraries import AttentionLibrary, installed_libraries
from shoal.kernels.triton.tiling import ALTERNATIVES, Tile, suits_tensor_cores, tiling_for

T = TypeVar("T")

Remember = Callable[[str, Callable[[], str]], str]
"""Returns the answer that is stored under a key, after finding and storing it if there is none."""

_TRIAL_CHUNK = range(11264, 15360)
_TRIAL_STREAMS, _TRIAL_CONTEXT = 64, 4096
_MOST_TRIAL_BYTES = 2**29  # of pages, since the cache has already taken most of the memory
_TRIAL_ROUNDS, _CALLS_IN_A_ROUND = 3, 5
_TOLERANCE = 3e-2
_LEAST_GAIN = 1.02  # over the first candidate, which is the best tested

logger = logging.getLogger(__name__)


class Tuner:
    """Chooses how each kernel runs. With nothing to `remember` by, it times nothing."""

    def __init__(self, capability: int, remember: Remember | None = None) -> None:
        self.capability = capability
        self._remember = remember
        self._attention: dict[object, AttentionChoice] = {}
        self._products: dict[str, Tile] = {}

    def attention(self, queries: Tensor, pages: Tensor) -> AttentionChoice:
        """Implements `Choose`."""
        shape = queries.shape[1], queries.dtype, *pages.shape[1:], pages.dtype
        if shape not in self._attention:
            tiling = tiling_for(
                self.capability, queries.shape[2], queries.itemsize, pages.itemsize == 1
            )
            choice = AttentionChoice(tiling)
            # In float32 a large tile is very slow to compile, and no library takes that type.
            if self._remember is not None and suits_tensor_cores(queries.itemsize):
                choice = self._tune_attention(str(shape), choice, _AttentionTrial(queries, pages))
            self._attention[shape] = choice
        return self._attention[shape]

    def product(self, shape: str, trial: Callable[[], Callable[[Tile], Tensor]]) -> Tile:
        """Returns the tile for an 8-bit matmul. `trial` makes a function that runs it with one."""
        if shape not in self._products:
            tiles = _with_alternatives(tiling_for(self.capability).product, "product")
            self._products[shape] = self._fastest(f"matmul {shape}", tiles, trial)
        return self._products[shape]

    def _tune_attention(
        self, shape: str, choice: AttentionChoice, trial: "_AttentionTrial"
    ) -> AttentionChoice:
        for kernel, run in {
            "dense": trial.dense,
            "sparse": trial.sparse,
            "decode": trial.decode,
        }.items():
            tiles = _with_alternatives(getattr(choice.tiling, kernel), kernel)
            choices = {
                name: AttentionChoice(replace(choice.tiling, **{kernel: tile}))
                for name, tile in tiles.items()
            }
            choice = self._fastest(f"{kernel} attention {shape}", choices, run)
        libraries: Sequence[AttentionLibrary] = installed_libraries()
        choices = {"ours": choice} | {one.name: replace(choice, library=one) for one in libraries}
        return self._fastest(f"attention library {shape}", choices, trial.dense)

    def _fastest(
        self, title: str, candidates: Mapping[str, T], trial: Callable[[], Callable[[T], Tensor]]
    ) -> T:
        if self._remember is None:
            return next(iter(candidates.values()))
        key = f"{title} among {', '.join(candidates)}"
        return candidates[self._remember(key, lambda: _race(title, candidates, trial()))]


def _with_alternatives(usual: Tile, kernel: str) -> dict[str, Tile]:
    return {str(tile): tile for tile in (usual, *ALTERNATIVES[kernel])}


def _race(title: str, candidates: Mapping[str, T], run: Callable[[T], Tensor]) -> str:
    """Returns the name of the fastest candidate whose result is that of the first."""
    (first, usual), *others = candidates.items()
    expected, times_s = run(usual), {first: _best_s(partial(run, usual)) / _LEAST_GAIN}
    for name, candidate in others:
        try:
            if not torch.allclose(run(candidate), expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                raise ValueError("its results differ")
            times_s[name] = _best_s(partial(run, candidate))
        except Exception as error:  # too large a tile, another release, or a shape that it lacks
            logger.info("%s: %s is not used: %.200s", title, name, error)
    best = min(times_s, key=times_s.__getitem__)
    logger.info("%s: %s is the fastest, at %.3f ms", title, best, 1e3 * times_s[best])
    return best


def _best_s(run: Callable[[], Tensor]) -> float:
    times_s = []
    for _ in range(_TRIAL_ROUNDS):
        started_s = time.perf_counter()
        for _ in range(_CALLS_IN_A_ROUND):
            out = run()
        out.view(-1)[0].item()  # which waits for the GPU
        times_s.append((time.perf_counter() - started_s) / _CALLS_IN_A_ROUND)
    return min(times_s)


class _AttentionTrial:
    """Makes random inputs of one shape, and functions that attend to them under a choice."""

    def __init__(self, like_queries: Tensor, like_pages: Tensor) -> None:
        self._like_queries = like_queries
        self._like_pages = like_pages
        self._block_size = like_pages.shape[1]

    def dense(self) -> Callable[[AttentionChoice], Tensor]:
        return self._runner([_TRIAL_CHUNK])

    def sparse(self) -> Callable[[AttentionChoice], Tensor]:
        tiles = query_blocks_of([SequenceSlice(_TRIAL_CHUNK, ())])[-1] + 1
        shape = self._like_queries.shape[1], tiles, _TRIAL_CHUNK[-1] // SPARSE_BLOCK + 1
        return self._runner(
            [_TRIAL_CHUNK], torch.rand(shape, device=self._like_pages.device) < 0.25
        )

    def decode(self) -> Callable[[AttentionChoice], Tensor]:
        each = _TRIAL_CONTEXT * self._like_pages[0, 0].numel() * self._like_queries.itemsize
        streams = min(max(_MOST_TRIAL_BYTES // each, 1), _TRIAL_STREAMS)
        return self._runner([[_TRIAL_CONTEXT - 1]] * streams)

    def _runner(
        self, positions: Sequence[Sequence[int]], kept: Tensor | None = None
    ) -> Callable[[AttentionChoice], Tensor]:
        like, each = self._like_queries, positions[0][-1] // self._block_size + 1
        blocks = range(each * len(positions))[::-1]
        batch = [SequenceSlice(own, blocks[i :: len(positions)]) for i, own in enumerate(positions)]
        pages = like.new_empty((len(blocks), *self._like_pages.shape[1:])).normal_()
        pages = pages.to(self._like_pages.dtype)
        queries = like.new_empty((sum(map(len, positions)), *like.shape[1:]))
        queries.normal_(std=3)  # so sharp that a wrong key would show
        frequencies = torch.ones(like.shape[2] // 2, device=like.device)
        chosen: list[AttentionChoice] = []
        attention = TritonAttention(
            batch, self._block_size, frequencies, choose=lambda queries, pages: chosen[0]
        )

        def run(choice: AttentionChoice) -> Tensor:
            chosen[:] = [choice]
            return attention.attend(queries, pages, None, kept)

        return run
