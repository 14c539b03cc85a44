"""Has a prefill worker's ranks run the same steps.

The leader plans each step, and broadcasts the plan with any jobs that are new. Every rank has a
prefix cache of its own, and the same plans leave the same keys in each.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.infra import rpc
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.ranks import Follower, FollowerWork
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.common.wire import owner_of, to_range, to_span
from shoal.services.workers.prefill.assembly import load_runner, open_endpoint
from shoal.services.workers.prefill.core import Action, PrefillPlan, PrefillRows
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.runner import Executed, PrefillRunner


class SharedRunner:
    """Runs a step on every rank. Once the leader has waited for it, any of them can be read."""

    def __init__(
        self, runner: PrefillRunner, group: ProcessGroup, recipes: Sequence[Recipe]
    ) -> None:
        self._runner = runner
        self._group = group
        self._recipes = recipes
        self._sent: set[int] = set()  # on the leader: the jobs that the followers have
        self._jobs: dict[int, PrefillJob] = {}  # on a follower: those of the last step

    def lead(self, plan: PrefillPlan, jobs: Mapping[int, PrefillJob]) -> Executed:
        new = {n: self._to_message(job) for n, job in jobs.items() if n not in self._sent}
        self._sent = set(jobs)
        rows = [
            pb.PrefillRows(job=part.job, lower=to_span(part.lower), upper=to_span(part.upper))
            for part in plan.rows
        ]
        step = pb.PrefillStep(jobs=jobs, new=new, action=plan.action, rows=rows)
        self._group.broadcast(step.SerializeToString())
        return self._runner.execute(plan, jobs)

    def follow(self, message: bytes) -> None:
        step = pb.PrefillStep.FromString(message)
        self._jobs |= {number: self._from_message(job) for number, job in step.new.items()}
        self._jobs = {number: self._jobs[number] for number in step.jobs}
        rows = tuple(
            PrefillRows(part.job, to_range(part.lower), to_range(part.upper)) for part in step.rows
        )
        self._runner.execute(PrefillPlan(cast("Action", step.action), rows), self._jobs)

    def _to_message(self, job: PrefillJob) -> pb.PrefillJob:
        prompt = job.prompt
        return pb.PrefillJob(
            tokens=prompt.tokens,
            blocks=prompt.blocks,
            recipe=self._recipes.index(prompt.recipe),
            keep=map(to_span, prompt.keep),
            digests=job.digests,
            owner=pb.Scope(owner=job.owner.name, cap_bytes=job.owner.cap_bytes),
            deep_tokens=job.deep_tokens,
            only_deepens=job.only_deepens,
            tiles=prompt.images.tiles,
            adapter=prompt.adapter,
        )

    def _from_message(self, job: pb.PrefillJob) -> PrefillJob:
        keep = [to_range(span) for span in job.keep]
        recipe, images = self._recipes[job.recipe], PromptImages(dict(job.tiles))
        return PrefillJob(
            Prompt(
                list(job.tokens),
                list(job.blocks),
                recipe,
                keep,
                images=images,
                adapter=job.adapter,
            ),
            list(job.digests),
            owner_of(job.owner),
            job.deep_tokens if job.HasField("deep_tokens") else None,
            only_deepens=job.only_deepens,
        )


@contextmanager
def being_read(endpoint: TransferEndpoint, followers: Sequence[Follower]) -> Iterator[None]:
    """Tells the endpoint of every rank to expect reads while the context is open."""
    calls = [stubs.LenderStub(follower.channel).Lend(pb.Empty()) for follower in followers]
    try:
        with endpoint.being_read():
            yield
    finally:
        for call in calls:
            call.cancel()


class _LenderServicer(stubs.LenderServicer):
    def __init__(self, endpoint: TransferEndpoint) -> None:
        self._endpoint = endpoint

    async def Lend(self, request: pb.Empty, context: rpc.Context) -> None:
        with self._endpoint.being_read():
            await asyncio.Future()


def prepare_follower(
    setup: WorkerSetup, group: ProcessGroup, host: str, server: grpc.aio.Server
) -> FollowerWork:
    setup = setup.agreed_by(group, "prefill")
    runner = load_runner(setup, group, StepTimer())
    endpoint = open_endpoint(setup, runner.prompt_cache.cache, host)
    stubs.add_TransferServicer_to_server(endpoint, server)
    stubs.add_LenderServicer_to_server(_LenderServicer(endpoint), server)
    shared = SharedRunner(runner, group, list(setup.profile.recipes.values()))
    return FollowerWork(shared.follow, [endpoint.answer_reads()])
