"""Takes a request from its texts and files to its tokens, without holding up other requests.

Rendering and tokenising run on a thread if the request is too small to make them slow. Otherwise
they run in a sandbox, which has a budget and ends with the request.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from shoal.proto.inference_pb2 import GenerateRequest, TokenizeRequest
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import SegmentMemo, Segments, Tokenizer, load_renderer
from shoal.services.gateway.inputs.limits import GRAMMAR_CHARS
from shoal.services.gateway.inputs.media import DecodedMedia
from shoal.services.gateway.inputs.media_reader import MediaReader
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.prompts import check_counts, prompts_in
from shoal.services.gateway.inputs.segment_cache import SegmentCache, conversation_keys
from shoal.services.gateway.inputs.validation import check_options
from shoal.services.gateway.planner import PlannedRequest, RequestPlanner
from shoal.services.gateway.tools.schemas import Request
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool
from shoal.services.scheduler.core.tenants import Tenant

T = TypeVar("T")

_ON_A_THREAD_BYTES = 2**16
# A budget has a fixed part, and a part for as much of the request as could fit the context.
_CPU_S, _CPU_PER_BYTE_S, _CPU_PER_PIXEL_BYTE_S = 1, 4e-6, 2e-8
_MEMORY_BYTES, _MEMORY_PER_BYTE = 512 * MIB, 16
_BYTES_PER_TOKEN = 8
_TOKENIZER_BYTES_PER_TOKEN = 4096  # of the context, for the longest text that is tokenised


class InputProcessor:
    """Validates a request, decodes its media, and runs the planner on it."""

    def __init__(self, served: ServedModel, tokenizer: Tokenizer, offload: Offload) -> None:
        self._served = served
        self._offload = offload
        self._planner = RequestPlanner(served, tokenizer)
        self.chat = self._planner.chat
        self._segments = SegmentCache()
        self._media = MediaReader(served, offload)
        self._sandboxes = SandboxPool(partial(_preloaded, self._planner))

    async def plan(
        self, request: GenerateRequest, tenant: Tenant, default_max_tokens: int | None
    ) -> list[PlannedRequest]:
        """Returns a plan for each of the request's answers, in their order."""
        check_counts(request)
        check_options(request, self._served)
        media = await self._media.decode(request, tenant.name)
        keys = conversation_keys(request, tenant.name)
        job = partial(
            _plan,
            request=request,
            tenant=tenant,
            default_max_tokens=default_max_tokens,
            media=media,
            known=self._segments.find(keys),
        )
        plans, segments = await self._run(job, request, media, tenant.name)
        self._segments.keep(keys, segments)
        return plans

    async def tokenize(self, request: TokenizeRequest, tenant: str) -> list[int]:
        check_counts(request)
        media = await self._media.decode(request, tenant)
        job = partial(RequestPlanner.tokenize, request=request, media=media)
        return await self._run(job, request, media, tenant)

    def close(self) -> None:
        self._media.close()
        self._sandboxes.close()

    async def _run(
        self, job: Callable[[RequestPlanner], T], request: Request, media: DecodedMedia, tenant: str
    ) -> T:
        """Runs a job that renders and tokenises the request, on a thread or in a sandbox."""
        pixel_bytes = sum(len(tile) for item in media.values() for tile in item.tiles)
        grammar_chars = _grammar_chars(request)
        size = request.ByteSize() - grammar_chars
        is_small = size <= _ON_A_THREAD_BYTES and _has_a_known_cost(request)
        if is_small and (cost := _cost(request, size)) <= _ON_A_THREAD_BYTES:
            cost += grammar_chars + pixel_bytes
            return await self._offload.run(tenant, partial(job, self._planner), cost)
        await self._offload.run(tenant, partial(self._planner.prompts.check_length, request))
        return await self._sandboxes.run(tenant, job, self._budget(request, size, pixel_bytes))

    def _budget(self, request: Request, size: int, pixel_bytes: int) -> SandboxBudget:
        samples, field = 1, "messages" if request.messages else "prompt"
        if isinstance(request, GenerateRequest):
            samples = max(request.n, 1)
            field = "batch" if request.batch else "token_ids" if request.token_ids else field
            field += " or grammar" if request.grammar else ""
        max_bytes = len(prompts_in(request)) * self._served.context * _BYTES_PER_TOKEN
        text_bytes, pixels = samples * min(size, max_bytes), samples * pixel_bytes
        tokenizing = _TOKENIZER_BYTES_PER_TOKEN * self._served.context
        return SandboxBudget(
            _CPU_S + _CPU_PER_BYTE_S * text_bytes + _CPU_PER_PIXEL_BYTE_S * pixels,
            _MEMORY_BYTES + tokenizing + _MEMORY_PER_BYTE * (text_bytes + pixels),
            f"{field}: rendering and tokenising it",
            "shorten it, or send fewer messages, tools or strings to keep",
        )


def _plan(
    planner: RequestPlanner,
    request: GenerateRequest,
    tenant: Tenant,
    default_max_tokens: int | None,
    media: DecodedMedia,
    known: Segments,
) -> tuple[list[PlannedRequest], Segments]:
    """Returns the plans, and the conversation's segments for its next turn."""
    memo = SegmentMemo(known)
    return planner.plan(request, tenant, default_max_tokens, media, memo), memo.used


def _has_a_known_cost(request: Request) -> bool:
    """Says whether a request's size bounds its work.

    A template may loop by a number or a list among its variables, and GBNF has to be translated.
    """
    has_grammar = isinstance(request, GenerateRequest) and bool(request.grammar)
    return not has_grammar and not re.search(r"[0-9\[]", request.chat_template_kwargs)


def _grammar_chars(request: Request) -> int:
    """Returns the size of a schema or regex, which is only copied here. A worker compiles it."""
    if not isinstance(request, GenerateRequest):
        return 0
    return min(len(request.json_schema) + len(request.regex), GRAMMAR_CHARS)


def _cost(request: Request, size: int) -> int:
    """Returns the bytes of plain text that could take as long as the request.

    A template may go through the messages once for each of them, and pruning searches the prompt
    for each system message and each string to keep.
    """
    messages = [message for _, prompt in prompts_in(request) for message in prompt.messages]
    searches = sum(message.role == "system" for message in messages)
    searches += len(request.keep) if isinstance(request, GenerateRequest) else 0
    turns = len(messages) + sum(len(message.tool_calls) for message in messages)
    return size * max(searches, 1) + turns**2


def _preloaded(planner: RequestPlanner) -> RequestPlanner:
    """Loads in the fork server what each sandbox would otherwise load within its budget."""
    load_renderer()
    return planner
