"""Keeps a request's own work off the event loop, and gives each tenant its turn at it.

| The work is | It runs |
|---|---|
| Quicker than waking a thread | At once |
| Bounded by its size to a moment | On a thread, which cannot be stopped |
| Anything else | In a sandbox, under a budget, until its request ends |
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import load_renderer
from shoal.services.gateway.inputs.limits import GRAMMAR_CHARS
from shoal.services.gateway.inputs.prompts import prompts_in
from shoal.services.gateway.planner import RequestPlanner
from shoal.services.gateway.tools.dialects import Request
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.fair_semaphore import FairSemaphore, usual_places
from shoal.services.infra.sandbox.pool import SandboxPool

T = TypeVar("T")

_AT_ONCE_BYTES = 2048
_ON_A_THREAD_BYTES = 2**16
# A budget has a fixed part, and a part for as much of the request as could fit the context.
_CPU_S, _CPU_PER_BYTE_S, _CPU_PER_PIXEL_BYTE_S = 1, 4e-6, 2e-8
_MEMORY_BYTES, _MEMORY_PER_BYTE = 512 * MIB, 16
_BYTES_PER_TOKEN = 8
_TOKENIZER_BYTES_PER_TOKEN = 4096  # of the context, for the longest text that is tokenised


class Offload:
    def __init__(self, offer: ServedModel, planner: RequestPlanner) -> None:
        self.planner = planner
        self._context = offer.context
        self._turns = FairSemaphore(usual_places())
        self._threads = ThreadPoolExecutor(self._turns.most, "offload")
        self._sandboxes = SandboxPool(partial(_warmed, planner))

    async def call(self, tenant: str, work: Callable[[], T], size: int | None = None) -> T:
        """Does work that is in proportion to its size, in bytes, and that a limit bounds."""
        if size is not None and size <= _AT_ONCE_BYTES:
            return work()
        async with self._turns.turn(tenant):
            doing = asyncio.wrap_future(self._threads.submit(work))
            try:
                return await asyncio.shield(doing)
            finally:  # or a client could have any number of turns, by leaving each
                await asyncio.gather(doing, return_exceptions=True)

    async def read(
        self, tenant: str, job: Callable[[RequestPlanner], T], request: Request, pixel_bytes: int
    ) -> T:
        """Does a job that renders and tokenises the request, whose tiles have `pixel_bytes`."""
        form = _form_chars(request)
        size = request.ByteSize() - form
        if size <= _ON_A_THREAD_BYTES and (weight := _weight(request, size)) <= _ON_A_THREAD_BYTES:
            return await self.call(tenant, partial(job, self.planner), weight + form + pixel_bytes)
        await self.call(tenant, partial(self.planner.prompts.refuse_if_hopeless, request))
        return await self._sandboxes.run(tenant, job, self._budget(request, size, pixel_bytes))

    def close(self) -> None:
        self._sandboxes.close()

    def _budget(self, request: Request, size: int, pixel_bytes: int) -> SandboxBudget:
        samples, field = 1, "messages" if request.messages else "prompt"
        if isinstance(request, GenerateRequest):
            samples = max(request.n, 1)
            field = "batch" if request.batch else "token_ids" if request.token_ids else field
        room = len(prompts_in(request)) * self._context * _BYTES_PER_TOKEN
        fitting, pixels = samples * min(size, room), samples * pixel_bytes
        tokenizing = _TOKENIZER_BYTES_PER_TOKEN * self._context
        return SandboxBudget(
            _CPU_S + _CPU_PER_BYTE_S * fitting + _CPU_PER_PIXEL_BYTE_S * pixels,
            _MEMORY_BYTES + tokenizing + _MEMORY_PER_BYTE * (fitting + pixels),
            f"{field}: rendering and tokenising it",
            "shorten it, or send fewer messages, tools or strings to keep",
        )


def _form_chars(request: Request) -> int:
    """A schema or a regular expression is only copied here. A decode worker compiles it."""
    if not isinstance(request, GenerateRequest):
        return 0
    return min(len(request.json_schema) + len(request.regex), GRAMMAR_CHARS)


def _weight(request: Request, size: int) -> int:
    """Returns the bytes of plain text that could take as long as the request.

    A template may go through the messages once for each of them, and pruning searches the prompt
    for each system message and each string to keep.
    """
    messages = [message for _, one in prompts_in(request) for message in one.messages]
    searches = sum(message.role == "system" for message in messages)
    searches += len(request.keep) if isinstance(request, GenerateRequest) else 0
    turns = len(messages) + sum(len(message.tool_calls) for message in messages)
    return size * max(searches, 1) + turns**2


def _warmed(planner: RequestPlanner) -> RequestPlanner:
    """Loads in the fork server what each sandbox would otherwise load within its budget."""
    load_renderer()
    return planner
