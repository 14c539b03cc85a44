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
from shoal.loadtest.traffic.prompts import Message
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.infra import rpc
from shoal.services.infra.errors import OverloadedError, ShoalError, UnavailableError, first_line
from shoal.services.infra.tls import Tls, async_channel

_MOST_ERROR_BYTES = 4096
_LONGEST_EVENT_BYTES = 2**20

Prompt = str | list[int] | tuple[Message, ...]
"""A prompt is text, token ids or a conversation. The chat route takes no token ids."""


@dataclass(frozen=True)
class CallOptions:
    """Holds the options that every request of a run is sent with."""

    model: str = ""
    recipe: str = ""
    chat: bool = False  # over HTTP, use the chat route
    ignore_eos: bool = True
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # by tenant; "" for any other
    cache_salt: str = ""
    tls: Tls | None = None

    def headers(self, tenant: str) -> dict[str, str]:
        """Returns the header with this tenant's key, or else with the default one."""
        return authorization(self.keys.get(tenant) or self.keys.get("", ""))


class Caller(Protocol):
    """Sends requests to one server, over one API."""

    async def ask(
        self, prompt: Prompt, tokens: int, outcome: Outcome, on_token: Callable[[], None]
    ) -> str:
        """Returns the answer's text, or raises ShoalError.

        It calls `on_token` at each token, and records the server's report.
        """


class GrpcCaller:
    """Calls Shoal's gRPC API."""

    def __init__(self, channel: grpc.aio.Channel, address: str, options: CallOptions) -> None:
        self._stub = InferenceStub(channel)
        self._address = address
        self._options = options

    async def ask(
        self, prompt: Prompt, tokens: int, outcome: Outcome, on_token: Callable[[], None]
    ) -> str:
        options, pieces = self._options, []
        request = GenerateRequest(
            model=options.model,
            recipe=options.recipe,
            max_tokens=tokens,
            temperature=0,
            ignore_eos=options.ignore_eos,
            cache_salt=options.cache_salt,
        )
        if isinstance(prompt, str):
            request.prompt = prompt
        elif isinstance(prompt, tuple):
            request.MergeFrom(GenerateRequest(messages=prompt))
        else:
            request.token_ids.extend(prompt)
        metadata = tuple(options.headers(outcome.tenant).items())
        call = self._stub.GenerateStream(request, metadata=metadata)
        with rpc.stream_to(f"the service at {self._address}", call):
            async for reply in call:
                on_token()
                pieces.append(reply.text)
                if reply.finish_reason:
                    _record_usage(outcome, rpc.as_dict(reply.usage))
                    _record_report(outcome, rpc.as_dict(reply.report))
        return "".join(pieces)


class OpenAiCaller:
    """Calls the streaming completions or chat route of an OpenAI-compatible server."""

    def __init__(self, session: aiohttp.ClientSession, url: str, options: CallOptions) -> None:
        self._session = session
        self._url = url
        self._options = options

    async def ask(
        self, prompt: Prompt, tokens: int, outcome: Outcome, on_token: Callable[[], None]
    ) -> str:
        options = self._options
        is_chat = options.chat or isinstance(prompt, tuple)
        url = f"{self._url}/v1/chat/completions" if is_chat else f"{self._url}/v1/completions"
        messages = prompt if isinstance(prompt, tuple) else [{"role": "user", "content": prompt}]
        prompt_field = {"messages": messages} if is_chat else {"prompt": prompt}
        extras = {
            "model": options.model,
            "recipe": options.recipe,
            "ignore_eos": options.ignore_eos,
            "cache_salt": options.cache_salt,
        }
        body = {
            **prompt_field,
            **{name: value for name, value in extras.items() if value},
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = options.headers(outcome.tenant)
        try:
            async with self._session.post(
                url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise await _error_of(response)
                if response.content_type == "application/json":
                    raise ShoalError(f"{url} sent its answer whole, not as a stream")
                return await _read_events(response, outcome, on_token)
        except aiohttp.ClientError as error:
            raise UnavailableError(f"{url}: {first_line(error)}") from error
        except (ValueError, TypeError, AttributeError, aiohttp.http.HttpProcessingError) as error:
            raise ShoalError(f"{url} does not stream as OpenAI's API does") from error


async def _read_events(
    response: aiohttp.ClientResponse, outcome: Outcome, on_token: Callable[[], None]
) -> str:
    """Reads a stream of server-sent events, and returns the answer's text.

    A chunk with only a role, which some servers send at once, is not the first token.
    """
    finished, pieces = False, []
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
                on_token()
            pieces.append(str(texts[0] or texts[1] or ""))
            finished |= ending
        usage = event.get("usage") or usage
        if "shoal" in event:
            _record_report(outcome, event["shoal"])
    if not finished:
        raise UnavailableError("the stream ended before the answer did")
    if usage.get("completion_tokens") == 0:
        outcome.output_tokens, outcome.ttft_s = 0, None
        raise ShoalError("the answer was empty")
    _record_usage(outcome, usage)
    return "".join(pieces)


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


def _record_usage(outcome: Outcome, usage: Mapping[str, Any]) -> None:
    """Replaces our counts with the server's, since a chunk may hold several tokens."""
    outcome.prompt_tokens = int(usage.get("prompt_tokens") or outcome.prompt_tokens)
    outcome.output_tokens = int(usage.get("completion_tokens") or outcome.output_tokens)
    if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
        outcome.cached_tokens = int(cached)


def _record_report(outcome: Outcome, report: Mapping[str, Any]) -> None:
    outcome.recipe, outcome.retries = str(report.get("recipe", "")), int(report.get("retries", 0))
    outcome.cached_tokens = int(report.get("cached_tokens", 0))
    outcome.phases = {name: float(report.get(name, 0)) for name in PHASES}


@asynccontextmanager
async def open_caller(address: str, options: CallOptions) -> AsyncIterator[Caller]:
    """Connects to a URL over HTTP, or to HOST:PORT over gRPC."""
    if "://" not in address:
        async with async_channel(address, options.tls) as channel:
            yield GrpcCaller(channel, address, options)
        return
    trust = options.tls.for_http() if options.tls else True
    async with aiohttp.ClientSession(
        # With a limit, the client would do the server's queueing.
        connector=aiohttp.TCPConnector(limit=0, ssl=trust),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=_LONGEST_EVENT_BYTES,
    ) as session:
        yield OpenAiCaller(session, address, options)
