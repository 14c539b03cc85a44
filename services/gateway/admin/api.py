"""Answers operators' requests for status, metrics and scaling."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shoal.services.capacity.bounds import Counts
from shoal.services.capacity.usage import RECENT_S, Usage
from shoal.services.capacity.verdict import diagnose, links_unused
from shoal.services.config.problems import describe_problem
from shoal.services.config.served_model import ServedModel
from shoal.services.config.settings import MOST_WORKERS
from shoal.services.gateway.admin.request_timer import RequestStats
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra import rpc
from shoal.services.infra.errors import InvalidRequestError, ShoalError
from shoal.services.scheduler.core.messages import ROLES


async def _refuse(counts: Counts) -> None:
    raise InvalidRequestError("this service cannot be scaled")


@dataclass
class Scaling:
    """The pools' wanted sizes, and a way to change them. Whoever runs the workers updates it."""

    counts: Counts
    resize: Callable[[Counts], Awaitable[None]] = _refuse
    autoscale: bool = False
    reason: str = ""  # for the last change


class _ScaleBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    prefill: int | None = Field(default=None, ge=0, le=MOST_WORKERS)
    decode: int | None = Field(default=None, ge=1, le=MOST_WORKERS)


class AdminApi:
    """Combines this gateway's figures with the scheduler's."""

    def __init__(
        self, served: ServedModel, scheduler: SchedulerClient, stats: RequestStats, scaling: Scaling
    ) -> None:
        self._served = served
        self._scheduler = scheduler
        self._stats = stats
        self._scaling = scaling

    async def status(self) -> dict[str, Any]:
        served, cluster = self._served, rpc.as_dict(await self._scheduler.status())
        usage, timers = Usage(**cluster.pop("recent_usage")), self._stats.recent()
        symptoms = [timer.symptoms() for timer in timers]
        verdict = diagnose(usage, symptoms, links_unused(cluster["links"]))
        return {
            "model": served.model,
            "decode_model": served.decode_model,
            "context": served.context,
            "covered_tokens": served.covered_tokens,
            "recipes": list(served.recipes),
            "default_recipe": served.default_recipe,
            **cluster,
            "scaling": self._describe_scaling(),
            "recent": {
                "window_s": RECENT_S,
                **self._stats.summary(),
                **asdict(usage.pools()),
                "draft_acceptance": usage.acceptance,
            },
            "verdict": asdict(verdict),
        }

    async def metrics(self, with_private: bool) -> bytes:
        """Returns the text to scrape, and `with_private` also what names tenants and workers."""
        private = self._stats.private_metrics
        try:
            status = await self.status()
            private.keep_workers([worker["address"] for worker in status["workers"]])
        except ShoalError:
            status = None
        return self._stats.metrics.render(status) + (private.render() if with_private else b"")

    async def scale(self, body: bytes) -> dict[str, Any]:
        """Resizes the pools as a JSON body says. A role that it leaves out stays as it is."""
        try:
            wanted = _ScaleBody.model_validate_json(body).model_dump(exclude_none=True)
        except ValidationError as error:
            raise InvalidRequestError(describe_problem(error)) from error
        counts = self._scaling.counts
        await self._scaling.resize({role: wanted.get(role, counts[role]) for role in ROLES})
        return self._describe_scaling()

    def _describe_scaling(self) -> dict[str, Any]:
        scaling = self._scaling
        described: dict[str, Any] = {role: scaling.counts[role] for role in ROLES}
        return described | {"autoscale": scaling.autoscale, "reason": scaling.reason}
