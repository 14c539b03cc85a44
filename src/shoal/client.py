"""Provides typed clients of Shoal's gRPC API.

The names in `__all__` are public; see docs/api.md.
"""

import json
import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import grpc
from google.protobuf.message import Message as Proto

from shoal.admin import authorization
from shoal.proto import inference_pb2 as pb
from shoal.proto.inference_pb2 import GenerateReply, Message, Tool, ToolCall
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.gateway.content import joined_content
from shoal.services.infra import rpc
from shoal.services.infra.errors import (
    DeadlineError,
    InvalidRequestError,
    OverloadedError,
    ShoalError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
    nearest,
)
from shoal.services.infra.tls import Tls, async_channel

__all__ = [
    "AsyncClient", "Client", "DeadlineError", "GenerateReply", "InvalidRequestError", "Message",
    "Options", "OverloadedError", "Prompt", "ShoalError", "Tls", "Tool", "ToolCall",
    "UnauthenticatedError", "UnavailableError", "UnknownModelError",
]  # fmt: skip

Prompt = str | Sequence[int] | Sequence[Message | Mapping[str, Any]]
"""A prompt is text to continue, token ids, or a conversation, which may be in OpenAI's shape."""


class Options(TypedDict, total=False):
    """Lists a request's options. Each is the field of `GenerateRequest` that has its name."""

    model: str
    recipe: str
    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    logprobs: int
    prompt_logprobs: int
    json_schema: str | Mapping[str, Any]
    regex: str
    choice: Sequence[str]
    tools: Sequence[Tool | Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    tool_name: str
    parallel_tool_calls: bool
    enable_thinking: bool
    cache_salt: str
    deterministic: bool
    keep: str | Sequence[str]
    grammar: str
    bad_words: str | Sequence[str]
    allowed_token_ids: Sequence[int]
    fit_max_tokens: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    truncate_prompt_tokens: int
    return_token_ids: bool
    priority: int
    reasoning_effort: str
    thinking_token_budget: int
    chat_template_kwargs: str | Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


class _Connection:
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        key: str | None = None,
        tls: Tls | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Connects to a gRPC port.

        The key is by default $SHOAL_API_KEY, and the timeout the service's own.
        """
        if "://" in address:
            raise ShoalError(f"address: give the gRPC port as HOST:PORT, and not {address}")
        key = os.environ.get("SHOAL_API_KEY", "") if key is None else key
        self._call_options = {
            "metadata": tuple(authorization(key.strip()).items()),
            "timeout": timeout_s,
        }
        self._peer = f"the service at {address}"
        self._channel = self._open(address, tls)
        self._stub = InferenceStub(self._channel)

    def _open(self, address: str, tls: Tls | None) -> Any:
        raise NotImplementedError


class Client(_Connection):
    """Calls a Shoal service, and blocks until it answers. Threads may share one."""

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> GenerateReply:
        """Returns the whole answer to one prompt."""
        reply: GenerateReply = self._call(self._stub.Generate, _request(prompt, options))
        return reply

    def generate_many(
        self, prompts: Sequence[Prompt], n: int = 1, **options: Unpack[Options]
    ) -> list[GenerateReply]:
        """Returns `n` answers to the first prompt, then `n` to the second, and so on."""
        return list(self._call(self._stub.Generate, _batch(prompts, n, options)).answers)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[GenerateReply]:
        """Yields the answer piece by piece. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(_request(prompt, options), **self._call_options)
        with rpc.stream_to(self._peer, call):
            yield from call

    def tokenize(self, prompt: str | Sequence[Message | Mapping[str, Any]]) -> list[int]:
        """Returns the token ids of a text, or of a conversation in the model's chat template."""
        request = rpc.built(pb.TokenizeRequest, _field_of(prompt))
        return list(self._call(self._stub.Tokenize, request).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        request = rpc.built(pb.DetokenizeRequest, {"token_ids": token_ids})
        return str(self._call(self._stub.Detokenize, request).text)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, address: str, tls: Tls | None) -> Any:
        if tls is None:
            return grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS)
        return grpc.secure_channel(address, tls.for_grpc(), rpc.CHANNEL_OPTIONS)

    def _call(self, method: Any, request: Proto) -> Any:
        with rpc.calling(self._peer):
            return method(request, **self._call_options)


