"""Keeps a prefill worker's ranks in step.

What a step does depends only on its jobs and on the store, and each rank has its own of both. So
the leader has only to say which jobs there are.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.proto.inference_pb2 import TokenSpan
from shoal.services import rpc
from shoal.services.engine.encoder import Pictures
from shoal.services.engine.group import Group
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.catalog import Catalog
from shoal.services.kv_cache.transfer.endpoint import Endpoint
from shoal.services.kv_cache.transfer.head_shards import as_cells
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.ranks import Duties, Follower
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.prefill.assembly import assemble
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.steps import Outcomes, PrefillStep


class SharedStep:
    """A step ends only when it has on every rank, so what it announces can be read from any."""

    def __init__(self, step: PrefillStep, group: Group, recipes: Sequence[Recipe]) -> None:
        self._step = step
        self._group = group
        self._recipes = recipes
        self._jobs: dict[int, PrefillJob] = {}  # those of the last step
        self._numbers = count()

    def lead(self, jobs: Sequence[PrefillJob]) -> Outcomes:
        known = {job: number for number, job in self._jobs.items()}
        self._jobs = {known[job] if job in known else next(self._numbers): job for job in jobs}
        new = {n: self._described(job) for n, job in self._jobs.items() if job not in known}
        self._group.broadcast(pb.PrefillStep(jobs=self._jobs, new=new).SerializeToString())
        return self._run()

    def follow(self, described: bytes) -> None:
        step = pb.PrefillStep.FromString(described)
        self._jobs |= {number: self._job(job) for number, job in step.new.items()}
        self._jobs = {number: self._jobs[number] for number in step.jobs}
        self._run()

    def _run(self) -> Outcomes:
        outcomes = self._step(list(self._jobs.values()))
        self._group.wait_for_all()
        return outcomes

    def _described(self, job: PrefillJob) -> pb.PrefillJob:
        prompt = job.prompt
        return pb.PrefillJob(
            tokens=prompt.tokens,
            blocks=prompt.blocks,
            recipe=self._recipes.index(prompt.recipe),
            keep=[TokenSpan(start=span.start, end=span.stop) for span in prompt.keep],
            digests=job.digests,
            owner=pb.Scope(owner=job.owner.name, cap_bytes=job.owner.cap_bytes),
            deep_tokens=job.deep_tokens,
            only_deepens=job.only_deepens,
            tiles=prompt.pictures.tiles,
        )

    def _job(self, job: pb.PrefillJob) -> PrefillJob:
        keep = [range(span.start, span.end) for span in job.keep]
        recipe, pictures = self._recipes[job.recipe], Pictures(dict(job.tiles))
        cap_bytes = job.owner.cap_bytes if job.owner.HasField("cap_bytes") else None
        return PrefillJob(
            Prompt(list(job.tokens), list(job.blocks), recipe, keep, pictures=pictures),
            list(job.digests),
            Owner(job.owner.owner, cap_bytes),
            job.deep_tokens if job.HasField("deep_tokens") else None,
            only_deepens=job.only_deepens,
        )


@contextmanager
def being_read(endpoint: Endpoint, followers: Sequence[Follower]) -> Iterator[None]:
    """On every rank."""
    calls = [stubs.LenderStub(follower.channel).Lend(pb.Empty()) for follower in followers]
    try:
        with endpoint.being_read():
            yield
    finally:
        for call in calls:
            call.cancel()


class _Lender(stubs.LenderServicer):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def Lend(self, request: pb.Empty, context: rpc.Context) -> None:
        with self._endpoint.being_read():
            await asyncio.Future()


def prepare_follower(
    setup: WorkerSetup, group: Group, host: str, server: grpc.aio.Server
) -> Duties:
    step = assemble(setup, group, Catalog())
    pool = as_cells(step.cached.cache, setup.cells.in_prefill_page)
    endpoint = Endpoint(pool, host, setup.transport)
    stubs.add_TransferServicer_to_server(endpoint, server)
    stubs.add_LenderServicer_to_server(_Lender(endpoint), server)
    shared = SharedStep(step, group, list(setup.profile.recipes.values()))
    return Duties(shared.follow, [endpoint.answer_reads()])
