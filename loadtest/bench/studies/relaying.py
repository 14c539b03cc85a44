"""How many streams and tokens one gateway process carries, when no model holds it back."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import aiohttp
import grpc
import psutil

from shoal.loadtest.bench.children import in_child
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.studies.instant import HOST, instant_cluster
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.config.authentication import Authenticator
from shoal.services.config.hardware import Node
from shoal.services.config.loading import load_settings
from shoal.services.config.plan import ServicePlan, plan_service
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admin.api import Scaling
from shoal.services.gateway.server import Listeners, serve_gateway
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.garbage import settle_collector
from shoal.services.infra.http_server import allow_many_connections
from shoal.services.infra.waiting import until_one_ends
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT

_WORKERS = 16
_OFFERED = (11_000, 20_000)  # tokens a second
_ANSWER_TOKENS = 256
_PROMPT_TOKENS = 64
_SAMPLES = 50

Ask = Callable[[dict[str, Any]], Awaitable[None]]


@dataclass
class _Count:
    tokens: int = 0
    open: int = 0  # streams that have had a token


def gateway(
    rig: BenchContext, load_s: float, streams: int = 1000, offered: Sequence[int] = _OFFERED
) -> Figures:
    """The clients, the workers with their scheduler, and the gateway each have a process."""
    settings = load_settings(
        None, {"model": rig.settings.model, "prefill": 0, "decode": _WORKERS, "recipe": "exact"}
    )
    plan = plan_service(settings, rig.checkpoint, Profile({"exact": EXACT}), [Node(1, 0)])
    text, rows = rig.prompt(1024, seed=0), {}
    prompt = rig.tokenizer.decode(text[-_PROMPT_TOKENS:])
    allow_many_connections()
    settle_collector()
    with rig.stage("Relaying", 2 * len(offered)) as advance:
        for rate in offered:
            cluster = partial(instant_cluster, plan, _WORKERS, text, streams / rate)
            with (
                in_child(cluster) as (scheduler, _),
                in_child(partial(_serve, plan, rig.checkpoint.folder, scheduler)) as served,
            ):
                addresses, process = served
                for api, client in (("HTTP", _over_http), ("gRPC", _over_grpc)):
                    load = _load(partial(client, addresses[api]), streams, prompt, process, load_s)
                    rows[f"{api}, {rate} offered"] = asyncio.run(load)
                    advance(1)
    return Figures(f"One gateway, {streams} streams, and workers that answer at once", rows)


@asynccontextmanager
async def _serve(plan: ServicePlan, folder: Path, scheduler: str) -> AsyncIterator[dict[str, str]]:
    async def locate() -> str:
        return scheduler

    scaling, door = Scaling({"prefill": 0, "decode": _WORKERS}), Authenticator(plan.access)
    serving = serve_gateway(plan.brief, Tokenizer(folder), locate, scaling, door, Listeners(HOST))
    async with serving as served:
        settle_collector()  # as `shoal serve` does
        yield {"HTTP": served.http, "gRPC": served.grpc}


async def _load(
    client: Callable[[_Count], Any],
    streams: int,
    prompt: str,
    watched: psutil.Process,
    load_s: float,
) -> dict[str, float]:
    count = _Count()

    async def keep_asking(ask: Ask, number: int) -> None:
        await asyncio.sleep(load_s / 10 * number / streams)
        tokens = 1 + number * _ANSWER_TOKENS // streams  # so that they do not all end together
        while True:
            await ask({"prompt": prompt, "max_tokens": tokens})
            tokens = _ANSWER_TOKENS

    async def watch() -> dict[str, float]:
        """The first fifth is for the streams to open."""
        await asyncio.sleep(load_s / 5)
        began = time.monotonic(), count.tokens, sum(watched.cpu_times()[:2])
        mib, opened = [], []
        for _ in range(4 * _SAMPLES):
            await asyncio.sleep(load_s / 5 / _SAMPLES)
            mib.append(watched.memory_info().rss / 2**20)
            opened.append(count.open)
        ended = time.monotonic(), count.tokens, sum(watched.cpu_times()[:2])
        took_s, tokens, cpu_s = (end - start for start, end in zip(began, ended, strict=True))
        return {
            "open streams": fmean(opened),
            "tokens/s": tokens / took_s,
            "gateway cores": cpu_s / took_s,
            "MiB, second fifth": fmean(mib[:_SAMPLES]),
            "MiB, last fifth": fmean(mib[-_SAMPLES:]),
        }

    async with client(count) as ask:
        figures = await until_one_ends(watch(), *(keep_asking(ask, at) for at in range(streams)))
    assert figures is not None
    return figures


# The clients only count replies, so that they leave the cores to the gateway.


@asynccontextmanager
async def _over_http(url: str, count: _Count) -> AsyncIterator[Ask]:
    async def ask(fields: dict[str, Any]) -> None:
        body, heard = json.dumps(fields | {"stream": True}), 0
        try:
            async with session.post(f"{url}/v1/completions", data=body) as response:
                response.raise_for_status()
                count.open += 1
                async for data, _ in response.content.iter_chunks():
                    heard += (tokens := data.count(b"data: {"))
                    count.tokens += tokens
        except aiohttp.ClientError as error:
            raise ShoalError(f"a request failed: {first_line(error)}") from error
        _end(count, heard, fields)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield ask


@asynccontextmanager
async def _over_grpc(address: str, count: _Count) -> AsyncIterator[Ask]:
    async def ask(fields: dict[str, Any]) -> None:
        call, heard = method(GenerateRequest(**fields).SerializeToString()), 0
        with rpc.stream_to("the gateway", call):
            async for _ in call:
                count.open += not heard
                count.tokens += 1
                heard += 1
        _end(count, heard, fields)

    async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
        method: Any = channel.unary_stream("/shoal.v1.Inference/GenerateStream")
        yield ask


def _end(count: _Count, heard: int, fields: dict[str, Any]) -> None:
    if heard != fields["max_tokens"]:
        raise ShoalError(f"a stream had {heard} tokens of {fields['max_tokens']}")
    count.open -= 1
