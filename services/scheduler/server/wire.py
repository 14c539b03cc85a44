"""Converts the scheduler core's messages to and from protobuf."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields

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
        member.max_batch,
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
        recipe: AuditCounts(
            audit.answers, audit.flipped_answers, audit.sure_tokens, audit.flipped_tokens
        )
        for recipe, audit in beat.audits.items()
    }


def write_audit(record: RecipeRecord, note: str) -> pb.RecipeAudit:
    return pb.RecipeAudit(
        **asdict(record.total), lower_bound=record.lower_bound, budget=record.budget, note=note
    )


def read_keys(keys: Iterable[pb.BlockKey]) -> list[Key]:
    return [(key.form, key.digest) for key in keys]


def write_placement_request(
    request: PlacementRequest, tier: str, trace: pb.Trace
) -> pb.PlacementRequest:
    return pb.PlacementRequest(**vars(request), tier=tier, trace=trace)


def read_placement_request(message: pb.PlacementRequest) -> PlacementRequest:
    values = {field.name: getattr(message, field.name) for field in fields(PlacementRequest)}
    values["recipes"], values["avoid"] = tuple(message.recipes), frozenset(message.avoid)
    values["landmarks"] = dict(sorted(message.landmarks.items(), reverse=True))  # longest first
    return PlacementRequest(**values)


def read_traffic(report: pb.TrafficReport) -> ObservedTraffic:
    visits = [
        Visit(
            v.at_s, v.recipe or None, v.prompt_tokens, v.cached_tokens, v.output_tokens, v.waiting
        )
        for v in report.visits
    ]
    return ObservedTraffic(visits, report.watched_s, report.usual_tokens or None)


def write_placement(placement: Placement, members: Mapping[str, pb.Member]) -> pb.Placement:
    values = asdict(placement)
    for role in ("decode", "prefill"):
        values[role] = values[role] and members[values[role]].peer
    return pb.Placement(**values)
