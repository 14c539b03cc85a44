"""Times each GPU kernel alone, at the sizes that the last chunk of a long prompt gives it."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from shoal.kernels.interface import SPARSE_BLOCK, Norm, PagedAttention, Projection, SequenceSlice
from shoal.kernels.reference.fp8 import FP8
from shoal.kernels.triton.attention import AttentionChoice, TritonAttention
from shoal.kernels.triton.backend import capability_of
from shoal.kernels.triton.libraries import installed_libraries
from shoal.kernels.triton.matmul import EightBitLinear
from shoal.kernels.triton.rows import GROUP, gate, normalise, quantise
from shoal.kernels.triton.tiling import tiling_for
from shoal.kernels.triton.tuning import Tuner
from shoal.loadtest.bench.gpu.measuring import GpuResult, GpuSizes, timed_kernel
from shoal.loadtest.bench.gpu.models import BLOCK_SIZE
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.layers.rope import frequencies
from shoal.services.infra.errors import first_line
from shoal.services.recipes.prompt import PROBE_ROWS

_BY_LIBRARY = "  by the library "

KernelCase = tuple[str, Callable[[], object], float, str]
"""Holds a name, the launch, its operations or bytes, and the peak that limits it."""


def time_kernels(device: Device, sizes: GpuSizes) -> Iterator[GpuResult | str]:
    """Yields the timing of every attention, row, page and matmul kernel."""
    for cases in (_attention, _rows_and_pages, _matmuls):
        for name, launch, work, limit in cases(device, sizes):
            try:
                if name.startswith(_BY_LIBRARY):
                    launch()
            except Exception as error:  # a library that lacks this GPU is no failure of ours
                yield f"{name}: it does not run here: {first_line(error)}"
                continue
            yield GpuResult(name, timed_kernel(launch, device, sizes), work, limit)


def _attention(device: Device, sizes: GpuSizes) -> Iterator[KernelCase]:
    spec, length = sizes.spec, sizes.prompt_tokens
    randn = partial(torch.randn, dtype=device.dtype, device=device.place)
    count = max(length, *(streams * context for streams, context in sizes.decodes)) // BLOCK_SIZE
    blocks = random.Random(0).sample(range(count), count)
    pages = randn(count, BLOCK_SIZE, 2, spec.kv_heads, spec.head_dim)
    rope_frequencies = frequencies(spec).to(device.place)
    operations_per_pair = 4 * spec.heads * spec.head_dim

    def plan(batch: Sequence[SequenceSlice]) -> tuple[PagedAttention, torch.Tensor]:
        attention = device.kernels.plan_attention(batch, BLOCK_SIZE, rope_frequencies)
        return attention, randn(
            sum(len(rows.positions) for rows in batch), spec.heads, spec.head_dim
        )

    chunk = range(length - sizes.kernel_rows, length)
    batch, queries = plan([SequenceSlice(chunk, blocks)])
    attend, dense = (
        partial(batch.attend, queries, pages),
        operations_per_pair * (sum(chunk) + len(chunk)),
    )
    yield "prefill attention, dense, as served", attend, dense, "full"
    tiling = tiling_for(capability_of(device.place))
    for library in (None, *installed_libraries()):
        choose = partial(_always, AttentionChoice(tiling, library))
        one = TritonAttention(
            [SequenceSlice(chunk, blocks)], BLOCK_SIZE, rope_frequencies, choose=choose
        )
        name = _BY_LIBRARY + library.name if library else "  by our kernel, untuned"
        yield name, partial(one.attend, queries, pages), dense, "full"
    window = length // 8
    yield (
        f"  window of {window}",
        partial(attend, window),
        operations_per_pair * window * len(chunk),
        "full",
    )
    shape = spec.heads, len({at // SPARSE_BLOCK for at in chunk}), -(-length // SPARSE_BLOCK)
    kept = torch.rand(shape, device=device.place) < 0.25
    yield "  25% of the sparse blocks", partial(attend, None, kept), dense / 4, "full"
    chosen = [at for at in range(length) if at // 8 % 10 == 0]
    scattered, row_queries = plan([SequenceSlice(chosen, blocks)])
    yield (
        "  10% of the rows",
        partial(scattered.attend, row_queries, pages),
        operations_per_pair * sum(chosen),
        "full",
    )
    probe, row_queries = plan([SequenceSlice(range(length - PROBE_ROWS["probe"], length), blocks)])
    yield "peaks", partial(probe.peaks, row_queries, pages), length * pages[0, 0].nbytes, "memory"

    kv = randn(len(chunk), 2, spec.kv_heads, spec.head_dim)
    yield "RoPE and write", partial(batch.write, kv, pages), 2 * kv.nbytes, "memory"
    upper = spec.layers - sizes.split
    layers, filled = randn(upper, *pages.shape), randn(len(kv), upper, *kv.shape[1:])
    yield "fill", partial(batch.fill, filled, layers), 2 * filled.nbytes, "memory"

    for streams, context in sizes.decodes:
        blocks_each = context // BLOCK_SIZE
        tables = [blocks[stream * blocks_each :][:blocks_each] for stream in range(streams)]
        decode_batch, row_queries = plan([SequenceSlice([context - 1], table) for table in tables])
        name, read = (
            f"decode attention, {streams} x {context}",
            streams * blocks_each * pages[0].nbytes,
        )
        yield name, partial(decode_batch.attend, row_queries, pages), read, "memory"
        if device.kernels.fp8_linear is not None:
            in_fp8 = partial(decode_batch.attend, row_queries, pages.to(FP8))
            yield "  on an fp8 cache", in_fp8, read / pages.itemsize, "memory"


def _always(choice: AttentionChoice, queries: torch.Tensor, pages: torch.Tensor) -> AttentionChoice:
    return choice


def _rows_and_pages(device: Device, sizes: GpuSizes) -> Iterator[KernelCase]:
    spec, kernels = sizes.spec, device.kernels
    randn = partial(torch.randn, dtype=device.dtype, device=device.place)
    x, norm = randn(sizes.kernel_rows, spec.hidden), Norm(randn(spec.hidden), spec.norm_eps)
    yield "norm", partial(normalise, x, norm), 2 * x.nbytes, "memory"
    moved, rotation = x.nbytes + x.numel(), randn(GROUP, GROUP)
    yield (
        "  with rotation, to int8",
        partial(quantise, x, torch.int8, norm, rotation),
        moved,
        "memory",
    )
    if kernels.fp8_linear is not None:
        yield "  to fp8", partial(quantise, x, FP8, norm), moved, "memory"
    wide = randn(sizes.kernel_rows, 2 * spec.intermediate)
    yield "gate", partial(gate, wide), 1.5 * wide.nbytes, "memory"
    pool = randn(sizes.kernel_rows, BLOCK_SIZE * spec.kv_width).view(torch.int64)
    ids, dense = torch.randperm(len(pool), device=device.place), pool.clone()
    yield "gather pages", partial(kernels.gather_pages, pool, ids), 2 * pool.nbytes, "memory"
    yield (
        "scatter pages",
        partial(kernels.scatter_pages, pool, ids, dense),
        2 * pool.nbytes,
        "memory",
    )
    if kernels.exponential_noise is not None:
        keys = ids[:256]
        draw = partial(kernels.exponential_noise, keys, spec.vocabulary)
        yield "sampling noise", draw, 4 * len(keys) * spec.vocabulary, "memory"


def _matmuls(device: Device, sizes: GpuSizes) -> Iterator[KernelCase]:
    spec, kernels = sizes.spec, device.kernels
    randn = partial(torch.randn, dtype=device.dtype, device=device.place)
    norm = Norm(randn(spec.hidden), spec.norm_eps)
    up = Projection(randn(2 * spec.intermediate, spec.hidden), norm=norm, gated=True)
    down = Projection(randn(spec.hidden, spec.intermediate))
    x, inner = randn(sizes.kernel_rows, spec.hidden), randn(sizes.kernel_rows, spec.intermediate)
    makers = {"full": kernels.linear, "int8": kernels.int8_linear}
    if kernels.fp8_linear is not None:
        tuner = Tuner(capability_of(device.place))
        makers["fp8"] = kernels.fp8_linear
        makers["fp8 in Triton"] = partial(EightBitLinear, dtype=FP8, tuner=tuner)
    work = 2 * len(x) * down.weight.numel()
    for name, make in makers.items():
        limit = name.split()[0]
        yield f"{name}: norm, matmul, gate", partial(make(up), x), 2 * work, limit
        yield f"{name}: matmul, residual", partial(make(down), inner, x), work, limit
