"""Sends one request and times its tokens, over Shoal's gRPC or any server's OpenAI API."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp
import grpc

from shoal.admin import authorization
from shoal.loadtest.generator.outcomes import PHASES, Outcome
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.infra import rpc
from shoal.services.infra.errors import OverloadedError, ShoalError, UnavailableError, first_line
from shoal.services.infra.tls import Tls, async_channel

_MOST_ERROR_BYTES = 4096
_LONGEST_EVENT_BYTES = 2**20

Prompt = str | list[int]
"""Text, or token ids, which the chat route does not take."""


@dataclass(frozen=True)
class CallOptions:
    """How every request of a run is put."""

    model: str = ""
    recipe: str = ""
    chat: bool = False  # over HTTP, use the chat route
    ignore_eos: bool = True
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # by tenant; "" for any other
    cache_salt: str = ""
    tls: Tls | None = None

    def headers(self, tenant: str) -> dict[str, str]:
        return authorization(self.keys.get(tenant) or self.keys.get("", ""))


class Caller(Protocol):
    async def ask(
        self, prompt: Prompt, tokens: int, outcome: Outcome, heard: Callable[[], None]
    ) -> None:
        """Calls `heard` at each token, and notes what the server reports. Raises ShoalError."""


class GrpcCaller:
    def __init__(self, channel: grpc.aio.Channel, address: str, manner: CallOptions) -> None:
        self._stub = InferenceStub(channel)
        self._address = address
        self._manner = manner

    async def ask(
        self, prompt: Prompt, tokens: int, outcome: Outcome, heard: Callable[[], None]
    ) -> None:
        manner = self._manner
        request = GenerateRequest(
            model=manner.model,
            recipe=manner.recipe,
            max_tokens=tokens,
            temperature=0,
            ignore_eos=manner.ignore_eos,
            cache_salt=manner.cache_salt,
        )
        if isinstance(prompt, str):
            request.prompt = prompt
        else:
            request.token_ids.extend(prompt)
        metadata = tuple(manner.headers(outcome.tenant).items())
        call = self._stub.GenerateStream(request, metadata=metadata)
        with rpc.stream_to(f"the service at {self._address}", call):
            async for reply in call:
                heard()
                if reply.finish_reason:
                    _note_usage(outcome, rpc.as_dict(reply.usage))
                    _note_report(outcome, rpc.as_dict(reply.report))


class OpenAiCaller:
    def __init__(self, session: aiohttp.ClientSession, url: str, manner: CallOptions) -> None:
        self._session = session
        self._url = f"{url}/v1/chat/completions" if manner.chat else f"{url}/v1/completions"
        self._manner = manner

    async def ask(
        self, prompt: Prompt, tokens: int, outcome: Outcome, heard: Callable[[], None]
    ) -> None:
        manner = self._manner
        messages = [{"role": "user", "content": prompt}]
        asking = {"messages": messages} if manner.chat else {"prompt": prompt}
        options = {
            "model": manner.model,
            "recipe": manner.recipe,
            "ignore_eos": manner.ignore_eos,
            "cache_salt": manner.cache_salt,
        }
        body = {
            **asking,
            **{name: value for name, value in options.items() if value},
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = manner.headers(outcome.tenant)
        try:
            async with self._session.post(
                self._url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise await _error_of(response)
                if response.content_type == "application/json":
                    raise ShoalError(f"{self._url} sent its answer whole, not as a stream")
                await _read_events(response, outcome, heard)
        except aiohttp.ClientError as error:
            raise UnavailableError(f"{self._url}: {first_line(error)}") from error
        except (ValueError, TypeError, AttributeError, aiohttp.http.HttpProcessingError) as error:
            raise ShoalError(f"{self._url} does not stream as OpenAI's API does") from error


async def _read_events(
    response: aiohttp.ClientResponse, outcome: Outcome, heard: Callable[[], None]
) -> None:
    """A chunk with only a role, which some servers send at once, is not the first token."""
    finished = False
    usage: Mapping[str, Any] = {}
    async for line in response.content:
        name, _, data = line.strip().partition(b":")
        if name != b"data" or data.strip() == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            raise ShoalError(_message_in(event))
        for choice in event.get("choices") or ():
            ending = bool(choice.get("finish_reason"))
            delta = choice.get("delta") or {}
            texts = (
                choice.get("text"),
                *map(delta.get, ("content", "reasoning", "reasoning_content")),
            )
            if any(texts) or (ending and outcome.ttft_s is None):
                heard()
            finished |= ending
        usage = event.get("usage") or usage
        if "shoal" in event:
            _note_report(outcome, event["shoal"])
    if not finished:
        raise UnavailableError("the stream ended before the answer did")
    if usage.get("completion_tokens") == 0:
        outcome.output_tokens, outcome.ttft_s = 0, None
        raise ShoalError("the answer was empty")
    _note_usage(outcome, usage)


async def _error_of(response: aiohttp.ClientResponse) -> ShoalError:
    try:
        message = _message_in(json.loads(await response.content.read(_MOST_ERROR_BYTES)))
    except (ValueError, AttributeError):
        message = response.reason or ""
    message = f"{response.status}: {message}"
    return OverloadedError(message) if response.status == 429 else ShoalError(message)


def _message_in(body: Any) -> str:
    error = body.get("error") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _note_usage(outcome: Outcome, usage: Mapping[str, Any]) -> None:
    """The server's counts replace ours, since a chunk may hold several tokens."""
    outcome.prompt_tokens = int(usage.get("prompt_tokens") or outcome.prompt_tokens)
    outcome.output_tokens = int(usage.get("completion_tokens") or outcome.output_tokens)
    if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
        outcome.cached_tokens = int(cached)


def _note_report(outcome: Outcome, report: Mapping[str, Any]) -> None:
    outcome.recipe, outcome.retries = str(report.get("recipe", "")), int(report.get("retries", 0))
    outcome.cached_tokens = int(report.get("cached_tokens", 0))
    outcome.phases = {name: float(report.get(name, 0)) for name in PHASES}


@asynccontextmanager
async def open_caller(address: str, manner: CallOptions) -> AsyncIterator[Caller]:
    """`address` is a URL, or HOST:PORT for gRPC."""
    if "://" not in address:
        async with async_channel(address, manner.tls) as channel:
            yield GrpcCaller(channel, address, manner)
        return
    trust = manner.tls.for_http() if manner.tls else True
    async with aiohttp.ClientSession(
        # With a limit, the client would do the server's queueing.
        connector=aiohttp.TCPConnector(limit=0, ssl=trust),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=_LONGEST_EVENT_BYTES,
    ) as session:
        yield OpenAiCaller(session, address, manner)