class AsyncClient(_Connection):
    """Has the methods of `Client`, for asyncio. Make it in the event loop that will use it."""

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> GenerateReply:
        reply: GenerateReply = await self._call(self._stub.Generate, _request(prompt, options))
        return reply

    async def generate_many(
        self, prompts: Sequence[Prompt], n: int = 1, **options: Unpack[Options]
    ) -> list[GenerateReply]:
        return list((await self._call(self._stub.Generate, _batch(prompts, n, options))).answers)

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateReply]:
        call = self._stub.GenerateStream(_request(prompt, options), **self._call_options)
        with rpc.stream_to(self._peer, call):
            async for reply in call:
                yield reply

    async def tokenize(self, prompt: str | Sequence[Message | Mapping[str, Any]]) -> list[int]:
        request = rpc.built(pb.TokenizeRequest, _field_of(prompt))
        return list((await self._call(self._stub.Tokenize, request)).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        request = rpc.built(pb.DetokenizeRequest, {"token_ids": token_ids})
        return str((await self._call(self._stub.Detokenize, request)).text)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _open(self, address: str, tls: Tls | None) -> Any:
        return async_channel(address, tls)

    async def _call(self, method: Any, request: Proto) -> Any:
        with rpc.calling(self._peer):
            return await method(request, **self._call_options)


def _request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    return rpc.built(pb.GenerateRequest, _field_of(prompt) | _fields(options))


def _batch(prompts: Sequence[Prompt], n: int, options: Options) -> pb.GenerateRequest:
    if isinstance(prompts, str):
        raise InvalidRequestError("prompts: give a list of them, and not one string")
    batch = [rpc.built(pb.Prompt, _field_of(prompt)) for prompt in prompts]
    return rpc.built(pb.GenerateRequest, {"batch": batch, "n": n} | _fields(options))


def _field_of(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    is_chat = len(prompt) and isinstance(prompt[0], Message | Mapping)
    return {"messages": [*map(_message, prompt)]} if is_chat else {"token_ids": prompt}


def _message(given: Any) -> Any:
    """Returns a message's fields for `Message`, from those or from OpenAI's."""
    if not isinstance(given, Mapping):
        return given
    fields = {name: value for name, value in given.items() if value not in (None, [])}
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if "reasoning_content" in fields:
        fields["reasoning"] = fields.pop("reasoning_content")
    if calls := fields.get("tool_calls"):
        fields["tool_calls"] = [_with_json_text(_flattened(call), "arguments") for call in calls]
    if isinstance(fields.get("content"), list | tuple):
        fields["content"], fields["media"] = joined_content(map(_part, fields["content"]))
    return fields


def _part(part: Any) -> str | pb.Media:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind not in ("image_url", "video_url") or kind not in part:
        raise InvalidRequestError("content: each part must be of text, an image_url or a video_url")
    source = part[kind] if isinstance(part[kind], Mapping) else {"url": part[kind]}
    return rpc.built(
        pb.Media, {kind: source.get("url"), "low_detail": source.get("detail") == "low"}
    )


def _flattened(given: Any) -> Any:
    """Moves up the fields that OpenAI's tools and calls have under `function`."""
    if not isinstance(given, Mapping):
        return given
    outer = {
        name: value for name, value in given.items() if name not in ("type", "function", "index")
    }
    return outer | dict(given.get("function", {}))


def _fields(options: Options) -> dict[str, Any]:
    fields: dict[str, Any] = dict(options)
    for name in fields.keys() - Options.__annotations__.keys():
        hint = "; see generate_many" if name == "n" else nearest(name, Options.__annotations__)
        raise TypeError(f"unknown option {name!r}{hint}")
    for name in ("stop", "choice", "keep", "bad_words"):
        if isinstance(fields.get(name), str):
            fields[name] = [fields[name]]
    if tools := fields.get("tools"):
        fields["tools"] = [_with_json_text(_flattened(tool), "parameters") for tool in tools]
    if isinstance(fields.get("tool_choice"), Mapping):
        fields |= {
            "tool_choice": "required",
            "tool_name": _flattened(fields["tool_choice"]).get("name"),
        }
    return dict(_with_json_text(_with_json_text(fields, "json_schema"), "chat_template_kwargs"))


def _with_json_text(fields: Any, name: str) -> Any:
    if isinstance(fields, Mapping) and isinstance(fields.get(name), Mapping):
        return {**fields, name: json.dumps(fields[name], ensure_ascii=False)}
    return fields
