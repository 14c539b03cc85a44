"""Serves a real scheduler with decode workers that have no model, and so answer at once."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.proto.inference_pb2 import Report
from shoal.services.config.plan import ServicePlan
from shoal.services.infra import rpc
from shoal.services.infra.garbage import settle_collector
from shoal.services.infra.tracing import Tracer
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.index.choice import index_opener
from shoal.services.scheduler.server.servicer import serve_scheduler
from shoal.services.workers.common.membership import Membership, Worker, joined
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.servicer import DecodeServicer

HOST = "127.0.0.1"
_CAPACITY_TOKENS = 2**30


class _InstantMeter:
    speed = PrefillSpeed(1e-9, 0)


class _InstantSteps(stubs.WorkerServicer):
    """Gives every open answer one token in each step, as a real worker does."""

    def __init__(self, text: Sequence[int], step_s: float) -> None:
        self._text = text
        self._step_s = step_s
        self._stepped = asyncio.Event()

    async def run(self, first_step_s: float) -> None:
        due_s = time.monotonic() + first_step_s
        while True:
            await asyncio.sleep(due_s - time.monotonic())
            self._stepped.set()
            self._stepped.clear()
            due_s = max(due_s + self._step_s, time.monotonic())

    async def answer(self, request: pb.DecodeRequest, timeout_s: float) -> AsyncGenerator[pb.Token]:
        for position in range(request.max_tokens):
            token = pb.Token(id=self._text[(request.seed + position) % len(self._text)])
            if position == 0:
                token.report.CopyFrom(Report(recipe="exact", transport="none"))
            else:
                await self._stepped.wait()
            if position == request.max_tokens - 1:
                token.finish_reason = "length"
            yield token

    async def Status(self, request: pb.Empty, context: rpc.Context) -> pb.WorkerStatus:
        return pb.WorkerStatus()


@asynccontextmanager
async def instant_cluster(
    plan: ServicePlan, workers: int, text: Sequence[int], step_s: float
) -> AsyncIterator[str]:
    """Yields the scheduler's address. The answers are excerpts of `text`."""
    network = plan.worker.network
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        scheduler = await enter(serve_scheduler(HOST, plan.policy, network, index_opener(None)))

        async def locate() -> str:
            return scheduler.address

        for number in range(workers):
            membership = Membership(KeyCatalog(), {EXACT.pace: _InstantMeter()}, StepTimer())
            steps, (server, address) = _InstantSteps(text, step_s), network.listen(HOST)
            servicer = DecodeServicer(membership, steps.answer, Tracer())
            stubs.add_DecodeServicer_to_server(servicer, server)
            stubs.add_WorkerServicer_to_server(steps, server)
            is_healthy = await enter(rpc.running(server, steps.run(step_s * number / workers)))
            worker = Worker("decode", address, _CAPACITY_TOKENS, membership, is_healthy)
            await enter(joined(worker, plan.worker, locate))
        settle_collector()
        yield scheduler.address
