"""Measures the targets of docs/gpu.md through the gateway, on random weights."""

import asyncio
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from shoal.client import AsyncClient, Options
from shoal.loadtest.bench.gpu.checkpoints import write_random_llama
from shoal.loadtest.bench.gpu.measuring import FULL, GpuSizes
from shoal.loadtest.bench.gpu.models import shallow_recipes
from shoal.loadtest.bench.gpu.results import TARGETS, Figure, Finding
from shoal.loadtest.service import cold_request, running_service
from shoal.services.config.settings import Settings
from shoal.services.engine.weights.checkpoint import Checkpoint, read_spec
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.fill import FillMap, map_outputs
from shoal.services.recipes.profile import Profile, save_profile
from shoal.services.recipes.recipe import EXACT, Precision

_FIRST_PLAIN_TOKEN = 100  # special tokens come before it
_GRAMMAR_EVERY = 10
_PLAIN: Options = {"recipe": "exact", "ignore_eos": True}
_PENALISED: Options = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "logprobs": 5}


def measure_targets(tokenizer_from: str, device: str, sizes: GpuSizes) -> Iterator[Finding]:
    """Serves a random model with a prefill and a decode worker, which share a GPU if they must."""
    vocabulary = read_spec(tokenizer_from).vocabulary
    # As in the full size, most ids then have no text.
    spec = replace(sizes.spec, vocabulary=max(sizes.spec.vocabulary, 2 * vocabulary))
    has_fp8 = device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    if not has_fp8:
        yield "this GPU has no fp8, so int8 takes its place"
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = write_random_llama(Path(folder, "model"), spec, tokenizer_from, device)
        _write_profile(Path(folder, "profile"), checkpoint, sizes, "fp8" if has_fp8 else "int8")
        settings = Settings.model_validate(
            {
                "model": checkpoint.source,
                "profile": Path(folder, "profile"),
                "recipes": ["exact", "shallow", "checked"],
                "device": device,
                "max_context": sizes.prompt_tokens + sizes.answer_tokens,
                "handoff": "always",
                "short_prompt_tokens": 0,
                "speculative_tokens": 0,  # random weights run into loops, which would flatter it
                "audit_share": 0,
            }
        )
        generator = random.Random(0)

        def prompt(length: int) -> list[int]:
            return generator.choices(range(_FIRST_PLAIN_TOKEN, vocabulary), k=length)

        with running_service(settings, "serve") as service:
            yield Figure("start of the service", service.start_s, "s")

            def first_token_s(recipe: str) -> float:
                return service.ask(cold_request(prompt(sizes.prompt_tokens), recipe)).ttft_s

            def token_s(context: int, options: Sequence[Options]) -> float:
                requests = [(prompt(context), own) for own in options]
                return asyncio.run(_token_s(service.grpc, requests, sizes.answer_tokens))

            yield _figure("exact", lambda: first_token_s("exact"), sizes)
            yield _figure("shallow", lambda: first_token_s("shallow"), sizes)
            yield _figure("stream", lambda: 1e3 * token_s(sizes.stream_tokens, [_PLAIN]), sizes)
            yield from _batches(lambda options: token_s(sizes.stream_tokens // 2, options), sizes)


def _batches(token_s: Callable[[Sequence[Options]], float], sizes: GpuSizes) -> Iterator[Figure]:
    """Times a full batch with each feature, in turns with a plain one."""
    plain, featured = [_PLAIN] * sizes.streams, [_PLAIN | _PENALISED] * sizes.streams
    grammar: Options = {"recipe": "exact", "regex": "[a-z ]+", "min_tokens": sizes.answer_tokens}
    for index in range(0, sizes.streams, _GRAMMAR_EVERY):
        featured[index] = grammar | _PENALISED
    checked: Options = {"recipe": "checked", "ignore_eos": True}
    yield _figure(f"a token of {sizes.streams} plain streams", lambda: 1e3 * token_s(plain), sizes)
    yield _figure("features", lambda: token_s(featured) / token_s(plain), sizes)
    yield _figure("checked", lambda: token_s([checked] * sizes.streams) / token_s(plain), sizes)


def _figure(name: str, measure: Callable[[], float], sizes: GpuSizes) -> Figure:
    values = [measure() for _ in range(sizes.warm_ups + sizes.rounds)][sizes.warm_ups :]
    median, note = statistics.median(values), f"from {min(values):.3g} to {max(values):.3g}"
    if (target := TARGETS.get(name)) is None:
        return Figure(name, median, "ms", note)
    if sizes is not FULL:
        return Figure(name, median, target.unit, "a rehearsal, on smaller sizes")
    verdict = "met" if median <= target.most else "MISSED"
    return Figure(name, median, target.unit, f"{note}; target {target.most:g}, {verdict}")


async def _token_s(
    address: str, requests: Sequence[tuple[list[int], Options]], answer_tokens: int
) -> float:
    """Returns the time between a stream's tokens, while all the streams are decoding."""

    async def arrivals(client: AsyncClient, prompt: list[int], own: Options) -> list[float]:
        common: Options = {"max_tokens": answer_tokens, "cache_salt": uuid.uuid4().hex}
        times_s = []
        async for reply in client.stream(prompt, **common | own):
            times_s += [time.perf_counter()] * len(reply.token_ids)
        if reply.report.recipe != own["recipe"]:
            raise ShoalError(f"{reply.report.recipe} ran in place of {own['recipe']}")
        return times_s

    async with AsyncClient(address) as client:
        streams = await asyncio.gather(*(arrivals(client, *request) for request in requests))
    start_s, end_s = max(times[0] for times in streams), min(times[-1] for times in streams)
    if end_s <= start_s:
        raise ShoalError(f"the service did not decode {len(streams)} streams at once")
    tokens = sum(start_s < at_s <= end_s for times in streams for at_s in times)
    return (end_s - start_s) * len(streams) / tokens


def _write_profile(
    folder: Path, checkpoint: Checkpoint, sizes: GpuSizes, precision: Precision
) -> None:
    spec, key = checkpoint.spec, ("fused", sizes.split)
    dense, sparse = shallow_recipes(spec, sizes.split, sizes.tail, precision)
    recipes = {"exact": EXACT, "shallow": sparse, "checked": replace(dense, decode_repair=256)}
    weight = torch.randn(map_outputs(key, spec), spec.hidden) * spec.hidden**-0.5
    save_profile(
        Profile(recipes, {key: FillMap(weight, torch.zeros(len(weight)))}), folder, checkpoint
    )
