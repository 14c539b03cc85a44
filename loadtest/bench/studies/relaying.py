"""Measures how many streams and tokens one gateway carries, when no model holds it back."""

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

SendRequest = Callable[[dict[str, Any]], Awaitable[None]]


@dataclass
class _Received:
    tokens: int = 0
    open: int = 0  # streams that have had a token


def gateway(
    bench: BenchContext, load_s: float, streams: int = 1000, offered: Sequence[int] = _OFFERED
) -> Figures:
    """Loads one gateway on each API. It, the clients and the workers each have a process."""
    settings = load_settings(
        None, {"model": bench.settings.model, "prefill": 0, "decode": _WORKERS, "recipe": "exact"}
    )
    plan = plan_service(settings, bench.checkpoint, Profile({"exact": EXACT}), [Node(1, 0)])
    text, rows = bench.prompt(1024, seed=0), {}
    prompt = bench.tokenizer.decode(text[-_PROMPT_TOKENS:])
    clients: dict[str, tuple[str, Callable[..., Any]]] = {
        "HTTP": ("HTTP", _over_http),
        "HTTP with tools": ("HTTP", partial(_over_http, has_tools=True)),
        "gRPC": ("gRPC", _over_grpc),
    }
    allow_many_connections()
    settle_collector()
    with bench.stage("Relaying", len(clients) * len(offered)) as advance:
        for rate in offered:
            cluster = partial(instant_cluster, plan, _WORKERS, text, streams / rate)
            with (
                in_child(cluster) as (scheduler, _),
                in_child(partial(_serve, plan, bench.checkpoint.folder, scheduler)) as served,
            ):
                addresses, process = served
                for name, (api, client) in clients.items():
                    load = _measure(
                        partial(client, addresses[api]), streams, prompt, process, load_s
                    )
                    rows[f"{name}, {rate} offered"] = asyncio.run(load)
                    advance(1)
    return Figures(f"One gateway, {streams} streams, and workers that answer at once", rows)


@asynccontextmanager
async def _serve(plan: ServicePlan, folder: Path, scheduler: str) -> AsyncIterator[dict[str, str]]:
    async def locate() -> str:
        return scheduler

    scaling, authenticator = Scaling({"prefill": 0, "decode": _WORKERS}), Authenticator(plan.access)
    serving = serve_gateway(
        plan.gateway_config, Tokenizer(folder), locate, scaling, authenticator, Listeners(HOST)
    )
    async with serving as served:
        settle_collector()  # as `shoal serve` does
        yield {"HTTP": served.http, "gRPC": served.grpc}


async def _measure(
    client: Callable[[_Received], Any],
    streams: int,
    prompt: str,
    process: psutil.Process,
    load_s: float,
) -> dict[str, float]:
    received = _Received()

    async def keep_sending(send: SendRequest, number: int) -> None:
        await asyncio.sleep(load_s / 10 * number / streams)
        tokens = 1 + number * _ANSWER_TOKENS // streams  # so that they do not all end together
        while True:
            await send({"prompt": prompt, "max_tokens": tokens})
            tokens = _ANSWER_TOKENS

    async def sample() -> dict[str, float]:
        """Samples the gateway's process, after a fifth of the time for the streams to open."""
        await asyncio.sleep(load_s / 5)
        began = time.monotonic(), received.tokens, sum(process.cpu_times()[:2])
        mib, open_streams = [], []
        for _ in range(4 * _SAMPLES):
            await asyncio.sleep(load_s / 5 / _SAMPLES)
            mib.append(process.memory_info().rss / 2**20)
            open_streams.append(received.open)
        ended = time.monotonic(), received.tokens, sum(process.cpu_times()[:2])
        took_s, tokens, cpu_s = (end - start for start, end in zip(began, ended, strict=True))
        return {
            "open streams": fmean(open_streams),
            "tokens/s": tokens / took_s,
            "gateway cores": cpu_s / took_s,
            "CPU us a token": 1e6 * cpu_s / max(tokens, 1),
            "MiB, second fifth": fmean(mib[:_SAMPLES]),
            "MiB, last fifth": fmean(mib[-_SAMPLES:]),
        }

    async with client(received) as send:
        figures = await until_one_ends(
            sample(), *(keep_sending(send, number) for number in range(streams))
        )
    assert figures is not None
    return figures


# The clients only count replies, so that they leave the cores to the gateway.


@asynccontextmanager
async def _over_http(
    url: str, received: _Received, has_tools: bool = False
) -> AsyncIterator[SendRequest]:
    """With tools it sends chats, whose answers the gateway has to search for calls."""
    url += "/v1/chat/completions" if has_tools else "/v1/completions"

    async def send(fields: dict[str, Any]) -> None:
        if has_tools:
            messages = [{"role": "user", "content": fields.pop("prompt")}]
            fields |= {"messages": messages, "tools": [{"function": {"name": "look"}}]}
        body, streamed = json.dumps(fields | {"stream": True}), 0
        try:
            async with session.post(url, data=body) as response:
                response.raise_for_status()
                received.open += 1
                async for data, _ in response.content.iter_chunks():
                    streamed += (tokens := data.count(b"data: {"))
                    received.tokens += tokens
        except aiohttp.ClientError as error:
            raise ShoalError(f"a request failed: {first_line(error)}") from error
        _check_whole(received, streamed, fields)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield send


@asynccontextmanager
async def _over_grpc(address: str, received: _Received) -> AsyncIterator[SendRequest]:
    async def send(fields: dict[str, Any]) -> None:
        call, streamed = method(GenerateRequest(**fields).SerializeToString()), 0
        with rpc.stream_to("the gateway", call):
            async for _ in call:
                received.open += not streamed
                received.tokens += 1
                streamed += 1
        _check_whole(received, streamed, fields)

    async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
        method: Any = channel.unary_stream("/shoal.v1.Inference/GenerateStream")
        yield send


def _check_whole(received: _Received, streamed: int, fields: dict[str, Any]) -> None:
    if streamed != fields["max_tokens"]:
        raise ShoalError(f"a stream had {streamed} tokens of {fields['max_tokens']}")
    received.open -= 1
