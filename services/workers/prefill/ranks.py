"""Keeps a prefill worker's ranks in step.

The leader plans each step, and sends the plan with any jobs that are new. Every rank has a store of
its own, and the same plans leave the same keys in each.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.proto.inference_pb2 import TokenSpan
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.infra import rpc
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from shoal.services.kv_cache.transfer.head_shards import as_cells
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.ranks import Duties, Follower
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.prefill.assembly import assemble
from shoal.services.workers.prefill.core import Action, PrefillPlan, PrefillRows
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.runner import Executed, PrefillRunner


class SharedRunner:
    """A step ends only when it has on every rank, so what it announces can be read from any."""

    def __init__(
        self, runner: PrefillRunner, group: ProcessGroup, recipes: Sequence[Recipe]
    ) -> None:
        self._runner = runner
        self._group = group
        self._recipes = recipes
        self._told: set[int] = set()  # on the leader: the jobs that the followers have
        self._jobs: dict[int, PrefillJob] = {}  # on a follower: those of the last step

    def lead(self, plan: PrefillPlan, jobs: Mapping[int, PrefillJob]) -> Executed:
        new = {n: self._described(job) for n, job in jobs.items() if n not in self._told}
        self._told = set(jobs)
        rows = [
            pb.PrefillRows(job=one.job, lower=_span(one.lower), upper=_span(one.upper))
            for one in plan.rows
        ]
        step = pb.PrefillStep(jobs=jobs, new=new, action=plan.action, rows=rows)
        self._group.broadcast(step.SerializeToString())
        return self._execute(plan, jobs)

    def follow(self, described: bytes) -> None:
        step = pb.PrefillStep.FromString(described)
        self._jobs |= {number: self._job(job) for number, job in step.new.items()}
        self._jobs = {number: self._jobs[number] for number in step.jobs}
        rows = tuple(
            PrefillRows(one.job, _range(one.lower), _range(one.upper)) for one in step.rows
        )
        self._execute(PrefillPlan(cast("Action", step.action), rows), self._jobs)

    def _execute(self, plan: PrefillPlan, jobs: Mapping[int, PrefillJob]) -> Executed:
        executed = self._runner.execute(plan, jobs)
        self._group.wait_for_all()
        return executed

    def _described(self, job: PrefillJob) -> pb.PrefillJob:
        prompt = job.prompt
        return pb.PrefillJob(
            tokens=prompt.tokens,
            blocks=prompt.blocks,
            recipe=self._recipes.index(prompt.recipe),
            keep=map(_span, prompt.keep),
            digests=job.digests,
            owner=pb.Scope(owner=job.owner.name, cap_bytes=job.owner.cap_bytes),
            deep_tokens=job.deep_tokens,
            only_deepens=job.only_deepens,
            tiles=prompt.pictures.tiles,
        )

    def _job(self, job: pb.PrefillJob) -> PrefillJob:
        keep = [_range(span) for span in job.keep]
        recipe, pictures = self._recipes[job.recipe], PromptImages(dict(job.tiles))
        cap_bytes = job.owner.cap_bytes if job.owner.HasField("cap_bytes") else None
        return PrefillJob(
            Prompt(list(job.tokens), list(job.blocks), recipe, keep, pictures=pictures),
            list(job.digests),
            Owner(job.owner.owner, cap_bytes),
            job.deep_tokens if job.HasField("deep_tokens") else None,
            only_deepens=job.only_deepens,
        )


def _span(rows: range) -> TokenSpan:
    return TokenSpan(start=rows.start, end=rows.stop)


def _range(span: TokenSpan) -> range:
    return range(span.start, span.end)


@contextmanager
def being_read(endpoint: TransferEndpoint, followers: Sequence[Follower]) -> Iterator[None]:
    """On every rank."""
    calls = [stubs.LenderStub(follower.channel).Lend(pb.Empty()) for follower in followers]
    try:
        with endpoint.being_read():
            yield
    finally:
        for call in calls:
            call.cancel()


class _Lender(stubs.LenderServicer):
    def __init__(self, endpoint: TransferEndpoint) -> None:
        self._endpoint = endpoint

    async def Lend(self, request: pb.Empty, context: rpc.Context) -> None:
        with self._endpoint.being_read():
            await asyncio.Future()


def prepare_follower(
    setup: WorkerSetup, group: ProcessGroup, host: str, server: grpc.aio.Server
) -> Duties:
    runner = assemble(setup, group, KeyCatalog())
    pool = as_cells(runner.cached.cache, setup.cells.in_prefill_page)
    endpoint = TransferEndpoint(pool, host, setup.transport)
    stubs.add_TransferServicer_to_server(endpoint, server)
    stubs.add_LenderServicer_to_server(_Lender(endpoint), server)
    shared = SharedRunner(runner, group, list(setup.profile.recipes.values()))
    return Duties(shared.follow, [endpoint.answer_reads()])
