"""Times the whole engine on a GPU: the first token of a long prompt, and decode steps."""

import random
from collections.abc import Iterator
from functools import partial

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.gpu.measuring import GpuResult, GpuSizes, timed
from shoal.loadtest.bench.gpu.models import (
    BLOCK_SIZE,
    DENSITY,
    REPAIR_SHARE,
    random_engine,
    random_fill,
    shallow_recipes,
)
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs, GraphLimits
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.streams import Fence
from shoal.services.engine.sampling.sampler import SamplingParams, sample_batch
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import EXACT, Recipe


def time_engine(device: Device, sizes: GpuSizes) -> Iterator[GpuResult]:
    """Yields the timings of prefill under three recipes, and of decode at each batch size."""
    tokens = max(sizes.prompt_tokens, *(streams * context for streams, context in sizes.decodes))
    loader, decoder = random_engine(sizes.spec, tokens // BLOCK_SIZE, device)
    yield from _prefill(loader, decoder, sizes)
    yield from _decode(decoder, sizes)


def _prefill(loader: ModelLoader, decoder: Decoder, sizes: GpuSizes) -> Iterator[GpuResult]:
    """Times the first token as the two workers would compute it, without the handoff."""
    length, cache, device = sizes.prompt_tokens, decoder.model.cache, loader.device
    tokens = random.Random(0).choices(range(sizes.spec.vocabulary), k=length)
    blocks = random.Random(0).sample(range(cache.blocks), length // BLOCK_SIZE)

    def first_token(prefiller: Prefiller, recipe: Recipe) -> RatioSpread:
        def answer() -> None:
            prefiller.run(Prompt(tokens, blocks, recipe), sizes.chunk_tokens)
            decoder.step([SequenceChunk(tokens[-1:], length - 1, blocks, SamplingParams())])

        cache.layers.fill_(float("nan"))
        timing = timed(answer, device, sizes)
        if not decoder.logits(SequenceChunk(tokens[-1:], length - 1, blocks)).isfinite().all():
            raise ArithmeticError(f"{recipe} left logits that are not finite")
        return timing

    exact = first_token(Prefiller({"full": decoder.model}, {}), EXACT)
    work = _operations(sizes.spec, length)
    yield GpuResult(f"first token of {length}, exact", exact, work, "full")

    recipe, sparse_recipe = shallow_recipes(sizes.spec, sizes.split, sizes.tail, "fp8")
    maps = {("fused", sizes.split): random_fill(loader, sizes.split)}
    shallow = load_prefiller(loader, cache, [recipe], maps)
    fp8 = "fp8" if device.kernels.fp8_linear else "simulated fp8"
    dense = first_token(shallow, recipe)
    name = f"  split {sizes.split}, {fp8}, {REPAIR_SHARE:.0%} repair"
    yield GpuResult(name, dense, 0, "full", f"{exact.median / dense.median:.2f}x sooner")
    sparse = first_token(shallow, sparse_recipe)
    gain = f"{exact.median / sparse.median:.2f}x sooner"
    yield GpuResult(f"  and {DENSITY:.0%} attention density", sparse, 0, "full", gain)


def _operations(spec: ModelSpec, tokens: int) -> float:
    """Counts the operations of an exact prefill, whose last layer only fills the cache."""
    matmuls = 2 * tokens * spec.layer_parameters / spec.layers
    attention = 2 * tokens * (tokens + 1) * spec.heads * spec.head_dim
    last = 2 * tokens * spec.hidden * (spec.heads * spec.head_dim + spec.kv_width)
    return (spec.layers - 1) * (matmuls + attention) + last


def _decode(decoder: Decoder, sizes: GpuSizes) -> Iterator[GpuResult]:
    spec, device = sizes.spec, decoder.model.device
    decoder.model.cache.layers.normal_()
    most_streams = max(streams for streams, _ in sizes.decodes)
    graphs = DecodeGraphs(decoder.model, GraphLimits(most_streams, spec.context, 0))
    for streams, context in sizes.decodes:
        steps = partial(
            _run_ahead, decoder, graphs, streams, range(context - sizes.repeats, context)
        )
        numbers = spec.layer_parameters + spec.vocabulary * spec.hidden
        numbers += streams * context * spec.layers * spec.kv_width
        timing, read = timed(steps, device, sizes, sizes.repeats), numbers * device.dtype.itemsize
        yield GpuResult(f"decode step, {streams} x {context}", timing, read, "memory")


def _run_ahead(decoder: Decoder, graphs: DecodeGraphs, streams: int, positions: range) -> None:
    """Decodes as a worker does, queueing each step before the last one's tokens are read."""
    blocks_each, device, draw = (
        positions.stop // BLOCK_SIZE,
        decoder.model.device,
        SamplingParams(1.0),
    )
    tables = [range(row * blocks_each, (row + 1) * blocks_each) for row in range(streams)]
    running, follows = Fence(device.place), {row: row for row in range(streams)}
    for position in positions:
        chunks = [SequenceChunk([0], position, table, draw) for table in tables]
        logits = decoder.head(graphs.forward(chunks, follows)[0])
        running.wait()
        draws = [(draw, position + 1)] * streams
        graphs.keep_sampled(sample_batch(logits, draws, device.kernels.exponential_noise))
        running = Fence(device.place)
