"""Checks a tuning's finalists with real load, where the hardware at hand can hold them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile

from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.service import running_service
from shoal.loadtest.traffic.planned import Load
from shoal.loadtest.tuning.capacity import CapacityGauge
from shoal.loadtest.tuning.comparison import Confirmation, confirm, settings_for
from shoal.loadtest.tuning.results import Tuning
from shoal.services.config.hardware import Node
from shoal.services.infra.stages import Stage

_MOST_REQUESTS = 100_000
_FEWEST_REQUESTS = 10
_AGREEMENT = 0.15  # in the share of requests that meet the targets


def confirm_finalists(
    tuning: Tuning, gauge: CapacityGauge, nodes: Sequence[Node], span_s: float, stage: Stage
) -> Tuning:
    room = _room(tuning.costs, nodes) // gauge.conditions.settings.most_ranks
    if room < tuning.workers:
        note = f"nothing was checked with real load, as there is room here for only {room} workers"
        return replace(tuning, notes=[*tuning.notes, note])
    confirmations = []
    for finalist in (tuning.best_split, tuning.colocated):
        if finalist is None or not finalist.goodput:
            continue
        load, layout = _opening(gauge, finalist.rate, span_s), finalist.layout
        as_measured = {"threads": tuning.costs.threads, "speculative_tokens": 0}
        settings = settings_for(gauge.conditions, layout).model_copy(update=as_measured)
        with (
            running_service(settings, "trial service") as real,
            stage(f"Real load on {layout}", len(load.requests)) as advance,
        ):
            confirmations.append(confirm(gauge.conditions, layout, load, real.grpc, advance))
    notes = [note for one in confirmations for note in _doubts(one)]
    return replace(tuning, confirmations=confirmations, notes=[*tuning.notes, *notes])


def _room(costs: Costs, nodes: Sequence[Node]) -> int:
    return sum(
        node.gpus if costs.device == "cuda" else node.cores // costs.threads for node in nodes
    )


def _opening(gauge: CapacityGauge, rate: float, span_s: float) -> Load:
    """Each lap has pieces of its own, as in the simulator."""
    arrivals = takewhile(lambda arrival: arrival[0] <= span_s, gauge.script.repeated(rate))
    requests = []
    for index, (at_s, one, _) in enumerate(islice(arrivals, _MOST_REQUESTS)):
        lap = index // len(gauge.script.requests)
        pieces = tuple(hash((lap, piece)) for piece in one.pieces)
        requests.append(replace(one, at_s=at_s, pieces=pieces))
    return Load(gauge.script.load.name, requests)


def _doubts(one: Confirmation) -> list[str]:
    doubts = [f"on {one.layout}, {warning}" for warning in one.warnings]
    if one.real.requests < _FEWEST_REQUESTS:
        doubts.append(
            f"on {one.layout}, too few requests ({one.real.requests}) were sent to confirm "
            "anything; try a longer --confirm-s"
        )
    elif abs(one.real.attainment - one.simulated.attainment) > _AGREEMENT:
        doubts.append(
            f"the real run and the simulator disagree on {one.layout}; try a longer --confirm-s, "
            "or --measure if the machine's speed has changed"
        )
    return doubts
