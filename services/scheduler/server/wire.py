"""The scheduler core's messages, to and from protobuf."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict

from shoal.proto import worker_pb2 as pb
from shoal.services.capacity.autoscaler import ObservedTraffic
from shoal.services.capacity.sizing import Visit
from shoal.services.kv_cache.keys import Key
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.fidelity import AuditCounts, RecipeRecord
from shoal.services.scheduler.core.messages import (
    TOO_SLOW,
    Heartbeat,
    Placement,
    PlacementRequest,
    WorkerInfo,
    WorkerLoad,
)


def read_member(member: pb.Member) -> WorkerInfo:
    return WorkerInfo(
        member.peer.name,
        "prefill" if member.role == "prefill" else "decode",
        dict(member.traits),
        frozenset(member.recipes),
        member.capacity_tokens,
    )


def read_heartbeat(beat: pb.Heartbeat) -> Heartbeat:
    return Heartbeat(
        {pace: PrefillSpeed(speed.row_s, speed.pair_s) for pace, speed in beat.speeds.items()},
        [
            WorkerLoad(share.request, share.tokens, share.work_s, share.size)
            for share in beat.shares
        ],
        {name: _shortest(link) for name, link in beat.links.items()},
        beat.draining,
    )


def _shortest(link: pb.LinkStatus) -> int | None:
    return None if link.transport == "none" else link.handoff_from_tokens or TOO_SLOW


def read_audits(beat: pb.Heartbeat) -> dict[str, AuditCounts]:
    return {
        recipe: AuditCounts(one.answers, one.flipped_answers, one.sure_tokens, one.flipped_tokens)
        for recipe, one in beat.audits.items()
    }


def write_audit(record: RecipeRecord, note: str) -> pb.RecipeAudit:
    return pb.RecipeAudit(
        **asdict(record.total), lower_bound=record.lower_bound, budget=record.budget, note=note
    )


def read_keys(keys: Iterable[pb.BlockKey]) -> list[Key]:
    return [(key.form, key.digest) for key in keys]


def write_demand(demand: PlacementRequest, tier: str, trace: pb.Trace) -> pb.Demand:
    return pb.Demand(**vars(demand), tier=tier, trace=trace)


def read_demand(demand: pb.Demand) -> PlacementRequest:
    return PlacementRequest(
        demand.tenant,
        demand.prompt_tokens,
        demand.answer_tokens,
        tuple(demand.recipes),
        dict(sorted(demand.landmarks.items(), reverse=True)),
        demand.timeout_s,
        demand.retry,
        demand.insist,
        demand.suspect,
        frozenset(demand.avoid),
        demand.local,
        demand.batch,
        demand.has_pictures,
        demand.max_tokens,
    )


def read_traffic(report: pb.TrafficReport) -> ObservedTraffic:
    visits = [
        Visit(
            v.at_s, v.recipe or None, v.prompt_tokens, v.cached_tokens, v.output_tokens, v.waiting
        )
        for v in report.visits
    ]
    return ObservedTraffic(visits, report.watched_s, report.usual_tokens or None)


def write_placement(placement: Placement, members: Mapping[str, pb.Member]) -> pb.Placement:
    fields = asdict(placement)
    for role in ("decode", "prefill"):
        fields[role] = fields[role] and members[fields[role]].peer
    return pb.Placement(**fields)
