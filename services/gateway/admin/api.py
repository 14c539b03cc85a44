"""What the gateway does for operators: status, metrics and scaling."""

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
from shoal.services.gateway.admin.request_timer import Watcher
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra import rpc
from shoal.services.infra.errors import InvalidRequestError, ShoalError
from shoal.services.scheduler.core.messages import ROLES


async def _refuse(counts: Counts) -> None:
    raise InvalidRequestError("this service cannot be scaled")


@dataclass
class Scaling:
    """The pools' wanted sizes. Whoever runs the workers keeps this current."""

    counts: Counts
    resize: Callable[[Counts], Awaitable[None]] = _refuse
    autoscale: bool = False
    reason: str = ""  # for the last change


class _Resizing(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    prefill: int | None = Field(default=None, ge=0, le=MOST_WORKERS)
    decode: int | None = Field(default=None, ge=1, le=MOST_WORKERS)


class AdminApi:
    def __init__(
        self, offer: ServedModel, scheduler: SchedulerClient, watcher: Watcher, scaling: Scaling
    ) -> None:
        self._offer = offer
        self._scheduler = scheduler
        self._watcher = watcher
        self._scaling = scaling

    async def status(self) -> dict[str, Any]:
        offer, cluster = self._offer, rpc.as_dict(await self._scheduler.status())
        usage, watches = Usage(**cluster.pop("recent_usage")), self._watcher.recent()
        symptoms = [watch.symptoms() for watch in watches]
        verdict = diagnose(usage, symptoms, links_unused(cluster["links"]))
        return {
            "model": offer.model,
            "decode_model": offer.decode_model,
            "context": offer.context,
            "covered_tokens": offer.covered_tokens,
            "recipes": list(offer.recipes),
            "default_recipe": offer.default_recipe,
            **cluster,
            "scaling": self._describe_scaling(),
            "recent": {
                "window_s": RECENT_S,
                **self._watcher.summary(),
                **asdict(usage.pools()),
                "draft_acceptance": usage.acceptance,
            },
            "verdict": asdict(verdict),
        }

    async def metrics(self) -> bytes:
        try:
            status = await self.status()
        except ShoalError:
            status = None
        return self._watcher.metrics.render(status)

    async def scale(self, body: bytes) -> dict[str, Any]:
        """A role that is left out stays as it is."""
        try:
            asked = _Resizing.model_validate_json(body).model_dump(exclude_none=True)
        except ValidationError as error:
            raise InvalidRequestError(describe_problem(error)) from error
        counts = self._scaling.counts
        await self._scaling.resize({role: asked.get(role, counts[role]) for role in ROLES})
        return self._describe_scaling()

    def _describe_scaling(self) -> dict[str, Any]:
        scaling = self._scaling
        described: dict[str, Any] = {role: scaling.counts[role] for role in ROLES}
        return described | {"autoscale": scaling.autoscale, "reason": scaling.reason}
